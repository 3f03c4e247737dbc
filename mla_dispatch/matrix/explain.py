"""A decision as plain text."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from mla_dispatch.errors import printable
from mla_dispatch.facts import OPS, ROUTES
from mla_dispatch.matrix.decision import Band, Decision

if TYPE_CHECKING:
    from mla_dispatch.spec import ModelSpec


def describe_geometry(spec: "ModelSpec") -> str:
    parts = {
        f"{spec.num_heads} heads": True,
        f"{spec.index_heads} index heads, topk {spec.topk}": spec.index_heads,
        f"up to {spec.topk} entries": spec.topk and not spec.index_heads,
        f"window {spec.window}": spec.window,
        "sinks": spec.sinks,
    }
    return ", ".join(part for part, holds in parts.items() if holds)


def describe_problem(decision: Decision) -> str:
    problem, gpu = decision.problem, decision.environment.gpu
    return (
        f"{f'{gpu.name} (SM{gpu.sm})' if gpu else 'CPU'}: {describe_geometry(problem.spec)}, "
        f"{problem.cache_format} cache, {problem.index_format} indexer cache, "
        f"pages of {problem.page_size}, up to {problem.max_tokens} tokens and {problem.max_context} of context"
    )


def describe_routing(decision: Decision) -> Iterator[str]:
    if (gpu := decision.environment.gpu) and gpu.routed_from:
        yield (
            f"MLA_DISPATCH_ROUTE_AS=sm{gpu.sm} is on: this SM{gpu.real_sm} runs our kernels and tiles for SM{gpu.sm}, "
            f"within {gpu.shared_memory // 1024} KiB of shared memory, and no vendor's"
        )


def token_ranges(bands: tuple[Band, ...]) -> Iterator[tuple[str, Band]]:
    first = 1
    for band in bands:
        if band.max_tokens is None:
            yield ("any tokens" if first == 1 else f"{first}+ tokens"), band
        else:
            yield f"{first}-{band.max_tokens} tokens", band
            first = band.max_tokens + 1


def chosen_kernels(decision: Decision) -> Iterator[tuple[str, str, Band]]:
    """(route, token range, band). A kind of batch is listed only where it is routed unlike its op."""
    for route, bands in decision.routes.items():
        if route in OPS or bands != decision.routes.get(ROUTES[route][0]):
            for tokens, band in token_ranges(bands):
                yield route, tokens, band


def explain(decision: Decision) -> str:
    lines = [describe_problem(decision), *describe_routing(decision), "", "Runs:"]
    for route, tokens, band in chosen_kernels(decision):
        checked = band.rule.checked_on(decision.sm) + (", tuned here" if band.tuned else "")
        lines.append(f"  {route}, {tokens}: {band.rule.backend}, rule {band.rule.id} ({checked})")
        lines.append(f"    {' '.join(band.rule.why.split())}")
    if decision.rejected:
        lines += ["", "Passed over:"]
        lines += [f"  {entry.op}: {entry.rule}: {entry.reason}" for entry in decision.rejected]
    if fixes := dict.fromkeys(entry.fix for entry in decision.rejected if entry.fix):
        lines += ["", "For more candidates:", *(f"  {fix}" for fix in fixes)]
    return "\n".join(map(printable, lines))
