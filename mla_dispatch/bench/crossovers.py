"""Which cells `mla-dispatch tune` measures, and how their times become token bands."""

import itertools
import math
from collections.abc import Sequence

from mla_dispatch.bench.results import Cell, Result
from mla_dispatch.bench.runner import rule_for
from mla_dispatch.facts import ROUTES
from mla_dispatch.matrix.decision import Decision
from mla_dispatch.matrix.names import LAST_RESORT

MOST_REQUESTS = 256  # every request needs pages of its own
MARGIN = 1.03  # a smaller gain over the matrix's choice may be noise


def ladder(most: int) -> list[int]:
    return sorted({most, *(1 << power for power in range(most.bit_length()))})


def contested_routes(decision: Decision) -> list[str]:
    """Those with a choice to make. The last resort counts only where there is nothing else."""
    contested = []
    for route, candidates in decision.candidates.items():
        rivals = [candidate for candidate in candidates if candidate.rule.backend != LAST_RESORT] or list(candidates)
        if len(rivals) > 1:
            contested.append(route)
    return contested


def cells_for(route: str, max_tokens: int, context: int, next_n: int) -> dict[int, Cell]:
    """By token count."""
    op, batch = ROUTES[route]
    if op in ("write", "attend"):
        return {tokens: Cell(suite=op, shape={"tokens": tokens}) for tokens in ladder(max_tokens)}
    cells = {}
    if batch != "ragged":
        each = next_n if batch == "speculative" else 1
        counts = ladder(min(MOST_REQUESTS, max_tokens // each)) if each <= min(max_tokens, context) else []
        for requests in counts:
            cells[requests * each] = Cell(suite=op, shape={"next_n": each, "requests": requests, "context": context})
    if batch == "ragged" or op == "top_k":  # top_k's one route serves prompts too
        for tokens in ladder(min(max_tokens, context)):
            cells.setdefault(tokens, Cell(suite="prefill", shape={"op": op, "tokens": tokens, "context": context}))
    return cells


def winner(decision: Decision, route: str, tokens: int, result: Result) -> str | None:
    """`decision` is the untuned one. A rule that was wrong never wins, nor one that would turn graphs off."""
    rules = {candidate.rule.id: candidate.rule for candidate in decision.candidates[route]}
    usual = rule_for(decision, route, tokens)
    keep_graphs = usual is not None and rules[usual].cudagraph
    times = {
        entry.name: entry.microseconds / (MARGIN if entry.name == usual else 1)
        for entry in result.measurements
        if entry.microseconds and entry.name in rules and (rules[entry.name].cudagraph or not keep_graphs)
    }
    return min(times, key=times.__getitem__, default=None)


def bands_of(winners: Sequence[tuple[int, str]]) -> list[tuple[int, str]]:
    """A band ends at the geometric middle of two measured counts. Past the last count, the matrix decides."""
    bands = []
    for (tokens, rule), (following, successor) in itertools.pairwise(winners):
        if rule != successor:
            bands.append((math.isqrt(tokens * following), rule))
    return [*bands, *winners[-1:]]
