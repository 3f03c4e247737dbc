"""What `decide` returns: the kernels chosen, and every reason for passing one over."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from mla_dispatch.errors import printable
from mla_dispatch.facts import OPS, ROUTES
from mla_dispatch.matrix.names import LAST_RESORT
from mla_dispatch.matrix.schema import Rule
from mla_dispatch.probing.environment import Environment, Library

if TYPE_CHECKING:
    from mla_dispatch.problem import Problem


@dataclass(frozen=True)
class Candidate:
    rule: Rule
    library: Library | None

    @property
    def module(self) -> str | None:
        return self.library.module if self.library else None


@dataclass(frozen=True)
class Band:
    """Serves calls above the previous band's token count, up to `max_tokens`. None is all the rest."""

    candidate: Candidate
    max_tokens: int | None
    tuned: bool = False

    @property
    def rule(self) -> Rule:
        return self.candidate.rule


@dataclass(frozen=True)
class Rejection:
    op: str
    backend: str
    rule: str
    reason: str
    fix: str | None = None
    routine: bool = False  # it is another device's kernel, or merely ranks lower
    unsuited: bool = False  # it does not take this model or cache
    outranked: bool = False  # with nothing in its way, it would still not be chosen


@dataclass(frozen=True)
class Decision:
    environment: Environment
    problem: "Problem"
    routes: Mapping[str, tuple[Band, ...]]  # a route that nothing can serve has no bands
    candidates: Mapping[str, tuple[Candidate, ...]]  # per route, every rule that could run, in order
    rejected: tuple[Rejection, ...]
    notes: Mapping[str, str] = field(default_factory=dict)  # for an op that nothing serves, what it would take

    @property
    def sm(self) -> int | None:
        return self.environment.gpu.sm if self.environment.gpu else None

    @property
    def unserved(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(ROUTES[route][0] for route, bands in self.routes.items() if not bands))

    @property
    def cudagraph(self) -> bool:
        """Whether decode steps, speculative ones included, may be captured."""
        decode = [bands for route, bands in self.routes.items() if ROUTES[route][1] != "ragged"]
        capturable = all(bands and all(band.rule.cudagraph for band in bands) for bands in decode)
        return capturable and self.environment.gpu is not None

    def falls_back(self, route: str) -> bool:
        return any(band.rule.backend == LAST_RESORT for band in self.routes.get(route, ()))

    def reasons(self, op: str) -> str:
        """Why each rule of `op` was passed over, a line each."""
        lines = [f"  {self.notes[op]}."] if op in self.notes else []
        lines += [
            f"  {entry.rule}: {entry.reason}" + (f". Fix: {entry.fix}" if entry.fix else "")
            for entry in self.rejected
            if entry.op == op
        ]
        return "\n".join(map(printable, lines))

    def to_dict(self) -> dict[str, Any]:
        routes = {route: [self._describe(band) for band in bands] for route, bands in self.routes.items()}
        return {
            "environment": self.environment.model_dump(mode="json"),
            "cache_format": self.problem.cache_format,
            "index_format": self.problem.index_format,
            "cudagraph": self.cudagraph,
            "ops": {op: routes[op] for op in OPS if op in routes},
            "batch_routes": {route: bands for route, bands in routes.items() if route not in OPS},
            "rejected": [asdict(entry) for entry in self.rejected],
        }

    def _describe(self, band: Band) -> dict[str, Any]:
        return {
            "backend": band.rule.backend,
            "rule": band.rule.id,
            "max_tokens": band.max_tokens,
            "module": band.candidate.module,
            "checked": band.rule.checked_on(self.sm),
            "tuned": band.tuned,
        }
