import torch

import mla_dispatch as md
from mla_dispatch import reference
from mla_dispatch.bench.compiling import shortened
from mla_dispatch.bench.pools import Pools
from mla_dispatch.bench.results import Cell
from mla_dispatch.bench.workloads import WORKLOADS
from mla_dispatch.problem import Problem


def workload(suite, least_slots=1 << 14, **shape):
    cell, pools = Cell(suite=suite, shape=shape), Pools(torch.device("cpu"), small=True)
    pools.least_slots = least_slots
    return WORKLOADS[cell.op](cell, Problem(md.ModelSpec(4, 4, 64, 0.1), "bf16"), pools)


def test_input_sets_read_different_pages():
    work = workload("scores", requests=2, context=300)
    pages = [index[page].data_ptr() for index in work.index for page in work.batch.block_table.flatten().tolist()]
    assert len(set(pages)) == len(pages) == work.sets * 10


def test_a_wide_table_adds_no_work():
    narrow, wide = (workload("top_k", requests=2, context=300, width=width) for width in (1, 6400))
    assert (wide.batch.block_table.shape, wide.scores[0].shape) == ((2, 100), (2, 6400))
    assert wide.bytes == narrow.bytes == 4 * 2 * (300 + 64)


def test_batches_of_unequal_lengths():
    assert sorted(workload("top_k", requests=4, context=640, lengths="mixed").lengths) == [10, 40, 160, 640]
    assert workload("top_k", requests=3, context=5000, lengths="one-long").lengths == [5000, 4096, 4096]


def test_offset_scores_are_far_from_zero():
    assert workload("top_k", requests=1, context=300, scores="offset").scores[0].min() > 6


def test_any_of_the_tied_positions_is_a_right_pick():
    work = workload("select", requests=1, context=300)
    work.scores.queries[0][1].zero_()
    last = reference.slots_of(work.batch.block_table[0], torch.arange(236, 300), 64)[None]
    assert work.error((last,), 0) == 0
    assert work.error((last.index_fill(1, torch.arange(16), -1),), 0) == 0.25


def test_drafts_share_picks_within_a_request_alone():
    first, *_, last, stranger = map(set, workload("drafts", requests=2, next_n=4, shared=75).slots[0][:5].tolist())
    assert 44 <= len(first & last) <= 52
    assert len(first & stranger) < 6


def test_a_prompts_tokens_pick_distinct_keys_that_they_see():
    for token, row in enumerate(workload("prefill", op="attend", tokens=90, context=100).slots[0].tolist()):
        count = min(64, token + 11)
        assert len(set(row[:count]) & set(range(token + 11))) == count
        assert row[count:] == [-1] * (64 - count)


def test_a_cell_is_shortened_for_compiling_but_keeps_its_table():
    cell = shortened(Cell(suite="top_k", shape={"requests": 8, "context": 131072}))
    assert (cell.size("context"), cell.width) == (4096, 131072)
