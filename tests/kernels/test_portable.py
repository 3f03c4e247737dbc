"""The kernels of the GPUs that we lack, each built with that GPU's instructions and tiles."""

import pytest
import torch

from mla_dispatch import reference
from mla_dispatch.facts import BF16, FP8_V4
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.inputs.cache import allocate
from mla_dispatch.kernels.variant import example
from mla_dispatch.ops.attend import AttendArgs
from mla_dispatch.ops.samples import Call, Draw
from mla_dispatch.ops.scores import ScoresArgs
from mla_dispatch.runtime.executor import bind
from mla_dispatch.runtime.trial import run_sample
from tests.kernels.bindings import binding_for
from tests.kernels.test_scores import check

pytestmark = pytest.mark.gpu

V4 = {"kv_lora_rank": 448, "value_dim": 512, "window": 128, "sinks": True, "topk": 1000}
LAYERS = {
    "fp8": example(heads=16),
    "bf16": example(BF16, 21),
    "v4": example(FP8_V4, 21, **V4),
    "v4 in bf16": example(BF16, 5, **V4),
}


@pytest.fixture(params=[80, 120], ids="sm{}".format)
def as_card(request, device):
    torch.manual_seed(0)
    return lambda problem: binding_for(problem, device, request.param)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("splits", [1, 3, 32])
def test_attend(as_card, device, monkeypatch, layer, splits):
    def forced(tokens, heads, width, tiling, resident):
        return min(splits, width // tiling.keys)

    monkeypatch.setattr("mla_dispatch.kernels.cuda.common.attention.count_splits", forced)
    run = bind("cuda.attend", as_card(LAYERS[layer]))
    for tokens in (1, 6):  # in blocks of 8 heads, and of 16
        assert run_sample(LAYERS[layer], device, Call("attend", tokens, 3000), run)() < 4e-3


@pytest.mark.parametrize("layer", ["fp8", "bf16"])
def test_attend_skips_runs_of_empty_tiles_even_while_they_change(as_card, device, layer):
    problem, tokens = LAYERS[layer], 140
    run, layout = bind("cuda.attend", as_card(problem)), problem.kv_layout
    kv = allocate(problem, device, 4, False, 64).part("kv")
    layout.fill(kv, layout.encode(*torch.randn(256, 576, device=device).bfloat16().split(512, 1)))
    q = torch.randn(tokens, problem.spec.num_heads, 576, device=device).bfloat16()
    lists = torch.randint(256, (5, tokens, 2048), dtype=torch.int32, device=device)
    lists[torch.rand(lists.shape, device=device) > 0.002] = -1
    slots, streams = lists[0].clone(), [torch.cuda.Stream(device) for _ in range(2)]
    graphs = [torch.cuda.CUDAGraph() for _ in streams]
    with torch.cuda.graph(graphs[0]):
        outs = [run(AttendArgs(kv, q, slots))[0] for _ in range(20)]
    with torch.cuda.graph(graphs[1]):
        for turn in range(500):
            torch.add(lists[turn % len(lists)], 0, out=slots)
    torch.cuda.synchronize(device)
    for stream, graph in zip(streams, graphs, strict=True):
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize(device)
    assert all(out.isfinite().all() for out in outs)
    graphs[0].replay()
    assert reference.relative_error(outs[0], reference.attend(kv, q, slots, 0.1, 512)[0]) < 4e-3


def test_attend_reads_every_e4m3_code_exactly(as_card, device):
    """Each token sees one row, which holds its own code in one column and gives it back."""
    problem, codes = LAYERS["fp8"], torch.arange(256, device=device)
    rows = torch.zeros(256, 656, dtype=torch.uint8, device=device)
    rows[codes, codes * 2 + codes // 2 % 2] = codes.byte()
    rows[:, 512:528].view(torch.float32).fill_(1)
    slots = torch.full((256, 2048), -1, dtype=torch.int32, device=device)
    slots[codes, codes * 7] = codes.int()
    q = torch.randn(256, 16, 576, device=device).bfloat16()
    out, _ = bind("cuda.attend", as_card(problem))(AttendArgs(rows.view(4, 64, -1), q, slots))
    finite = codes % 128 != 127
    expected = rows[:, :512].view(torch.float8_e4m3fn).bfloat16()[:, None].expand_as(out)
    assert torch.equal(out[finite], expected[finite])
    assert out[~finite].isnan().all()


@pytest.fixture(params=["fp16 on SM80", "fp16 on SM120", "e4m3"])
def indexer(request, device, monkeypatch):
    """SM90 has the e4m3 instruction too, though it is slow there."""
    torch.manual_seed(0)

    def make(**shape):
        binding = binding_for(example(**shape), device, 80 if request.param == "fp16 on SM80" else 120)
        sms = [binding.gpu.real_sm] if request.param == "e4m3" else []
        monkeypatch.setattr("mla_dispatch.kernels.cuda.portable.scores_mma.E4M3_PRODUCT_SMS", sms)
        return binding, bind("cuda.scores_mma", binding)

    return make


@pytest.mark.parametrize(("index_heads", "page_size", "e4m3"), [(64, 64, False), (24, 48, True)])
@pytest.mark.parametrize("new_tokens", [1, 2, [1, 9, 0, 2, 300]], ids=["decode", "drafts", "ragged"])
def test_scores(indexer, index_heads, page_size, e4m3, new_tokens):
    binding, run = indexer(index_heads=index_heads, page_size=page_size)
    check(binding, run, [700, 9, 0, 257, 3000], new_tokens, e4m3)
    check(binding, run, [131072, 100, 0, 64, 7001], new_tokens, e4m3)


@pytest.mark.parametrize("code", [0x7F, 0xFF])
def test_nan_in_a_key_or_a_query_gives_nan_scores(indexer, device, code):
    binding, run = indexer()
    draw = Draw(binding.problem, device, Call("scores", 2, 256))
    index, q, weights = draw.filled_index(), draw.exact(2, 64, 128), draw.normal(2, 64).float()
    index[1].view(-1)[13 * 128 + 77] = code
    q[1, 37, 5] = torch.nan
    table = torch.arange(4, dtype=torch.int32, device=device).repeat(2, 1)
    scores = run(ScoresArgs(index, q, weights, Batch.decode(table, table.new_full((2,), 256))))
    assert scores[0].isnan().nonzero().tolist() == [[64 + 13]]
    assert scores[1].isnan().all()
    assert reference.relative_error(scores[0, :64], reference.score_row(index, table[0], 64, q[0], weights[0])) < 1e-3
