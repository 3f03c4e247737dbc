"""Each step of TritonGlue against its twin in torch."""

import pytest
import torch

from mla_dispatch.inputs.batch import Batch
from mla_dispatch.kernels.triton.glue import TritonGlue
from mla_dispatch.kernels.variant import example
from mla_dispatch.ops.glue import NO_KEY, Glue
from mla_dispatch.picking import EVERY_TOKEN, Visibility

SHARE = Visibility(6, 2, 2)


@pytest.fixture
def ints(device):
    torch.manual_seed(0)
    return lambda low, high, *shape: torch.randint(low, high, shape, dtype=torch.int32, device=device)


@pytest.fixture
def agree(device):
    """Of what `step(glue)` gives."""

    def check(step, exactly=True):
        expected, actual = step(Glue()), step(TritonGlue(device))
        torch.testing.assert_close(actual, expected, equal_nan=True, **{"rtol": 0, "atol": 0} if exactly else {})
        return actual

    return check


@pytest.fixture(params=["drafts", "ragged and capped"])
def batch(request, ints):
    table = ints(0, 900, 50, 3).T
    table[0, 1], table[2, 0] = -1, 2**30
    lengths = table.new_tensor([613, -(2**31), 2**31 - 1 if request.param == "drafts" else 790])
    if request.param == "drafts":
        return Batch.decode(table, lengths, 2)
    return Batch.ragged(table, lengths, [3, 1, 2]).changed(most_seen=table.new_tensor([612]))


def filled(out, step, *arguments):
    out = out.clone()
    step(*arguments, out)
    return out


@pytest.mark.parametrize(("requests", "tokens"), [(3, 20), (300, 150)])
def test_token_map(agree, ints, requests, tokens):
    lengths = ints(-1, 3, requests, 2).long()[:, 0]
    agree(lambda glue: glue.token_map(lengths, tokens))
    lengths[2] = 2**40
    agree(lambda glue: glue.token_map(lengths, tokens))


@pytest.mark.parametrize("storage", [EVERY_TOKEN, Visibility.every(4), SHARE], ids=["all", "compressed", "shared"])
def test_slots(agree, ints, batch, storage):
    agree(lambda glue: filled(ints(0, 1, 6), glue.new_slots, batch, storage, 16))
    positions = ints(-9, 820, 6, 530)
    if batch.most_seen is not None:
        agree(lambda glue: filled(positions, glue.recent, batch, storage, 16))
    ratio, share = (1, SHARE) if storage == SHARE else (storage.period, EVERY_TOKEN)
    wide = positions.long().index_fill(1, positions.new_tensor([3]).long(), 2**32 + 5)
    for given in (positions, wide):
        agree(lambda glue, given=given: filled(positions, glue.slots_at, given, batch, ratio, share, 16))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_rows_are_all_read_before_any_is_written(agree, ints, device, dtype):
    pools = [ints(0, 256, 14, rows, size).byte() for rows, size in ((24, 70), (24, 8), (6, 33))]
    target = torch.randperm(170, device=device).to(dtype) - 1
    source = target.roll(1)
    source[::3] = target[::3].flip(0) // 4 * 4 + 3

    def step(glue):
        copies = [pool.clone() for pool in pools]
        glue.copy_slots([(pool[::2], 24 // pool.shape[1]) for pool in copies], source, target)
        return copies

    assert not any(map(torch.equal, agree(step), pools))


@pytest.mark.parametrize(("dtype", "parts", "with_sink"), [(torch.bfloat16, 3, True), (torch.float32, 16, False)])
def test_merge(agree, device, dtype, parts, with_sink):
    outs, lses = torch.randn(parts, 2, 2, 520, device=device).to(dtype), 9 * torch.randn(parts, 2, 2, device=device)
    outs[0, 0], lses[0, 0], lses[:, 1, 0] = torch.nan, torch.inf, -torch.inf
    sink = torch.tensor([-torch.inf, 2.0], device=device) if with_sink else None
    agree(lambda glue: glue.merge(outs.unbind(), lses.unbind(), sink), exactly=False)


@pytest.mark.parametrize("size", [8, 3])
def test_block_maxima(agree, batch, device, size):
    scores, visibility = torch.randn(6, 400, device=device)[:, 1:], Visibility.every(2)
    scores[:, 5], scores[:, 24:48] = torch.nan, -torch.inf
    unseen = torch.arange(0, 399, size, device=device) >= batch.visible(399, visibility)[:, None]
    agree(lambda glue: glue.block_maxima(scores, batch, visibility, size).masked_fill(unseen, 0))


def test_candidate_slots_in_place(agree, ints, batch):
    problem = example(topk=530, index_ratio=2, candidate_blocks=70, candidate_block_size=8, page_size=16)
    columns, candidates = ints(-1, 560, 6, 530), ints(-5, 60, 6, 70)

    def step(glue):
        out, positions = columns.clone(), torch.empty_like(columns)
        glue.candidate_slots(out, candidates, batch, problem, out, positions)
        return out, positions

    agree(step)


@pytest.mark.parametrize(("ranks", "width"), [(3, 40), pytest.param(8, 2048, marks=pytest.mark.gpu)])
def test_the_best_of_all_ranks(agree, ints, device, ranks, width):
    scores = ints(-3, 4, ranks, 4, width).float()  # so that ties lie on the boundary
    scores[:, 0, 0], scores[:, 0, 1], scores[:, 1] = torch.nan, -0.0, torch.randn(ranks, width, device=device)
    rows = torch.arange(width, dtype=torch.int32, device=device).repeat(4, 1)
    rows[2, width // 8 :], rows[3] = -1, -1

    def keys_of(glue):
        shares = [Visibility(2 * ranks, 2 * rank, 2) for rank in range(ranks)]
        return torch.stack([filled(rows.long(), glue.rank_keys, scores[r], rows, shares[r]) for r in range(ranks)])

    keys = agree(keys_of)
    assert (keys[:, 3] == NO_KEY).all()
    kept = agree(lambda glue: torch.stack([filled(rows, glue.keep_best, keys, rank) for rank in range(ranks)]))
    assert (kept >= 0).sum((0, 2)).tolist() == [width, width, ranks * (width // 8), 0]
