"""When `select` leaves short rows unscored, and when it hands a whole batch to one kernel."""

import pytest
import torch

from mla_dispatch.inputs.batch import Batch
from mla_dispatch.kernels.variant import example
from mla_dispatch.ops.picker import Picks
from mla_dispatch.ops.scores import ScoresArgs
from mla_dispatch.ops.select import SelectArgs, Selector
from mla_dispatch.ops.workspace import Workspace

BOTH = {"short_rows", "selects"}


@pytest.mark.parametrize(
    ("shortcuts", "tokens", "wanted", "expected"),
    [
        (BOTH, 2, "slots", [(2, 9, False)]),
        (BOTH, 3, "slots", [(3, 9, True)]),
        (BOTH, 3, "slots positions", [(3, 9, True)]),
        (BOTH, 3, "positions", [(2, 9, False), (1, 9, False)]),
        (BOTH, 3, "slots blocks", [(2, 0, False), (1, 0, False)]),
        (BOTH, 3, "keys", [(2, 0, False), (1, 0, False)]),
        ({"short_rows"}, 3, "slots", [(2, 9, False), (1, 9, False)]),
        ({"selects"}, 3, "slots", [(2, 0, False), (1, 0, False)]),
    ],
)
def test_a_shortcut_is_taken_only_where_nothing_else_reads_the_scores(shortcuts, tokens, wanted, expected):
    calls, two_rows = [], 2 * 64 * 4

    def scores(args):
        calls.append((args.batch.num_tokens, args.least_keys, args.slots is not None))
        return args.out

    problem, workspace = example(topk=8, max_context=64), Workspace(torch.device("cpu"))
    select = Selector(problem, workspace, two_rows, scores, lambda *_: None, {"decode": shortcuts})
    ints = torch.zeros(tokens, 8, dtype=torch.int32)
    scoring = ScoresArgs(ints, ints, ints, Batch.decode(ints[:, :1], ints[:, 0]))
    select(SelectArgs(scoring, Picks(**{"slots": None} | dict.fromkeys(wanted.split(), ints))))
    assert calls == expected
