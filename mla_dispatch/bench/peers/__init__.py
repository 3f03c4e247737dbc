"""The vendors' kernels called bare, at their best: inputs already padded, quantized and scheduled."""

import itertools
from collections.abc import Callable, Collection, Iterator
from functools import partial

from mla_dispatch.bench.contender import Contender
from mla_dispatch.bench.peers.attend import attenders
from mla_dispatch.bench.peers.libraries import Libraries, Part
from mla_dispatch.bench.peers.select import scorers, selectors
from mla_dispatch.bench.timing import Call, Outputs
from mla_dispatch.bench.workloads.attend import Attend, Step
from mla_dispatch.bench.workloads.base import Workload
from mla_dispatch.bench.workloads.select import Scores, Select, TopK
from mla_dispatch.probing.environment import Environment


class Peers:
    """A kernel that `skipped` names is left out of the stacks too."""

    def __init__(self, environment: Environment, disabled: Collection[str], skipped: Callable[[str], bool]) -> None:
        self._libraries, self._skipped = Libraries(environment, disabled), skipped

    def of(self, work: Workload) -> Iterator[Contender]:
        libraries, stages = self._libraries, []
        if isinstance(work, Scores):
            stages = [scorers(libraries, work)]
        elif isinstance(work, TopK):
            stages = [selectors(libraries, work)]
        elif isinstance(work, Attend):
            stages = [attenders(libraries, work)]
        elif isinstance(work, Select | Step):
            stages = [scorers(libraries, work.scores, flat=True), selectors(libraries, work)]
            stages += [attenders(libraries, work.attend)] if isinstance(work, Step) else []
        else:
            return
        kept = [[part for part in stage if not self._skipped(f"bare-{part.name}")] for stage in stages]
        for parts in itertools.product(*kept):
            name = parts[0].name if len(parts) == 1 else "vendors:" + "+".join(part.name for part in parts[1:])
            shown = parts[1:] or parts  # a stack's scores are no result of it
            yield Contender(f"bare-{name}", "peer", partial(_chain, work, parts), unpad=partial(_unpad, shown))


def _chain(work: Workload, parts: tuple[Part, ...]) -> Call:
    kernels = [part.prepare() for part in parts]
    inputs = work.scores if isinstance(work, TopK) else work.slots if isinstance(work, Attend) else [None] * work.sets

    def call(number: int) -> Outputs:
        value = inputs[number]
        results = [value := kernel(number, value) for kernel in kernels]
        return tuple(results[1:] or results)

    return call


def _unpad(parts: tuple[Part, ...], outputs: Outputs) -> Outputs:
    return tuple(part.unpad(output) for part, output in zip(parts, outputs, strict=True))
