"""The pure decision: a matrix, an environment and a problem give the kernel for every call."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from mla_dispatch.matrix.checks import Obstacle, assess, unmet
from mla_dispatch.matrix.decision import Band, Candidate, Decision, Rejection
from mla_dispatch.matrix.names import LAST_RESORT, OPS, ROUTES
from mla_dispatch.matrix.options import Options
from mla_dispatch.matrix.schema import Matrix, Rule
from mla_dispatch.probing.environment import Environment
from mla_dispatch.problem import Fact, Problem

Facts = Mapping[str, Fact]
Tuned = Sequence[tuple[int | None, str]]


def decide(matrix: Matrix, environment: Environment, problem: Problem, options: Options) -> Decision:
    """Never raises: an op that nothing can serve is listed in `Decision.unserved`."""
    facts = problem.facts()
    routes: dict[str, tuple[Band, ...]] = {}
    candidates: dict[str, tuple[Candidate, ...]] = {}
    rejected = []
    for op in OPS:
        assessed = [(rule, *assess(matrix, op, rule, environment, facts, options)) for rule in matrix.rules(op)]
        able = [Candidate(rule, library) for rule, library, obstacles in assessed if not obstacles]
        chosen: dict[str, None] = {}
        for route, (route_op, batch) in ROUTES.items():
            if route_op != op:
                continue
            candidates[route] = tuple(c for c in able if not unmet(c.rule.when, {"batch": batch}))
            tuned = options.tuning.get(route, ())
            routes[route] = _bands(candidates[route], {**facts, "batch": batch}, problem.max_tokens, tuned)
            chosen |= dict.fromkeys(band.rule.id for band in routes[route])
        for rule, _, obstacles in assessed:
            if rule.id not in chosen:
                found = obstacles or [_why_unused(rule, facts, problem.max_tokens, list(chosen))]
                reason = "; ".join(obstacle.reason for obstacle in found)
                fix = next((obstacle.fix for obstacle in found if obstacle.fix), None)
                rejected.append(Rejection(op, rule.backend, rule.id, reason, fix))
    return Decision(environment, problem, routes, candidates, tuple(rejected))


def _bands(candidates: Sequence[Candidate], facts: Facts, max_tokens: int, tuned: Tuned) -> tuple[Band, ...]:
    bands: list[Band] = []
    for tokens in _band_ends(candidates, max_tokens, tuned):
        band = _choose(candidates, {**facts, "tokens": tokens}, tokens, tuned)
        if band is None:
            return ()
        if bands and bands[-1].candidate == band.candidate:
            bands.pop()
        bands.append(band)
    return (*bands[:-1], replace(bands[-1], max_tokens=None))


def _band_ends(candidates: Sequence[Candidate], max_tokens: int, tuned: Tuned) -> list[int]:
    """Token counts just after which some rule's answer may change."""
    ends = {max_tokens, *(end for end, _ in tuned if end is not None)}
    for candidate in candidates:
        for conditions in (candidate.rule.when, *candidate.rule.fastest_when):
            if tokens := conditions.get("tokens"):
                ends |= {tokens.max or 0, (tokens.min or 0) - 1}
    return sorted(end for end in ends if 0 < end <= max_tokens)


def _choose(candidates: Sequence[Candidate], facts: Facts, tokens: int, tuned: Tuned) -> Band | None:
    able = [candidate for candidate in candidates if not unmet(candidate.rule.when, facts)]
    measured = next((rule for end, rule in tuned if end is None or tokens <= end), None)
    for candidate in able:
        if candidate.rule.id == measured:
            return Band(candidate, tokens, tuned=True)
    for candidate in able:
        if candidate.rule.backend != LAST_RESORT and _is_fastest(candidate.rule, facts):
            return Band(candidate, tokens)
    # A kernel outside its best range still beats the last resort, which comes last in the order.
    return Band(able[0], tokens) if able else None


def _is_fastest(rule: Rule, facts: Facts) -> bool:
    return not rule.fastest_when or any(not unmet(conditions, facts) for conditions in rule.fastest_when)


def _why_unused(rule: Rule, facts: Facts, max_tokens: int, chosen: Sequence[str]) -> Obstacle:
    if not chosen:
        demands = unmet(rule.when, {"tokens": max_tokens}) or ["other rules for the remaining calls"]
        return Obstacle(f"does not cover the whole plan: needs {', '.join(demands)}")
    if not _is_fastest(rule, facts):
        demands = min((unmet(conditions, facts) for conditions in rule.fastest_when), key=len)
        return Obstacle(f"could run, but is the fastest only with {', '.join(demands)}")
    return Obstacle(f"could run, but ranks below {' and '.join(chosen)} for this plan")
