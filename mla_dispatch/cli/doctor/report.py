"""The doctor's findings, and their JSON."""

import os
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from mla_dispatch import __version__
from mla_dispatch.cli.doctor.memory import Memory, cache_memory
from mla_dispatch.cli.doctor.question import Kind, Question
from mla_dispatch.cli.doctor.recording import REPORT_VERSION, Recording
from mla_dispatch.cli.doctor.verify import MAX_ERROR, Outcome
from mla_dispatch.facts import BF16, ROUTES
from mla_dispatch.matrix.cache_formats import resolve_cache_format
from mla_dispatch.matrix.decision import Candidate, Decision
from mla_dispatch.matrix.explain import describe_routing
from mla_dispatch.matrix.loading import load_matrix
from mla_dispatch.matrix.names import LAST_RESORT
from mla_dispatch.probing.environment import FATAL_ON_IMPORT, Library
from mla_dispatch.runtime.planner import Request, tuning_for
from mla_dispatch.runtime.trial import shape_of

OLDEST_SM = 80


@dataclass(frozen=True)
class Report:
    question: Question
    request: Request
    decisions: tuple[Decision, ...]  # for each of the question's specs
    plugins: dict[str, str | None]  # by engine: whether ours fits it, if it is installed
    outcomes: tuple[Outcome, ...] | None = None  # of --verify
    recording: Recording | None = None  # of --env

    @property
    def decision(self) -> Decision:
        return self.decisions[0]

    @property
    def kinds(self) -> list[tuple[Kind, Decision]]:
        """Those that were asked about, in the model's order."""
        decisions = dict(zip(self.question.specs, self.decisions, strict=True))
        return [(kind, decisions[kind.spec]) for kind in self.question.kinds if kind.spec in decisions]

    @property
    def memory(self) -> Memory | None:
        return cache_memory(self.question, self.request, self.decision.environment)

    @property
    def cache_format_reason(self) -> str:
        named, why = resolve_cache_format(
            load_matrix(self.request.matrix), self.request.kv_cache_dtype, self.decision.sm
        )
        actual = self.decision.problem.cache_format
        return why if named == actual else f"{why}, and at these widths FP8 is {actual}"

    @property
    def unserved(self) -> list[str]:
        return list(dict.fromkeys(op for decision in self.decisions for op in decision.unserved))

    @property
    def faults(self) -> list[str]:
        """What fails the deployment gate."""
        decision = self.decision
        faults = [f"no kernel can run {op}" for op in self.unserved]
        if self.question.strict and decision.environment.gpu is None:
            faults.append("--strict needs a GPU, and the device is the CPU")
        if self.question.strict or self.outcomes is not None:
            faults += [f"{library.module} does not survive its import" for library in self.fatal_libraries]
        for outcome in self.outcomes or ():
            if not outcome.passed:
                faults.append(f"{outcome.rule} {'could not be verified' if outcome.passed is None else 'failed'}")
        return faults

    @property
    def fatal_libraries(self) -> list[Library]:
        return [library for library in self.decision.environment.libraries if FATAL_ON_IMPORT in library.features]

    @cached_property
    def imprecise_rules(self) -> dict[str, float]:
        """The attention kernels that may be further off than ours, and how far."""
        rules = load_matrix(self.request.matrix).rules("attend")
        return {rule.id: rule.tolerance for rule in rules if rule.tolerance and rule.tolerance > MAX_ERROR}

    @property
    def warnings(self) -> list[str]:
        of_kernels = (
            warning for decision in self.decisions for warning in _kernel_warnings(decision, self.imprecise_rules)
        )
        return list(dict.fromkeys([*self.decision.environment.notes, *of_kernels, *self._other_warnings()]))

    def to_dict(self) -> dict[str, Any]:
        decision, memory = self.decision, self.memory
        return {
            "version": REPORT_VERSION,
            "mla_dispatch": __version__,
            "ok": not self.faults,
            "faults": self.faults,
            "warnings": self.warnings,
            "question": self.question.model_dump(mode="json"),
            **decision.to_dict(),
            "cache_format_reason": self.cache_format_reason,
            "layer_kinds": [_describe_kind(*entry) for entry in self.kinds],
            "memory": memory and asdict(memory),
            "verify": None if self.outcomes is None else [asdict(outcome) for outcome in self.outcomes],
            "tuning": tuning_for(self.request, decision.environment, decision.problem),
            "matrix_digest": self._matrix_digest(),
            **self.plugins,
        }

    def _other_warnings(self) -> Iterator[str]:
        decision, recording = self.decision, self.recording
        yield from describe_routing(decision)
        yield from self.question.caveats
        if (memory := self.memory) and memory.requests == 0:
            smaller = ", or use an FP8 cache" * (decision.problem.cache_format == BF16)
            yield f"no request's cache fits at this context; lower --max-context{smaller}"
        for library in self.fatal_libraries:
            yield (
                f"{library.module} crashes or hangs on import, and would do so in md.plan. "
                f"Reinstall it, or set MLA_DISPATCH_DISABLE={library.backend} (here, --disable {library.backend})"
            )
        if recording and recording.unknown_keys:
            yield f"the report has keys that this release ignores: {', '.join(recording.unknown_keys[:10])}"
        if recording and recording.matrix_digest not in (None, self._matrix_digest()):
            yield (
                f"the report was made with another capability matrix (by mla-dispatch {recording.mla_dispatch}), "
                "so this decision may differ from it; pass that file with --matrix"
            )
        yield from dict.fromkeys(
            f"md.plan will not see these verdicts: {outcome.not_stored}; set MLA_DISPATCH_HOME to a writable folder"
            for outcome in self.outcomes or ()
            if outcome.not_stored
        )
        if custom := self.request.matrix or os.environ.get("MLA_DISPATCH_MATRIX"):
            yield f"the capability matrix is {custom}, and not the one that ships"

    def _matrix_digest(self) -> str:
        return load_matrix(self.request.matrix).digest


