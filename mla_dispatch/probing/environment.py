"""What the probe found, as plain data that round-trips through JSON."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from mla_dispatch.errors import ConfigError

ENVIRONMENT_VERSION = 1

# absent: not installed. broken: installed, but it does not import.
# unsupported: it imports, and offers nothing that we can call.
Status = Literal["ok", "absent", "broken", "unsupported"]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Gpu(Record):
    name: str
    sm: int
    sm_count: int
    shared_memory: int  # the most bytes that one block may opt in to
    memory: int = 0
    index: int = 0
    uuid: str | None = None


class Toolchain(Record):
    python: str | None = None
    torch: str | None = None
    torch_cuda: str | None = None
    driver: str | None = None
    driver_cuda: str | None = None
    nvcc: str | None = None
    ptxas: str | None = None


class Library(Record):
    """One installed copy of a backend's library. A backend may have several, such as vLLM's vendored ones."""

    backend: str
    module: str
    status: Status
    distribution: str | None = None
    version: str | None = None
    error: str | None = None
    fix: str | None = None
    symbols: dict[str, tuple[str, ...]] = {}  # dotted name under `module` -> its parameters
    features: tuple[str, ...] = ()  # what signatures cannot show, such as "sm120"


class Verdict(Record):
    """What happened when a rule's kernel was launched here."""

    rule: str
    module: str | None
    passed: bool
    detail: str = ""


class Environment(Record):
    version: int = ENVIRONMENT_VERSION
    gpu: Gpu | None = None  # the plan's own device; None for the CPU
    gpus: tuple[Gpu, ...] = ()
    toolchain: Toolchain = Toolchain()
    libraries: tuple[Library, ...] = ()
    verdicts: tuple[Verdict, ...] = ()

    def copies(self, backend: str) -> tuple[Library, ...]:
        return tuple(library for library in self.libraries if library.backend == backend)

    def to_json(self) -> str:
        return self.model_dump_json(indent=2)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            raise ConfigError(f"not a recorded environment: {error}") from error
