"""The pure decision: a matrix, an environment and a problem give the kernel for every call."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from mla_dispatch.matrix.checks import Obstacle, assess, unmet
from mla_dispatch.matrix.decision import Band, Candidate, Decision, Rejection
from mla_dispatch.matrix.names import LAST_RESORT, OPS, ROUTES
from mla_dispatch.matrix.options import Options
from mla_dispatch.matrix.schema import Conditions, Matrix, Rule
from mla_dispatch.probing.environment import Environment
from mla_dispatch.problem import Fact, Problem

Facts = Mapping[str, Fact]
Tuned = Sequence[tuple[int | None, str]]

VENDOR_TITLES = {"flashmla": "FlashMLA", "flashinfer": "FlashInfer", "deepgemm": "DeepGEMM"}


def decide(matrix: Matrix, environment: Environment, problem: Problem, options: Options) -> Decision:
    """Never raises: an op that nothing can serve is listed in `Decision.unserved`."""
    facts = problem.facts()
    routes: dict[str, tuple[Band, ...]] = {}
    candidates: dict[str, tuple[Candidate, ...]] = {}
    rejected = []
    notes = {}
    for op in OPS:
        assessed = [(rule, *assess(matrix, op, rule, environment, facts, options)) for rule in matrix.rules(op)]
        able = [Candidate(rule, library) for rule, library, obstacles in assessed if not obstacles]
        batches = {route: batch for route, (route_op, batch) in ROUTES.items() if route_op == op}
        for route, batch in batches.items():
            candidates[route] = tuple(c for c in able if not unmet(c.rule.when, {"batch": batch}))
            tuned = options.tuning.get(route, ())
            routes[route] = _bands(candidates[route], {**facts, "batch": batch}, problem.max_tokens, tuned)
        calls = [
            {**facts, "batch": batch, "tokens": n}
            for batch in batches.values()
            for n in _band_ends(able, problem.max_tokens, ())
        ]
        served = all(routes[route] for route in batches)
        bands = [band for route in batches for band in routes[route]] if served else []
        for rule, _, obstacles in assessed:
            if all(band.rule is not rule for band in bands):
                found = obstacles or [_why_unused(rule, calls, bands)]
                reason = "; ".join(obstacle.reason for obstacle in found)
                fix = next((obstacle.fix for obstacle in found if obstacle.fix), None)
                rejected.append(Rejection(op, rule.backend, rule.id, reason, fix))
        if not served and (note := _who_could_serve(op, matrix.rules(op), facts, options.forced.get(op))):
            notes[op] = note
    return Decision(environment, problem, routes, candidates, tuple(rejected), notes)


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
        if candidate.rule.backend == LAST_RESORT:
            break
        if _is_fastest(candidate.rule, facts):
            return Band(candidate, tokens)
    # A kernel outside its best range still beats a last resort that is listed after it.
    return Band(able[0], tokens) if able else None


def _is_fastest(rule: Rule, facts: Facts) -> bool:
    return not rule.fastest_when or any(not unmet(conditions, facts) for conditions in rule.fastest_when)


def _why_unused(rule: Rule, calls: Sequence[Facts], bands: Sequence[Band]) -> Obstacle:
    """For a rule that nothing stops from running. `calls` has one call of each kind that the plan must serve."""
    possible = [call for call in calls if not unmet(rule.when, call)]
    if not possible:
        return Obstacle(f"needs {_fewest_unmet([rule.when], calls)}")
    if not bands:
        others = [call for call in calls if call not in possible]
        demands = _fewest_unmet([rule.when], others) if others else "other rules for the remaining calls"
        return Obstacle(f"does not cover the whole plan: needs {demands}")
    chosen = " and ".join(dict.fromkeys(band.rule.id for band in bands))
    if all(band.tuned for band in bands):
        return Obstacle(f"could run, but tuning on this GPU chose {chosen}")
    if not any(_is_fastest(rule, call) for call in possible):
        return Obstacle(f"could run, but is the fastest only with {_fewest_unmet(rule.fastest_when, possible)}")
    return Obstacle(f"could run, but ranks below {chosen} for this plan")


def _fewest_unmet(alternatives: Sequence[Conditions], calls: Sequence[Facts]) -> str:
    fewest = min((unmet(conditions, call) for conditions in alternatives for call in calls), key=len)
    return ", ".join(fewest)


def _who_could_serve(op: str, rules: Sequence[Rule], facts: Facts, forced: str | None) -> str | None:
    """The backends to turn to, where the forced one has no rule or even the last resort refuses the problem."""
    backends = dict.fromkeys(rule.backend for rule in rules)
    if forced and forced not in backends:
        return f"{forced} has no kernel for {op}; {' or '.join(backends)} has"
    suited = dict.fromkeys(rule.backend for rule in rules if not unmet(rule.when, facts))
    unusual = dict.fromkeys(
        f"{name} {facts[name]}"
        for rule in rules
        if rule.backend == LAST_RESORT
        for name in rule.when
        if name in facts and unmet(rule.when, {name: facts[name]})
    )
    if not suited or not unusual or LAST_RESORT in suited:
        return None
    return f"{', '.join(unusual)} needs {' or '.join(VENDOR_TITLES.get(backend, backend) for backend in suited)}"
