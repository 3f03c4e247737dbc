"""What the probe found, as plain data that round-trips through JSON."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from mla_dispatch.documents import parse_object
from mla_dispatch.errors import ConfigError

ENVIRONMENT_VERSION = 1

Count = Annotated[int, Field(gt=0, lt=1 << 31)]

# absent: not installed. broken: installed, but it does not import.
# unsupported: it imports, and offers nothing that we can call.
Status = Literal["ok", "absent", "broken", "unsupported"]

# Features of a library that the probe adds.
PREBUILT = "prebuilt"  # its kernels came compiled, so it needs no nvcc
READ_FROM_SOURCE = "read_from_source"  # it was not imported, so only a launch can show whether it loads
FATAL_ON_IMPORT = "fatal_on_import"  # it crashed or hung the process that imported it
SUPPOSED = "supposed"  # it is not installed, and would come with a CUDA build of torch

ENGINES = ("vllm", "sglang")
PINNING_PACKAGES = (*ENGINES, "flashinfer-cubin", "flashinfer-jit-cache")  # each needs one release of some library


class Record(BaseModel):
    """A later release may add keys without raising the version, if they can be left out."""

    model_config = ConfigDict(frozen=True, extra="ignore")

    @classmethod
    def parse(cls, fields: object, source: str) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            errors = error.errors(include_url=False, include_input=False)[:3]
            faults = [f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}".lstrip(": ") for fault in errors]
            more = f"; and {error.error_count() - 3} more" if error.error_count() > 3 else ""
            raise ConfigError(
                f"{source} is not what `mla-dispatch doctor --json` or Environment.to_json writes: "
                f"{'; '.join(faults)}{more}"
            ) from error


class Gpu(Record):
    name: str
    sm: Count
    sm_count: Count
    shared_memory: Count  # the most bytes that one block may opt in to
    memory: int = Field(default=0, ge=0, lt=1 << 63)
    index: int = 0  # as CUDA counts
    uuid: str | None = None
    nvml_index: int | None = None  # as nvidia-smi counts
    mig: bool = False
    routed_from: Count | None = None  # the real SM version, where MLA_DISPATCH_ROUTE_AS gave `sm` another

    @property
    def real_sm(self) -> int:
        """What to compile for. `sm` says which kernels, tiles and instructions to use."""
        return self.routed_from or self.sm


class Toolchain(Record):
    python: str | None = None
    torch: str | None = None
    torch_cuda: str | None = None
    driver: str | None = None
    driver_cuda: str | None = None
    nvcc: str | None = None
    ptxas: str | None = None  # the one that Triton runs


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
    shape: dict[str, bool | int | str] = {}  # the facts of the problem that it ran on; it says nothing of others
    provisional: bool = False  # an error met while planning, which may be a passing one: each process tries again

    def covers(self, facts: Mapping[str, object]) -> bool:
        return all(facts.get(name) == value for name, value in self.shape.items())


class Environment(Record):
    version: int = ENVIRONMENT_VERSION
    gpu: Gpu | None = None  # the plan's own device; None for the CPU
    gpus: tuple[Gpu, ...] = Field(default=(), max_length=1024)
    toolchain: Toolchain = Toolchain()
    libraries: tuple[Library, ...] = ()
    packages: dict[str, str] = {}  # the versions of those of PINNING_PACKAGES that are installed
    verdicts: tuple[Verdict, ...] = ()
    notes: tuple[str, ...] = ()  # what is amiss with the machine, and the fix
    supposed: bool = False  # the GPU, driver and CUDA versions were made up by `doctor --arch`

    @property
    def installed(self) -> dict[str, str | None]:
        """Versions by distribution. Older records show an engine only by the libraries inside it."""
        return {
            **{
                copy.distribution: copy.version
                for copy in self.libraries
                if copy.distribution and copy.status != "absent"
            },
            **self.packages,
        }

    @property
    def engines(self) -> list[str]:
        return [name for name in ENGINES if name in self.installed]

    def copies(self, backend: str) -> tuple[Library, ...]:
        return tuple(library for library in self.libraries if library.backend == backend)

    def with_verdicts(self, *verdicts: Verdict) -> Self:
        """With these verdicts in place of its own."""
        return self.model_copy(update={"verdicts": verdicts})

    def to_json(self) -> str:
        return self.model_dump_json(indent=2)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """From `to_json`'s text, or from a whole `doctor --json` report."""
        return cls.from_document(parse_object(text, "the environment"), "the environment")

    @classmethod
    def from_document(cls, document: Mapping[str, Any], source: str) -> Self:
        fields = document.get("environment", document)
        if isinstance(fields, Mapping):
            require_version(fields, ENVIRONMENT_VERSION, source)
            if "gpu" not in fields:  # or any empty object would pass for a bare CPU
                raise ConfigError(f"{source} has no 'gpu' key; record it with `mla-dispatch doctor --json`")
        return cls.parse(fields, source)


def require_version(document: Mapping[str, Any], newest: int, source: str) -> None:
    version = document.get("version", newest)
    if isinstance(version, int | float) and version > newest:
        raise ConfigError(
            f"{source} has format version {version}, and this mla-dispatch reads up to {newest}; upgrade mla-dispatch"
        )
