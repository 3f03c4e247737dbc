"""Mistakes in a matrix whose shape is right: names that mean nothing, and rules that could never pass."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import get_args

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version

from mla_dispatch.facts import CACHE_FORMATS, FEATURES, INDEX_FORMATS, OPS, ROUTES, Fact, Scales
from mla_dispatch.matrix.advice import parse_requirement
from mla_dispatch.matrix.cache_formats import spelling
from mla_dispatch.matrix.names import LAST_RESORT, kernel_names
from mla_dispatch.matrix.schema import (
    ARCHITECTURE,
    FORMAT_FACTS,
    CacheFormats,
    Choice,
    Condition,
    Conditions,
    LibraryNeeds,
    Matrix,
    MatrixFile,
    Needs,
    Rule,
)
from mla_dispatch.matrix.yaml_source import Mistake, Place

# Every other fact is a count.
CHOICES: Mapping[str, tuple[Fact, ...]] = {
    "cache_format": CACHE_FORMATS,
    "index_format": INDEX_FORMATS,
    "scales": get_args(Scales),
    "batch": tuple(dict.fromkeys(batch for _, batch in ROUTES.values())),
    "deterministic": (False, True),
    "batch_invariant": (False, True),
    "strided_pages": (False, True),
}
CPU_BACKENDS = (LAST_RESORT, "triton")
SM_VERSIONS = range(50, 1000)


def unknown(kind: str, name: object, known: Iterable[object]) -> str:
    names = [str(entry) for entry in known]
    close = get_close_matches(str(name).strip().lower(), names, n=1, cutoff=0.8)
    hint = f"did you mean {close[0]}?" if close and close[0] != name else f"use one of {', '.join(names)}"
    return f"unknown {kind} {name!r}; {hint}"


def inconsistencies(matrix: Matrix) -> Iterator[Mistake]:
    yield from in_common_parts(matrix)
    ids = {op: [(rule.id, *rule.formerly) for rule in rules] for op, rules in matrix.kernels.items()}
    yield from in_ids("kernels", ids, OPS)
    for op in OPS:
        for position, rule in enumerate(matrix.rules(op)):
            yield from _in_rule(("kernels", op, position), matrix, op, rule)
    for name, lists in matrix.architectures.items():
        place = ("architectures", name)
        if not (parsed := ARCHITECTURE.fullmatch(name)):
            yield Mistake(place, "is not an architecture; write sm90, sm80+ (that and newer), other or cpu")
        elif parsed["sm"]:
            yield from in_sms(place, [int(parsed["sm"])])
        yield from (Mistake((*place, op), unknown("op", op, OPS)) for op in lists if op not in OPS)
        for op in OPS:
            if op not in lists:
                yield Mistake((*place, op), "is missing; write [] if nothing runs it there")
            for position, choice in enumerate(lists.get(op, ())):
                yield from _in_choice((*place, op, position), matrix, op, choice)


def in_common_parts(matrix: MatrixFile) -> Iterator[Mistake]:
    yield from _in_formats(matrix.cache_formats)
    for position, bad in enumerate(matrix.known_bad):
        yield from _in_specifier(("known_bad", position, "versions"), bad.versions)
        yield from _in_specifier(("known_bad", position, "torch"), bad.torch)
        yield from in_sms(("known_bad", position, "sm"), bad.sm or ())


def in_ids(section: str, ids: Mapping[str, Sequence[Sequence[str]]], ops: Collection[str]) -> Iterator[Mistake]:
    """`ids` has the names of each rule, by op."""
    yield from (Mistake((section, op), unknown("op", op, ops)) for op in ids if op not in ops)
    ops_by_id: dict[str, str] = {}
    for op in ops:
        if not ids.get(op):
            yield Mistake((section, op), f"the op {op} has no rules; every op needs at least one")
        for position, names in enumerate(ids.get(op, ())):
            for name in names:
                if name in ops_by_id:
                    yield Mistake((section, op, position, "id"), f"duplicate id, also used under {ops_by_id[name]}")
                ops_by_id.setdefault(name, op)


def _in_formats(table: CacheFormats) -> Iterator[Mistake]:
    uses: list[tuple[Place, str, tuple[str, ...]]] = [
        (("auto",), table.auto, CACHE_FORMATS),
        *((("auto_by_sm", sm), name, CACHE_FORMATS) for sm, name in table.auto_by_sm.items()),
        *((("aliases", alias), name, CACHE_FORMATS) for alias, name in table.aliases.items()),
        *((("index_aliases", alias), name, INDEX_FORMATS) for alias, name in table.index_aliases.items()),
    ]
    for place, name, known in uses:
        if name not in known:
            yield Mistake(("cache_formats", *place), unknown("format", name, known))
    for key in ("aliases", "index_aliases", "refused"):
        for alias in getattr(table, key):
            if alias != spelling(alias):
                yield Mistake(("cache_formats", key, alias), f"would never match; write it as {spelling(alias)}")
    for alias in table.aliases:
        if alias in table.refused or alias == "auto":
            yield Mistake(("cache_formats", "aliases", alias), "would never match: `refused` and `auto` come first")
    yield from in_sms(("cache_formats", "auto_by_sm"), table.auto_by_sm)


def _in_rule(place: Place, matrix: Matrix, op: str, rule: Rule) -> Iterator[Mistake]:
    if rule.kernel not in kernel_names(op):
        yield Mistake((*place, "code"), unknown(f"{op} kernel", rule.kernel, kernel_names(op)))
    for fact in FORMAT_FACTS.get(op, ()):
        if fact not in rule.when:
            yield Mistake((*place, "takes", fact), f"is missing; list any of {', '.join(map(str, CHOICES[fact]))}")
    features = [name for name, feature in FEATURES.items() if op in feature.ops]
    for name in rule.features:
        if name not in features:
            yield Mistake((*place, "features"), unknown(f"{op} feature", name, features))
    for sm in rule.checked:
        if sm not in matrix.sms() or rule not in matrix.listed(sm):
            yield Mistake((*place, "checked"), f"there is no list under architectures.sm{sm} that names this kernel")
    yield from in_needs((*place, "needs"), rule.needs)
    yield from in_conditions((*place, "takes"), op, rule.when)


def _in_choice(place: Place, matrix: Matrix, op: str, choice: Choice) -> Iterator[Mistake]:
    rules = {rule.id: rule for rule in matrix.rules(op)}
    if choice.kernel not in rules:
        yield Mistake(place, unknown(f"{op} kernel", choice.kernel, rules))
    elif place[1] == "cpu" and rules[choice.kernel].backend not in CPU_BACKENDS:
        yield Mistake(place, f"only {' and '.join(CPU_BACKENDS)} kernels run on the CPU")
    yield from in_conditions((*place, "when"), op, choice.when)


def in_conditions(place: Place, op: str, conditions: Conditions) -> Iterator[Mistake]:
    for fact, condition in conditions.items():
        if fact == "batch" and sum(route_op == op for route_op, _ in ROUTES.values()) == 1:
            yield Mistake((*place, fact), f"{op} is routed alike for every kind of batch, so it cannot ask for one")
        for text in _faults_of(fact, condition):
            yield Mistake((*place, fact), text)


def _faults_of(fact: str, condition: Condition) -> Iterator[str]:
    bounded = (condition.min, condition.max, condition.multiple_of) != (None, None, None)
    values = condition.one_of
    if values == () or (values is None and not bounded):
        yield "the condition is empty; give `in`, `min`, `max` or `multiple_of` a value"
    if fact in CHOICES:
        choices = CHOICES[fact]
        if bounded:
            yield "is not a number, so it takes only `in`"
        for value in values or ():
            if type(value) is not type(choices[0]) or value not in choices:
                yield unknown("value", value, (str(choice).lower() for choice in choices))
        return
    if fact == "tokens" and (values is not None or condition.multiple_of is not None):
        yield "takes only `min` and `max`, not `in` or `multiple_of`: a plan is split into ranges of tokens"
    for number in (*(values or ()), condition.min, condition.max):
        if number is not None and (type(number) is not int or number < 0):
            yield f"is a count, and {number!r} is not one"
    if condition.min is not None and condition.max is not None and condition.min > condition.max:
        yield f"min {condition.min} is above max {condition.max}"


def in_sms(place: Place, sms: Iterable[int]) -> Iterator[Mistake]:
    for sm in sms:
        if sm not in SM_VERSIONS:
            yield Mistake(place, f"{sm} is not an SM version; write 90 for compute capability 9.0")


def _in_specifier(place: Place, text: str | None) -> Iterator[Mistake]:
    try:
        SpecifierSet(text or "")
    except InvalidSpecifier:
        yield Mistake(place, f"{text!r} is not a version specifier such as '==0.1.5' or '>=2.11,<2.14'")


def in_needs(place: Place, needs: LibraryNeeds) -> Iterator[Mistake]:
    yield from _in_version((*place, "cuda"), needs.cuda)
    yield from _in_version((*place, "nvcc"), needs.nvcc)
    if not isinstance(needs, Needs):
        return
    yield from in_sms((*place, "cuda_by_sm"), needs.cuda_by_sm)
    for sm, text in needs.cuda_by_sm.items():
        yield from _in_version((*place, "cuda_by_sm", sm), text)
    for position, install in enumerate(needs.install):
        yield from _in_specifier((*place, "install", position, "torch"), install.torch)
        yield from _in_specifier((*place, "install", position, "cuda"), install.cuda)
        for text in install.unless:
            if parse_requirement(text) is None:
                yield Mistake((*place, "install", position, "unless"), f"{text!r} is not a requirement such as 'a>=2'")


def _in_version(place: Place, text: str | None) -> Iterator[Mistake]:
    try:
        Version("0" if text is None else text)
    except ValueError:
        yield Mistake(place, f"{text!r} is not a version such as '12.9'")
