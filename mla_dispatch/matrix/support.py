"""What a matrix supports, as tables for people and as the list of CI jobs."""

from collections.abc import Iterable, Iterator, Sequence

from mla_dispatch.errors import printable
from mla_dispatch.facts import FEATURES, OPS
from mla_dispatch.matrix.schema import Choice, Condition, Conditions, KnownBad, Matrix, Needs, Rule

Row = Sequence[str]
NOT_OFFERED = "-"
LEGEND = (
    ("ran", "launched on that hardware, and compared with the reference"),
    ("compiled", "cross-compiled for it, within its shared memory; never launched there"),
    ("contract", "our call passed the real library's own argument checks; the kernel was never launched there"),
    ("unchecked", "offered there, and none of the above"),
    (NOT_OFFERED, "never chosen there"),
)


def every_rule(matrix: Matrix) -> Iterator[tuple[str, Rule]]:
    return ((op, rule) for op in OPS for rule in matrix.rules(op))


def architectures(matrix: Matrix) -> list[int]:
    """Each SM version that has lists of its own. CI has a job for each."""
    return matrix.sms()


def support_rows(matrix: Matrix) -> list[Row]:
    """How far each rule has been checked on each architecture, under a row of headings."""
    sms = architectures(matrix)
    rows: list[Row] = [("op", "rule", *(f"SM{sm}" for sm in sms), "other GPUs")]
    for op, rule in every_rule(matrix):
        homes = matrix.homes(rule)
        marks = (rule.checked_on(sm) if f"sm{sm}" in homes else NOT_OFFERED for sm in sms)
        onward = [f"unchecked, SM{sm}+" for sm in matrix.sms(onward=True) if f"sm{sm}+" in homes]
        rows.append((op, rule.id, *marks, "unchecked" if "other" in homes else next(iter(onward), NOT_OFFERED)))
    return rows


def support_page(matrix: Matrix) -> str:
    parts = [
        "# Supported GPUs and kernels",
        "Generated from `capability_matrix.yaml` by `mla-dispatch matrix --format markdown > docs/support.md`.\n"
        "In each list, the first kernel that fits wins. `mla-dispatch doctor` shows the outcome on your machine, and\n"
        "[matrix.md](matrix.md) explains the terms.",
        _table(support_rows(matrix)),
        _table([("mark", "meaning"), *LEGEND]),
    ]
    for op in OPS:
        rows = [_describe_rule(rule) for rule in matrix.rules(op)]
        parts += [f"## {op}", _table([("rule", "library", "takes", "features", "graphs", "why"), *rows])]
        parts.append(_table([("on", "in this order"), *_order_rows(matrix, op)]))
    features = [(f"`{name}`", ", ".join(feature.ops), feature.meaning) for name, feature in FEATURES.items()]
    parts += ["## Features", _table([("feature", "demanded of", "meaning"), *features])]
    parts += ["## Cache formats", _table([("option", "spelling", "gives"), *_format_rows(matrix)])]
    if matrix.known_bad:
        rows = [_describe_build(bad) for bad in matrix.known_bad]
        parts += ["## Builds that are never used", _table([("build", "why", "fix"), *rows])]
    return "\n\n".join(parts) + "\n"


def _table(rows: Sequence[Row]) -> str:
    lines = [
        "| " + " | ".join(printable(" ".join(cell.split())).replace("|", "\\|") for cell in row) + " |" for row in rows
    ]
    return "\n".join([lines[0], "|" + "---|" * len(rows[0]), *lines[1:]])


def _code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _describe_rule(rule: Rule) -> Row:
    return (
        rule.id,
        "; ".join((rule.backend, *_describe_needs(rule.needs))),
        _describe_conditions(rule.when),
        _code(rule.features),
        "yes" if rule.cudagraph else "no",
        rule.why,
    )


def _order_rows(matrix: Matrix, op: str) -> Iterator[Row]:
    sharing: dict[str, list[str]] = {}
    for name, lists in matrix.architectures.items():
        sharing.setdefault("<br>".join(map(_describe_choice, lists.get(op, ()))), []).append(name)
    return ((", ".join(names), order) for order, names in sharing.items())


def _describe_choice(choice: Choice) -> str:
    return f"{choice.kernel}, with {_describe_conditions(choice.when)}" if choice.when else choice.kernel


def _describe_needs(needs: Needs) -> Iterator[str]:
    later = "".join(f", {version} on SM{sm}" for sm, version in needs.cuda_by_sm.items())
    for name, version in (
        ("since", needs.since),
        ("CUDA from", needs.cuda and needs.cuda + later),
        ("nvcc from", needs.nvcc),
    ):
        if version:
            yield f"{name} {version}"


def _describe_conditions(conditions: Conditions) -> str:
    described = (f"`{fact}` {' and '.join(_describe_condition(c))}" for fact, c in conditions.items())
    return "; ".join(described) or "anything"


def _describe_condition(condition: Condition) -> Iterator[str]:
    if condition.one_of is not None:
        yield " or ".join(str(value).lower() for value in condition.one_of)
    for words, bound in (("from", condition.min), ("up to", condition.max), ("a multiple of", condition.multiple_of)):
        if bound is not None:
            yield f"{words} {bound}"


def _format_rows(matrix: Matrix) -> Iterator[Row]:
    table = matrix.cache_formats
    by_sm = [f"{name} on SM{sm}" for sm, name in table.auto_by_sm.items()]
    yield "`kv_cache_dtype`", "`auto`", ", ".join([*by_sm, table.auto + " elsewhere" * bool(by_sm)])
    refusals = {name: f"an error: {why}" for name, why in table.refused.items()}
    for option, aliases in (("kv_cache_dtype", table.aliases | refusals), ("index_cache_dtype", table.index_aliases)):
        for outcome in dict.fromkeys(aliases.values()):
            yield f"`{option}`", _code(alias for alias in aliases if aliases[alias] == outcome), outcome


def _describe_build(bad: KnownBad) -> Row:
    build = f"`{bad.distribution}{bad.versions}`"
    if bad.torch:
        build += f" with `torch{bad.torch}`"
    if bad.sm:
        build += f" on {', '.join(f'SM{sm}' for sm in bad.sm)}"
    return build, bad.reason, f"`{bad.fix}`" if bad.fix else "the doctor names a build for your torch"
