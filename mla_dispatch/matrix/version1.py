"""Version 1 of the matrix: one list of rules for each op, whatever the GPU. It is migrated as it is loaded."""

from collections.abc import Iterator, Sequence
from typing import Literal, get_args

from pydantic import Field, StrictBool, StrictInt

from mla_dispatch.facts import CACHE_FORMATS, FEATURES, INDEX_FORMATS, VERSION_1_FEATURES, VERSION_1_FORMATS
from mla_dispatch.matrix import consistency, schema
from mla_dispatch.matrix.names import LAST_RESORT
from mla_dispatch.matrix.schema import FORMAT_FACTS, Checked, Choice, Conditions, Matrix, Text
from mla_dispatch.matrix.yaml_source import Mistake, Place

# All that version 1 knew. Later kernels are not added here.
KERNELS = {
    "write": "triton.write torch.write",
    "scores": "deepgemm.scores cuda.scores triton.scores torch.scores",
    "top_k": "cuda.top_k triton.top_k torch.top_k",
    "attend": "flashinfer.packed_decode flashinfer.trtllm_decode flashmla.sparse_decode flashmla.sparse_prefill "
    "cuda.attend cuda.attend_wide cuda.attend_slim triton.attend torch.attend",
}
LATER_VALUES = {*CACHE_FORMATS, *INDEX_FORMATS, *consistency.CHOICES["batch"]} - {
    *VERSION_1_FORMATS,
    "decode",
    "speculative",
    "ragged",
}
CPU_BACKENDS = {"always": LAST_RESORT, "interpreter": "triton"}


class Needs(schema.LibraryNeeds):
    install: str | None = None


class Rule(schema.Node):
    id: Text
    kernel: str
    sm: tuple[StrictInt, ...]
    portable: StrictBool = False  # also applies, unchecked, to GPUs that `sm` does not list
    min_sm: StrictInt = 0  # the oldest GPU that `portable` reaches
    cpu: Literal["never", "interpreter", "always"] = "never"
    needs: Needs = Needs()
    when: Conditions = Field({})  # what the kernel can do
    fastest_when: tuple[Conditions, ...] = ()  # where it keeps its place in the order: any one of these
    cudagraph: StrictBool
    checked: dict[int, Checked] = Field({})
    tolerance: float | None = Field(None, gt=0)
    why: Text

    @property
    def backend(self) -> str:
        return self.kernel.partition(".")[0]

    def reaches(self, sm: int, by_name: bool = True) -> bool:
        return (by_name and sm in self.sm) or (self.portable and sm >= self.min_sm)


class File(schema.MatrixFile):
    ops: dict[str, tuple[Rule, ...]]


class _Migrated(Matrix):
    file_digest: str  # reports know the matrix by it

    @property
    def digest(self) -> str:
        return self.file_digest


class _BeforeLastResort(Choice):
    """A kernel outside its best range still beats a last resort, but not the rules behind one that cannot run."""

    last_resort: str

    @property
    def requires(self) -> set[str]:
        return {self.kernel, self.last_resort}


def inconsistencies(file: File) -> Iterator[Mistake]:
    yield from consistency.in_common_parts(file)
    table = file.cache_formats
    named = {table.auto, *table.auto_by_sm.values(), *table.aliases.values(), *table.index_aliases.values()}
    yield from (Mistake(("cache_formats",), f"{name} needs a version 2 matrix") for name in LATER_VALUES & named)
    yield from consistency.in_ids("ops", {op: [[rule.id] for rule in rules] for op, rules in file.ops.items()}, KERNELS)
    for op in KERNELS:
        for position, rule in enumerate(file.ops.get(op, ())):
            yield from _in_rule(("ops", op, position), op, rule)


def _in_rule(place: Place, op: str, rule: Rule) -> Iterator[Mistake]:
    if rule.kernel not in (known := KERNELS[op].split()):
        yield Mistake((*place, "kernel"), consistency.unknown(f"{op} kernel", rule.kernel, known))
    elif CPU_BACKENDS.get(rule.cpu, rule.backend) != rule.backend:
        yield Mistake((*place, "cpu"), f"{rule.cpu} is only for {CPU_BACKENDS[rule.cpu]} kernels")
    yield from consistency.in_sms((*place, "sm"), rule.sm)
    for sm in rule.checked:
        if not rule.reaches(sm):
            yield Mistake((*place, "checked"), f"SM{sm} is not among the GPUs that the rule runs on")
    if rule.min_sm:
        yield from consistency.in_sms((*place, "min_sm"), [rule.min_sm])
        if not rule.portable:
            yield Mistake((*place, "min_sm"), "has no effect without `portable: true`")
    yield from consistency.in_needs((*place, "needs"), rule.needs)
    yield from _in_conditions((*place, "when"), op, rule.when)
    for position, conditions in enumerate(rule.fastest_when):
        yield from _in_conditions((*place, "fastest_when", position), op, conditions)


def _in_conditions(place: Place, op: str, conditions: Conditions) -> Iterator[Mistake]:
    yield from consistency.in_conditions(place, op, conditions)
    for fact, condition in conditions.items():
        later = (
            [fact] if fact not in get_args(schema.Version1Fact) else LATER_VALUES.intersection(condition.one_of or ())
        )
        yield from (Mistake((*place, fact), f"{name} needs a version 2 matrix") for name in later)


def migrate(file: File) -> Matrix:
    rules = [rule for listed in file.ops.values() for rule in listed]
    sms = sorted({sm for rule in rules for sm in (*rule.sm, *rule.checked)})
    onward = sorted({rule.min_sm for rule in rules} - {0})
    members = {
        **{f"sm{sm}": {rule.id for rule in rules if rule.reaches(sm)} for sm in sms},
        **{f"sm{sm}+": {rule.id for rule in rules if rule.reaches(sm, by_name=False)} for sm in onward},
        "other": {rule.id for rule in rules if rule.reaches(0)},
        "cpu": {rule.id for rule in rules if rule.cpu != "never"},
    }
    return _Migrated(
        version=file.version,
        cache_formats=file.cache_formats,
        known_bad=file.known_bad,
        kernels={op: tuple(_kernel(op, rule) for rule in listed) for op, listed in file.ops.items()},
        architectures={
            name: {op: tuple(_choices([rule for rule in listed if rule.id in here])) for op, listed in file.ops.items()}
            for name, here in members.items()
        },
        file_digest=file.digest,
    )


def _kernel(op: str, rule: Rule) -> schema.Rule:
    """A rule took whatever its conditions did not rule out, so it gets every format and feature of its time."""
    formats = {
        fact: [name for name in consistency.CHOICES[fact] if name in VERSION_1_FORMATS]
        for fact in FORMAT_FACTS.get(op, ())
    }
    features = sorted(name for name in VERSION_1_FEATURES if op in FEATURES[name].ops)
    kept = {name: value for name, value in rule if name in ("id", "cudagraph", "checked", "tolerance", "why")}
    kept["needs"] = {name: value for name, value in rule.needs if value}
    return schema.Rule.model_validate(kept | {"code": rule.kernel, "takes": formats | rule.when, "features": features})


def _choices(rules: Sequence[Rule]) -> Iterator[Choice]:
    yielding: list[str] = []
    for rule in rules:
        if rule.backend == LAST_RESORT:
            yield from (_BeforeLastResort(kernel=name, last_resort=rule.id) for name in yielding)
            yield Choice(kernel=rule.id)
        else:
            yield from (Choice(kernel=rule.id, when=when) for when in rule.fastest_when or ({},))
            yielding += [rule.id] * bool(rule.fastest_when)
    yield from (Choice(kernel=name) for name in yielding)
