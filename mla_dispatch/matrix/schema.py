"""The shape of a capability matrix file."""

import hashlib
import re
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictBool, StrictInt, StrictStr

MATRIX_VERSION = 2
ARCHITECTURE = re.compile(r"sm(?P<sm>[1-9][0-9]{0,8})(?P<onward>\+?)|other|cpu")

Positive = Annotated[StrictInt, Field(gt=0)]
Text = Annotated[StrictStr, Field(min_length=1)]
Checked = Literal["ran", "compiled", "contract", "unchecked"]
Version1Fact = Literal[
    "num_heads",
    "index_heads",
    "topk",
    "kv_lora_rank",
    "rope_dim",
    "index_dim",
    "cache_format",
    "index_format",
    "page_size",
    "max_context",
    "deterministic",
    "scales",
    "strided_pages",
    "row_bytes",
    "batch",
    "tokens",
]
FactName = Literal[
    Version1Fact,
    "value_dim",
    "window",
    "index_page_size",
    "candidate_blocks",
    "candidate_block_size",
    "batch_invariant",
]
# The formats that each op touches. A kernel must list those that it takes.
FORMAT_FACTS: dict[str, tuple[FactName, ...]] = {
    "write": ("cache_format", "index_format"),
    "scores": ("index_format",),
    "attend": ("cache_format",),
}


class Node(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Condition(Node):
    one_of: tuple[StrictBool | StrictInt | StrictStr, ...] | None = Field(None, alias="in")
    min: StrictInt | None = None
    max: StrictInt | None = None
    multiple_of: Positive | None = None


# A list of values stands for {in: [...]}.
Conditions = dict[FactName, Annotated[Condition, BeforeValidator(lambda v: {"in": v} if isinstance(v, list) else v)]]


class Install(Node):
    """A command, and where it is known to resolve and to give a build that works. Versions are PEP 440 specifiers."""

    command: Text
    torch: str | None = None
    cuda: str | None = None  # that torch is built for
    unless: tuple[Text, ...] = ()  # requirements, such as "a>=2", that it would break if they are installed


class LibraryNeeds(Node):
    """What a copy of the backend's library, and the toolchain, must offer."""

    symbols: dict[str, tuple[str, ...]] = {}  # name -> parameters that it must take
    features: tuple[str, ...] = ()
    since: str | None = None  # the first release known to have them; advice, never a test
    cuda: str | None = None  # the oldest CUDA that torch may be built for
    nvcc: str | None = None  # the oldest nvcc, for libraries that compile at run time


class Needs(LibraryNeeds):
    cuda_by_sm: dict[int, str] = {}  # in place of `cuda`, on GPUs that came after it
    # The first that fits is advised. A bare command stands for [{command: ...}].
    install: Annotated[
        tuple[Install, ...], BeforeValidator(lambda v: [{"command": v}] if isinstance(v, str) else v)
    ] = ()


class Rule(Node):
    """A kernel: what it takes, and what it needs."""

    id: Text
    formerly: tuple[Text, ...] = ()  # ids that saved tunings may know it by
    kernel: str = Field(alias="code")
    when: Conditions = Field({}, alias="takes")
    features: tuple[str, ...] = ()
    needs: Needs = Needs()
    cudagraph: StrictBool
    checked: dict[int, Checked] = {}
    tolerance: float | None = Field(None, gt=0)  # the relative error of a kernel that rounds more than the others
    why: Text

    @property
    def backend(self) -> str:
        return self.kernel.partition(".")[0]

    def checked_on(self, sm: int | None) -> Checked:
        return "ran" if sm is None else self.checked.get(sm, "unchecked")


class Choice(Node):
    """A place in an architecture's list."""

    kernel: Text
    when: Conditions = {}

    @property
    def requires(self) -> set[str]:
        """The kernels that must be able to run for this place to count."""
        return {self.kernel}


# A bare id stands for {kernel: id}.
Choices = tuple[Annotated[Choice, BeforeValidator(lambda v: {"kernel": v} if isinstance(v, str) else v)], ...]


class CacheFormats(Node):
    aliases: dict[str, str]
    index_aliases: dict[str, str]
    refused: dict[str, str] = {}  # spelling -> why
    auto: str
    auto_by_sm: dict[int, str] = {}


class KnownBad(Node):
    """A build that imports and then fails. Version fields are PEP 440 specifiers."""

    distribution: Text
    versions: Text
    torch: str | None = None
    sm: tuple[StrictInt, ...] | None = None
    reason: Text
    fix: Text | None = None  # in place of the kernel's own `install`


class MatrixFile(Node):
    """What every version of the file has."""

    version: Positive
    cache_formats: CacheFormats
    known_bad: tuple[KnownBad, ...] = ()

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:16]


class Matrix(MatrixFile):
    kernels: dict[str, tuple[Rule, ...]]  # by op
    architectures: dict[str, dict[str, Choices]]  # by architecture, then by op

    def rules(self, op: str) -> tuple[Rule, ...]:
        return self.kernels.get(op, ())

    def sms(self, onward: bool = False) -> list[int]:
        """The SM versions that have lists of their own, or those from which `smN+` lists apply."""
        names = filter(None, map(ARCHITECTURE.fullmatch, self.architectures))
        return sorted(int(name["sm"]) for name in names if name["sm"] and bool(name["onward"]) == onward)

    def architecture_of(self, sm: int | None) -> str:
        """None is the CPU."""
        if sm is None:
            return "cpu"
        names = (f"sm{sm}", *(f"sm{oldest}+" for oldest in reversed(self.sms(onward=True)) if oldest <= sm))
        return next((name for name in names if name in self.architectures), "other")

    def choices(self, op: str, sm: int | None) -> tuple[Choice, ...]:
        return self.architectures.get(self.architecture_of(sm), {}).get(op, ())

    def listed(self, sm: int | None) -> list[Rule]:
        """The kernels that the device's lists name."""
        named = {choice.kernel for op in self.kernels for choice in self.choices(op, sm)}
        return [rule for rules in self.kernels.values() for rule in rules if rule.id in named]

    def homes(self, rule: Rule) -> list[str]:
        """The architectures whose lists name the kernel."""
        return [
            name
            for name, lists in self.architectures.items()
            if any(choice.kernel == rule.id for choices in lists.values() for choice in choices)
        ]
