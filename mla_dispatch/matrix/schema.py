"""The shape of a capability matrix file."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt, StrictStr

MATRIX_VERSION = 1

Positive = Annotated[StrictInt, Field(gt=0)]
Text = Annotated[StrictStr, Field(min_length=1)]
Checked = Literal["ran", "compiled", "contract", "unchecked"]
FactName = Literal[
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


class Node(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Condition(Node):
    one_of: tuple[StrictBool | StrictInt | StrictStr, ...] | None = Field(None, alias="in")
    min: StrictInt | None = None
    max: StrictInt | None = None
    multiple_of: Positive | None = None


Conditions = dict[FactName, Condition]


class Needs(Node):
    """What a copy of the backend's library, and the toolchain, must offer."""

    symbols: dict[str, tuple[str, ...]] = {}  # name -> parameters that it must take
    features: tuple[str, ...] = ()
    since: str | None = None  # the first release known to have them; advice, never a test
    cuda: str | None = None  # the oldest CUDA that torch may be built for
    nvcc: str | None = None  # the oldest nvcc, for libraries that compile at run time
    install: str | None = None  # the command that gets a build that passes


class Rule(Node):
    id: Text
    kernel: str
    sm: tuple[StrictInt, ...]
    portable: StrictBool = False  # also applies, unchecked, to GPUs that `sm` does not list
    min_sm: StrictInt = 0  # the oldest GPU that `portable` reaches
    cpu: Literal["never", "interpreter", "always"] = "never"
    needs: Needs = Needs()
    when: Conditions = {}  # what the kernel can do
    fastest_when: tuple[Conditions, ...] = ()  # where it keeps its place in the order: any one of these
    cudagraph: StrictBool
    checked: dict[int, Checked] = {}
    tolerance: float | None = Field(None, gt=0)  # the relative error of a kernel that rounds more than the others
    why: Text

    @property
    def backend(self) -> str:
        return self.kernel.partition(".")[0]

    def reaches(self, sm: int) -> bool:
        return sm in self.sm or (self.portable and sm >= self.min_sm)

    def checked_on(self, sm: int | None) -> Checked:
        return "ran" if sm is None else self.checked.get(sm, "unchecked")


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
    fix: Text


class Matrix(Node):
    version: Positive
    cache_formats: CacheFormats
    known_bad: tuple[KnownBad, ...] = ()
    ops: dict[Literal["write", "scores", "top_k", "attend"], tuple[Rule, ...]]

    def rules(self, op: str) -> tuple[Rule, ...]:
        return next((rules for name, rules in self.ops.items() if name == op), ())
