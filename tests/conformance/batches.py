"""The batches that every indexer and top-k must serve: (lengths, next_n or query lengths)."""

import pytest

from tests.conformance.rules import ON_GPU, TOPK

LONG = 5 * TOPK + 17 if ON_GPU else 2 * TOPK + 17
PREFILL = 150 if ON_GPU else 5

BATCHES = {
    "decode": ([LONG, 1, 0, TOPK, TOPK + 1, 64, -3, 100], 1),
    "draft2": ([LONG, 0, 1, TOPK + 1], 2),
    "draft3": ([2, LONG, 0, 65], 3),
    "draft5": ([LONG, 0, 66], 5),
    "mixed": ([LONG, 77, PREFILL, 0, TOPK + 2, 9, 2], [PREFILL, 1, PREFILL, 2, 4, 0, 3]),
    "padding": ([0, 0, -1, 0], 2),
    "ragged_padding": ([0, -5], [3, 1]),
    "empty": ([], 1),
    "ragged_empty": ([5], [0]),
}


def batches(*names):
    names = names or BATCHES
    return pytest.mark.parametrize(("lengths", "new"), [pytest.param(*BATCHES[name], id=name) for name in names])