def is_verified(decision: Decision, route: str, candidate: Candidate) -> bool:
    """Whether --verify passed this kernel on this machine, at exactly this shape."""
    about = candidate.rule.id, candidate.module, shape_of(ROUTES[route][0], decision.problem)
    return any(v.passed and (v.rule, v.module, v.shape) == about for v in decision.environment.verdicts)


def _describe_kind(kind: Kind, decision: Decision) -> dict[str, Any]:
    described = {key: value for key, value in decision.to_dict().items() if key != "environment"}
    return {"name": kind.name, "layers": kind.layers, **described}


def _kernel_warnings(decision: Decision, imprecise: Collection[str]) -> Iterator[str]:
    yield from decision.notes.values()
    if decision.environment.gpu is None:
        return
    if decision.environment.gpu.sm < OLDEST_SM:
        yield f"SM{decision.sm} is older than any of the kernels, which begin with SM{OLDEST_SM} (A100, RTX 30 series)"
    if decision.falls_back("scores"):
        yield "scores runs on the torch indexer, which is many times slower and turns CUDA graphs off"
    if decision.falls_back("attend"):
        yield "attend falls back to torch, which is many times slower than any attention kernel"
    for rule in (band.rule for band in decision.routes.get("attend", ())):
        if rule.id in imprecise:
            exact = next((c.rule.backend for c in decision.candidates["attend"] if not c.rule.tolerance), LAST_RESORT)
            yield (
                f"attend on {rule.id} may be {rule.tolerance:.0%} off, where our kernels stay within {MAX_ERROR:.1%}. "
                f"{rule.why.strip()} To avoid that: backends={{'attend': '{exact}'}} (here, --backend attend={exact}), "
                f"or MLA_DISPATCH_DISABLE={rule.backend}"
            )
