"""The doctor's findings, as JSON and back."""

import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field, PositiveInt

from mla_dispatch import __version__
from mla_dispatch.cli.doctor.question import Question
from mla_dispatch.cli.doctor.verify import Outcome
from mla_dispatch.documents import read_object
from mla_dispatch.matrix.cache_formats import resolve_cache_format
from mla_dispatch.matrix.decision import Candidate, Decision
from mla_dispatch.matrix.explain import describe_routing
from mla_dispatch.matrix.loading import load_matrix
from mla_dispatch.probing.environment import Environment, Record, require_version
from mla_dispatch.runtime.planner import Request, tuning_for
from mla_dispatch.runtime.trial import shape_of

REPORT_VERSION = 1


class Recording(Record):
    """What went into a report's decision. A bare environment has none of the rest."""

    model_config = ConfigDict(frozen=True, extra="ignore")

    environment: Environment
    question: Question | None = None
    tuning: dict[str, list[tuple[PositiveInt | None, str]]] = Field(default_factory=dict)
    vllm: str | None = None
    mla_dispatch: str | None = None
    matrix_digest: str | None = None


def read_recording(path: Path) -> Recording:
    document = read_object(path, "Record one with `mla-dispatch doctor --json`")
    require_version(document, REPORT_VERSION, str(path))
    environment = Environment.from_document(document, str(path))
    rest = document if "environment" in document else {}
    return Recording.parse({**rest, "environment": environment}, str(path))


@dataclass(frozen=True)
class Report:
    question: Question
    request: Request
    decision: Decision
    vllm: str | None
    outcomes: tuple[Outcome, ...] | None = None  # of --verify
    recording: Recording | None = None  # of --env

    @property
    def cache_format_reason(self) -> str:
        return resolve_cache_format(load_matrix(self.request.matrix), self.request.kv_cache_dtype, self.decision.sm)[1]

    @property
    def faults(self) -> list[str]:
        """What fails the deployment gate."""
        decision = self.decision
        faults = [f"no kernel can run {op}" for op in decision.unserved]
        if self.question.strict and decision.environment.gpu is None:
            faults.append("--strict needs a GPU, and the device is the CPU")
        for outcome in self.outcomes or ():
            if not outcome.passed:
                faults.append(f"{outcome.rule} {'could not be verified' if outcome.passed is None else 'failed'}")
        return faults

    @property
    def warnings(self) -> list[str]:
        return [*self.decision.environment.notes, *self.decision.notes.values(), *self._other_warnings()]

    def is_verified(self, op: str, candidate: Candidate) -> bool:
        """Whether --verify passed this kernel on this machine, at exactly this shape."""
        about = candidate.rule.id, candidate.module, shape_of(op, self.decision.problem)
        return any(v.passed and (v.rule, v.module, v.shape) == about for v in self.decision.environment.verdicts)

    def to_dict(self) -> dict[str, Any]:
        decision = self.decision
        return {
            "version": REPORT_VERSION,
            "mla_dispatch": __version__,
            "ok": not self.faults,
            "faults": self.faults,
            "warnings": self.warnings,
            "question": self.question.model_dump(mode="json"),
            **decision.to_dict(),
            "cache_format_reason": self.cache_format_reason,
            "verify": None if self.outcomes is None else [asdict(outcome) for outcome in self.outcomes],
            "tuning": tuning_for(self.request, decision.environment, decision.problem),
            "matrix_digest": self._matrix_digest(),
            "vllm": self.vllm,
        }

    def _other_warnings(self) -> Iterator[str]:
        decision, recording = self.decision, self.recording
        yield from describe_routing(decision)
        yield from self.question.caveats
        if decision.environment.gpu and decision.falls_back("scores"):
            yield "scores runs on the torch indexer, which is many times slower and turns CUDA graphs off"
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
