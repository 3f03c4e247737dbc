"""Our two indexer kernels, on the same cases."""

import pytest
import torch

from mla_dispatch import reference
from mla_dispatch.backends import torch_ops
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.ops.scores import ScoresArgs
from mla_dispatch.runtime import executor

UNTOUCHED = 12345.0


@pytest.fixture(params=["triton", pytest.param("cuda", marks=pytest.mark.gpu)])
def indexer(request, bind):
    """Makes (binding, kernel) for a shape."""

    def make(**shape):
        binding = bind(**shape)
        problem, gpu = binding.problem, binding.gpu
        if request.param == "triton":
            pytest.importorskip("triton")
        elif gpu.sm != 90 or gpu.shared_memory < 200_000 or problem.spec.index_heads > 64 or problem.page_size % 16:
            pytest.skip("the CUDA indexer needs SM90, at most 64 heads and pages of a multiple of 16")
        return binding, executor.bind(f"{request.param}.scores", binding)

    return make


def paged_keys(problem, lengths, device):
    """A strided cache with NaN wherever no request has a key, and a strided table with garbage past each length."""
    layout, page_size = problem.index_layout, problem.page_size
    used = [-(-max(length, 0) // page_size) for length in lengths]
    index = torch.full((2 * sum(used) + 2, page_size, layout.row_bytes), 0xFF, dtype=torch.uint8, device=device)[1::2]
    table = torch.full((max(used) + 2, len(lengths)), 2**30, dtype=torch.int32, device=device).T
    owned = torch.randperm(len(index), device=device)[: sum(used)].split(used)
    for row, pages, length in zip(table, owned, lengths, strict=True):
        row[: len(pages)] = pages
        if length > 0:
            positions = torch.arange(length, device=device)
            keys = torch.randn(length, 128, device=device) * torch.rand(length, 1, device=device) * 9
            for region, rows in zip(layout.regions(index), layout.encode(keys), strict=True):
                region[pages[positions // page_size], positions % page_size] = rows
    return index, table


def check(binding, run, lengths, new_tokens, e4m3=False, chunk=None):
    problem, device = binding.problem, binding.device
    index, table = paged_keys(problem, lengths, device)
    seq_lens = torch.tensor(lengths, dtype=torch.int32, device=device).repeat_interleave(2)[::2]
    if isinstance(new_tokens, int):
        batch, new_tokens = Batch.decode(table, seq_lens, new_tokens), [new_tokens] * len(lengths)
    else:
        batch = Batch.ragged(table, seq_lens, new_tokens)
    shape = batch.num_tokens, problem.spec.index_heads
    q = (torch.randn(*shape, 128, device=device) * 10 ** torch.randn(*shape, 1, device=device).clamp(-1, 1)).bfloat16()
    weights = torch.randn(shape, device=device)
    if e4m3:
        q, weights = torch_ops.quantize_query(q, weights)
    width = table.shape[1] * problem.page_size
    frame = torch.full((batch.num_tokens + 4, -(-width // 4) * 4 + 4), UNTOUCHED, device=device)
    out = frame[: batch.num_tokens, :width]
    for tokens, piece in batch.chunks(chunk or batch.num_tokens):
        run(ScoresArgs(index, q[tokens].clone(), weights[tokens].clone(), piece, out[tokens]))
    for token, (request, visible) in enumerate(reference.visible_lengths(lengths, new_tokens)):
        if visible:
            expected = reference.score_row(index, table[request], visible, q[token], weights[token])
            bound = reference.score_row(index, table[request], visible, q[token], weights[token].abs())
            assert (out[token, :visible] - expected).abs().max() <= 1e-3 * bound.max(), token
    out.fill_(UNTOUCHED)
    assert (frame == UNTOUCHED).all()


@pytest.mark.parametrize("index_heads", [64, 32])
@pytest.mark.parametrize("next_n", [1, 2, 3, 4])
def test_decode(indexer, index_heads, next_n):
    binding, run = indexer(index_heads=index_heads)
    check(binding, run, [700, 0, 1, -(2**31), 257], next_n)
    check(binding, run, [40], next_n)  # every loop runs once
    if binding.device.type == "cuda":
        check(binding, run, [131072, 100, 70001, 0, 64] + [900] * 100 + [70] * 450, next_n)


@pytest.mark.parametrize(
    ("index_heads", "page_size", "next_n", "e4m3"),
    [
        (64, 64, 1, True),
        (64, 256, 6, True),
        (5, 1, 1, False),
        (24, 6, 3, False),
        (64, 16, 1, False),
        (300, 48, 2, False),
        (24, 48, 2, True),
    ],
)
def test_other_shapes(indexer, index_heads, page_size, next_n, e4m3):
    binding, run = indexer(index_heads=index_heads, page_size=page_size)
    check(binding, run, [530, 3, 0], next_n, e4m3)
    if binding.device.type == "cuda":
        check(binding, run, [90001, 17, 30000], next_n, e4m3)


@pytest.mark.gpu
@pytest.mark.parametrize("next_n", [1, 3, 4, 8])
def test_uneven_requests_at_every_load(indexer, next_n):
    """The work decides how many tokens share a tile of keys, and whether a block may serve two requests."""
    binding, run = indexer()
    for longest in (500, 4000, 12000, 60000):
        check(binding, run, [0, longest, 2, longest // 3, 0], next_n)
        check(binding, run, [longest // 2, longest], next_n)


@pytest.mark.gpu
@pytest.mark.parametrize(("index_heads", "page_size"), [(5, 48), (8, 64)])
def test_padding_heads_ignore_what_earlier_kernels_left_in_registers(indexer, device, index_heads, page_size):
    binding, run = indexer(index_heads=index_heads, page_size=page_size)
    index, table = paged_keys(binding.problem, [700] * 4, device)
    batch = Batch.decode(table, torch.full((4,), 700, dtype=torch.int32, device=device))
    q, weights = torch.randn(4, index_heads, 128, device=device).bfloat16(), torch.randn(4, index_heads, device=device)
    nans = torch.full((2048, 1024), -1, dtype=torch.int16, device=device).view(torch.bfloat16)
    for soil in [lambda: nans.T @ nans, lambda: nans.float().softmax(1), lambda: nans.flip(0)] * 10:
        soil()
        assert run(ScoresArgs(index, q, weights, batch, None))[:, :700].isfinite().all()


@pytest.mark.parametrize("chunk", [None, 5])
def test_ragged(indexer, chunk):
    binding, run = indexer()
    check(binding, run, [300, 9, 50, 7, 0, 260], [1, 9, 0, 2, 1, 6], chunk=chunk)
    if binding.device.type == "cuda":
        check(binding, run, [5000, 301, 20000], [333, 301, 1], chunk=chunk and 270)


def test_a_group_that_crosses_two_spans(indexer):
    check(*indexer(), [0, 300], [254, 7])
    check(*indexer(), [0, 300], [382, 7])
    if indexer()[0].device.type == "cuda":
        check(*indexer(), [0, 300], [4222, 7])


@pytest.mark.gpu
@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
def test_a_prompts_heads_may_be_mostly_off(indexer, device, scale):
    """Heads that are off add no error, at any size of the weights. NaN stays in its own token's row."""
    binding, run = indexer()
    layout, tokens, length = binding.problem.index_layout, 41, 8192
    index = torch.empty(length // 64, 64, layout.row_bytes, dtype=torch.uint8, device=device)
    layout.fill(index, layout.encode(torch.randn(length, 128, device=device) + 0.5))
    table = torch.arange(len(index), dtype=torch.int32, device=device)
    batch = Batch.ragged(table[None], table.new_full((1,), length), [tokens])
    q = (torch.randn(tokens, 64, 128, device=device) - 0.2).bfloat16()  # about one product in seven is positive
    weights = torch.rand(tokens, 64, device=device) * scale
    q[6, 3, 5], weights[9] = torch.nan, 0
    scores = run(ScoresArgs(index, q, weights, batch))[:, : length - tokens]
    assert scores[6].isnan().all()
    assert not scores[9].any()
    for token in (0, 1, 5, 7, 8, 10, 36, 40):
        expected = reference.score_row(index, table, length - tokens, q[token], weights[token])
        assert reference.relative_error(scores[token], expected) < 4e-4, token


@pytest.mark.parametrize("page_size", [16, 64, 256])
def test_pages_outside_the_cache_score_minus_infinity(indexer, device, page_size):
    binding, run = indexer(page_size=page_size)
    index, table = paged_keys(binding.problem, [5 * page_size], device)
    table[0, 1], table[0, 2], table[0, 4] = -1, len(index), -(2**31)
    batch = Batch.decode(table, torch.tensor([2**31 - 1], dtype=torch.int32, device=device))
    q, weights = torch.randn(1, 64, 128, device=device).bfloat16(), torch.randn(1, 64, device=device)
    pages = run(ScoresArgs(index, q, weights, batch, None)).view(-1, page_size)
    assert pages[[0, 3]].isfinite().all()
    assert (pages[[1, 2, 4, 5, 6]] == -torch.inf).all()


@pytest.mark.gpu
@pytest.mark.parametrize("next_n", [1, 4])
@pytest.mark.parametrize("stale", ["table", "one page", "shorter", "longer", "empty", "garbage"])
def test_the_previous_kernel_may_still_be_writing_the_batch(indexer, device, stale, next_n):
    binding, run = indexer()
    if binding.gpu.sm < 90:
        pytest.skip("kernels overlap only from SM90 on")
    from tests.kernels.late_write import copy_late

    lengths = [9000, 0, 700, 20000]
    index, table = paged_keys(binding.problem, lengths, device)
    fresh = torch.cat([torch.tensor(lengths, dtype=torch.int32, device=device), table.flatten()])
    words = fresh.clone()
    batch = Batch.decode(words[4:].view(4, -1), words[:4], next_n)
    q, weights = torch.randn(4 * next_n, 64, 128, device=device).bfloat16(), torch.randn(4 * next_n, 64, device=device)
    expected = torch.full((4 * next_n, table.shape[1] * 64), UNTOUCHED, device=device)
    out = expected.clone()
    run(ScoresArgs(index, q, weights, batch, expected))
    assert (expected[0, :8000] != UNTOUCHED).all()

    {
        "table": lambda: batch.block_table.zero_(),
        "one page": lambda: batch.block_table[3, 300].fill_(-1),
        "shorter": lambda: batch.seq_lens.sub_(1),
        "longer": lambda: batch.seq_lens.add_(65),
        "empty": lambda: batch.seq_lens.zero_(),
        "garbage": lambda: words.random_(-(2**31), 2**31 - 1),
    }[stale]()
    copy_late(words, fresh)
    run(ScoresArgs(index, q, weights, batch, out))
    assert torch.equal(out, expected)
