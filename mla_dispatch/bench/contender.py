"""One way to do a cell's work."""

from collections.abc import Callable
from dataclasses import dataclass

from mla_dispatch.bench.results import Kind
from mla_dispatch.bench.timing import Call, Outputs


@dataclass(frozen=True)
class Contender:
    name: str
    kind: Kind
    prepare: Callable[[], Call]  # untimed; may compile, and may fail
    capturable: bool = True
    unpad: Callable[[Outputs], Outputs] = tuple  # untimed; from a peer's layout to ours, for the check
