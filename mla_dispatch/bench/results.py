"""What a benchmark run found, as a versioned JSON file."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

from pydantic import PositiveFloat, ValidationError, model_validator

from mla_dispatch.errors import ConfigError
from mla_dispatch.probing.environment import Environment, Record
from mla_dispatch.state import write_atomically

REPORT_VERSION = 1

# own: a CUDA or Triton rule. adapter: a vendor's kernel behind our contract. peer: a vendor's kernel called bare.
# plan: a call through the public API. baseline: the least that such a call could cost.
Kind = Literal["own", "adapter", "peer", "torch", "plan", "baseline"]
Status = Literal["ok", "wrong", "failed"]

BATCH_AXES = ("requests", "context")
# Each suite, and the axes that every one of its cells has. They run across its table.
COLUMN_AXES = {
    "attend": ("tokens",),
    "drafts": ("requests",),
    "scores": BATCH_AXES,
    "top_k": BATCH_AXES,
    "select": BATCH_AXES,
    "write": ("tokens",),
    "step": BATCH_AXES,
    "prefill": ("tokens", "context"),
    "lengths": ("op", "context"),
    "v4_attend": ("tokens",),
    "v4_step": BATCH_AXES,
    "dispatch": ("op",),
    "host": ("op", "context"),
}


class Cell(Record):
    suite: str
    shape: dict[str, int | str]

    @model_validator(mode="after")
    def _has_its_axes(self) -> Self:
        if self.suite not in COLUMN_AXES or not self.shape.keys() >= set(COLUMN_AXES[self.suite]):
            raise ValueError(f"`{self}` is no cell of any suite")
        return self

    @property
    def op(self) -> str:
        return str(self.shape.get("op", "attend" if self.suite == "drafts" else self.suite.removeprefix("v4_")))

    @property
    def is_prompt(self) -> bool:
        return self.suite in ("prefill", "lengths") and "tokens" in self.shape

    @property
    def new_tokens(self) -> int:
        """Of each request."""
        return self.size("tokens", self.size("next_n"))

    @property
    def width(self) -> int:
        """The positions that its block table spans."""
        return max(self.size("width"), self.size("context"))

    def size(self, axis: str, default: int = 1) -> int:
        return int(self.shape.get(axis, default))

    def __str__(self) -> str:
        return " ".join([self.suite, *(f"{axis}={value}" for axis, value in self.shape.items())])


class Measurement(Record):
    name: str
    kind: Kind
    status: Status
    microseconds: PositiveFloat | None = None  # the median; only a right answer is given a time
    spread: float | None = None  # the interquartile range over the median
    method: str | None = None
    error: float | None = None
    detail: str = ""


class Result(Record):
    cell: Cell
    measurements: tuple[Measurement, ...]
    floor: float | None = None  # microseconds
    bytes: int = 0
    flops: int = 0
    chosen: str | None = None  # the contender that a default plan runs
    chosen_alone: str | None = None  # the same, with no vendor library

    def time_of(self, name: str | None) -> float | None:
        return next((entry.microseconds for entry in self.measurements if entry.name == name), None)

    def fastest(self, *kinds: Kind) -> float | None:
        times = [entry.microseconds for entry in self.measurements if entry.kind in kinds and entry.microseconds]
        return min(times, default=None)

    @property
    def peer(self) -> float | None:
        """A vendor's best time. Our adapter counts too, since some vendor kernels are only reached through it."""
        return self.fastest("peer", "adapter")

    @property
    def faults(self) -> list[Measurement]:
        """A peer that refuses a shape is no fault of ours."""
        return [entry for entry in self.measurements if entry.status != "ok" and entry.kind != "peer"]


class Rates(Record):
    """Per second, measured on the device."""

    bytes: float
    bf16_flops: float
    fp8_flops: float


class Report(Record):
    version: int = REPORT_VERSION
    environment: Environment
    rates: Rates | None = None
    results: tuple[Result, ...] = ()

    @property
    def device(self) -> str:
        return self.environment.gpu.name if self.environment.gpu else "CPU"

    def suite(self, name: str) -> list[Result]:
        return [result for result in self.results if result.cell.suite == name]

    def save(self, path: Path) -> None:
        write_atomically(path, self.model_dump_json(indent=1, exclude_none=True) + "\n")

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            stored = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot read benchmark results from {path}: {error}") from error
        version = stored.get("version") if isinstance(stored, dict) else None
        if version != REPORT_VERSION:
            raise ConfigError(f"{path} has version {version!r}; this release reads results of version {REPORT_VERSION}")
        try:
            return cls.model_validate(stored)
        except ValidationError as error:
            raise ConfigError(f"{path} does not hold results of `mla-dispatch bench`: {error}") from error


def merge(reports: Sequence[Report]) -> Report:
    """A later cell replaces an earlier one whole, so that no ratio mixes two runs."""
    if len(devices := {report.device for report in reports}) > 1:
        raise ConfigError(
            f"these results come from different devices ({', '.join(sorted(devices))}); render each apart"
        )
    results = {str(result.cell): result for report in reports for result in report.results}
    return reports[-1].model_copy(update={"results": tuple(results.values())})
