"""Each op's inputs for one cell, the work that it must do, and the check of its answer.

Input sets are like the layers of one step: they share a batch, and each has its own cache and queries.
"""

from collections.abc import Callable

from mla_dispatch.bench.pools import Pools
from mla_dispatch.bench.results import Cell
from mla_dispatch.bench.workloads.attend import Attend, Step
from mla_dispatch.bench.workloads.base import Workload
from mla_dispatch.bench.workloads.host import HostTransfer
from mla_dispatch.bench.workloads.select import Scores, Select, TopK
from mla_dispatch.bench.workloads.write import Write
from mla_dispatch.problem import Problem

WORKLOADS: dict[str, Callable[[Cell, Problem, Pools], Workload]] = {
    "write": Write,
    "scores": Scores,
    "top_k": TopK,
    "select": Select,
    "attend": Attend,
    "step": Step,
    "store": HostTransfer,
    "load": HostTransfer,
}
