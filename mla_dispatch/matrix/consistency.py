"""Mistakes in a matrix whose shape is right: names that mean nothing, and rules that could never pass."""

from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from typing import get_args

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from mla_dispatch.formats import CACHE_FORMATS, INDEX_FORMATS, Scales
from mla_dispatch.matrix.cache_formats import spelling
from mla_dispatch.matrix.document import Mistake, Place
from mla_dispatch.matrix.names import KERNELS, LAST_RESORT, OPS, ROUTES
from mla_dispatch.matrix.schema import CacheFormats, Condition, Conditions, Matrix, Rule
from mla_dispatch.problem import Fact

# Every other fact is a count.
CHOICES: Mapping[str, tuple[Fact, ...]] = {
    "cache_format": CACHE_FORMATS,
    "index_format": INDEX_FORMATS,
    "scales": get_args(Scales),
    "batch": tuple(dict.fromkeys(batch for _, batch in ROUTES.values())),
    "deterministic": (False, True),
    "strided_pages": (False, True),
}
CPU_BACKENDS = {"always": LAST_RESORT, "interpreter": "triton"}
OLDEST_SM = 50


def unknown(kind: str, name: object, known: Iterable[object]) -> str:
    names = [str(entry) for entry in known]
    close = get_close_matches(str(name).strip().lower(), names, n=1, cutoff=0.8)
    hint = f"did you mean {close[0]}?" if close and close[0] != name else f"use one of {', '.join(names)}"
    return f"unknown {kind} {name!r}; {hint}"


def inconsistencies(matrix: Matrix) -> Iterator[Mistake]:
    yield from _in_formats(matrix.cache_formats)
    for position, bad in enumerate(matrix.known_bad):
        yield from _in_specifier(("known_bad", position, "versions"), bad.versions)
        yield from _in_specifier(("known_bad", position, "torch"), bad.torch)
        yield from _in_sms(("known_bad", position, "sm"), bad.sm or ())
    ops_by_id: dict[str, str] = {}
    for op in OPS:
        if not matrix.rules(op):
            yield Mistake(("ops", op), f"the op {op} has no rules; every op needs at least one")
        for position, rule in enumerate(matrix.rules(op)):
            place = ("ops", op, position)
            if rule.id in ops_by_id:
                yield Mistake((*place, "id"), f"duplicate id, also used under {ops_by_id[rule.id]}")
            ops_by_id.setdefault(rule.id, op)
            yield from _in_rule(place, op, rule)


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
    yield from _in_sms(("cache_formats", "auto_by_sm"), table.auto_by_sm)


def _in_rule(place: Place, op: str, rule: Rule) -> Iterator[Mistake]:
    if rule.kernel not in KERNELS[op]:
        yield Mistake((*place, "kernel"), unknown(f"{op} kernel", rule.kernel, KERNELS[op]))
    elif CPU_BACKENDS.get(rule.cpu, rule.backend) != rule.backend:
        yield Mistake((*place, "cpu"), f"{rule.cpu} is only for {CPU_BACKENDS[rule.cpu]} kernels")
    yield from _in_sms((*place, "sm"), rule.sm)
    for sm in rule.checked:
        if not rule.reaches(sm):
            yield Mistake((*place, "checked"), f"SM{sm} is not among the GPUs that the rule runs on")
    if rule.min_sm:
        yield from _in_sms((*place, "min_sm"), [rule.min_sm])
        if not rule.portable:
            yield Mistake((*place, "min_sm"), "has no effect without `portable: true`")
    for name in ("cuda", "nvcc"):
        yield from _in_version((*place, "needs", name), getattr(rule.needs, name))
    yield from _in_conditions((*place, "when"), op, rule.when)
    for position, conditions in enumerate(rule.fastest_when):
        yield from _in_conditions((*place, "fastest_when", position), op, conditions)


def _in_conditions(place: Place, op: str, conditions: Conditions) -> Iterator[Mistake]:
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


def _in_sms(place: Place, sms: Iterable[int]) -> Iterator[Mistake]:
    for sm in sms:
        if sm < OLDEST_SM:
            yield Mistake(place, f"{sm} is not an SM version; write 90 for compute capability 9.0")


def _in_specifier(place: Place, text: str | None) -> Iterator[Mistake]:
    try:
        SpecifierSet(text or "")
    except InvalidSpecifier:
        yield Mistake(place, f"{text!r} is not a version specifier such as '==0.1.5' or '>=2.11,<2.14'")


def _in_version(place: Place, text: str | None) -> Iterator[Mistake]:
    try:
        Version("0" if text is None else text)
    except InvalidVersion:
        yield Mistake(place, f"{text!r} is not a version such as '12.9'")
