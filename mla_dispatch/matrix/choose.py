"""The pure decision: a matrix, an environment and a problem give the kernel for every call."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import TYPE_CHECKING

from mla_dispatch.facts import OPS, ROUTES, VERSION_1_FEATURES, VERSION_1_FORMATS, Fact
from mla_dispatch.matrix.decision import Band, Candidate, Decision, Rejection
from mla_dispatch.matrix.names import LAST_RESORT
from mla_dispatch.matrix.obstacles import Obstacle, assess, shortfalls, unmet
from mla_dispatch.matrix.options import Options
from mla_dispatch.matrix.schema import Choice, Matrix, Rule
from mla_dispatch.probing.environment import Environment

if TYPE_CHECKING:
    from mla_dispatch.problem import Problem

Facts = Mapping[str, Fact]
Call = tuple[Facts, frozenset[str]]  # with the features that it demands
Tuned = Sequence[tuple[int | None, str]]

VENDOR_TITLES = {"flashmla": "FlashMLA", "flashinfer": "FlashInfer", "deepgemm": "DeepGEMM"}


def decide(matrix: Matrix, environment: Environment, problem: "Problem", options: Options) -> Decision:
    """Never raises: an op that nothing can serve is listed in `Decision.unserved`."""
    facts = problem.facts() | {"batch_invariant": problem.batch_invariant}
    sm = environment.gpu.sm if environment.gpu else None
    routes: dict[str, tuple[Band, ...]] = {}
    candidates: dict[str, tuple[Candidate, ...]] = {}
    rejected = []
    notes = {}
    for op in OPS:
        work = {
            route: ({**facts, "batch": ROUTES[route][1]}, problem.demands(route))
            for route in problem.routes
            if ROUTES[route][0] == op
        }
        if not work:
            continue
        rules, choices = matrix.rules(op), matrix.choices(op, sm)
        always = frozenset.intersection(*(features for _, features in work.values()))
        invariant = "batch_invariant" in always
        if invariant:  # two kernels would round differently, so nothing about the call may choose between them
            choices = tuple(choice for choice in choices if not choice.when.keys() & {"tokens", "batch"})
        assessed = [
            (r, *assess(matrix, op, r, environment, shortfalls(r, facts, always) + _gaps(r) * invariant, options))
            for r in rules
        ]
        able = {rule.id: Candidate(rule, library) for rule, library, obstacles in assessed if not obstacles}
        in_order = [able[name] for name in dict.fromkeys(choice.kernel for choice in choices) if name in able]
        calls: list[Call] = []
        contenders: set[str] = set()
        for route, (known, features) in work.items():
            candidates[route] = tuple(c for c in in_order if not shortfalls(c.rule, known, features))
            tuned = () if invariant else options.tuning.get(route, ())
            ends = _band_ends(rules, choices, problem.max_tokens, tuned)
            chosen = [_choose(choices, candidates[route], known, end, tuned) for end in ends]
            routes[route] = _merged(chosen)
            for end, band in zip(ends, chosen, strict=True):
                contenders.update(_ahead_of(band, choices, {**known, "tokens": end}))
            calls += [({**known, "tokens": end}, features) for end in ends]
        served = all(routes[route] for route in work)
        bands = [band for route in work for band in routes[route]] if served else []
        for rule, _, obstacles in assessed:
            if all(band.rule is not rule for band in bands):
                found = obstacles or [_why_unused(rule, choices, calls, bands)]
                rejected.append(_rejection(op, rule, found, served and rule.id not in contenders))
        if not served:
            note = _beyond_version_1(problem, op) if matrix.version == 1 else None
            if note := note or _who_could_serve(op, rules, facts, options.forced.get(op)):
                notes[op] = note
    return Decision(environment, problem, routes, candidates, tuple(rejected), notes)


def _gaps(rule: Rule) -> list[str]:
    """Why a kernel cannot be the only one. Candidate blocks, scored alike in any batch, may have their own."""
    kinds = {*(rule.when["batch"].one_of or ())} - {"candidates"} if "batch" in rule.when else set()
    partial = "tokens" in rule.when or 0 < len(kinds) < len({"decode", "speculative", "ragged"})
    return ["takes only some calls, and batch_invariant needs one kernel for all"] * partial


def _band_ends(rules: Sequence[Rule], choices: Sequence[Choice], max_tokens: int, tuned: Tuned) -> list[int]:
    """Token counts just after which the answer may change."""
    ends = {max_tokens, *(end for end, _ in tuned if end is not None)}
    for conditions in (*(rule.when for rule in rules), *(choice.when for choice in choices)):
        if tokens := conditions.get("tokens"):
            ends |= {tokens.max or 0, (tokens.min or 0) - 1}
    return sorted(end for end in ends if 0 < end <= max_tokens)


def _choose(
    choices: Sequence[Choice], candidates: Sequence[Candidate], facts: Facts, tokens: int, tuned: Tuned
) -> Band | None:
    facts = {**facts, "tokens": tokens}
    able = {candidate.rule.id: candidate for candidate in candidates if not unmet(candidate.rule.when, facts)}
    measured = next((rule for end, rule in tuned if end is None or tokens <= end), None)
    for candidate in able.values():
        if measured in (candidate.rule.id, *candidate.rule.formerly):
            return Band(candidate, tokens, tuned=True)
    for choice in choices:
        if choice.requires <= able.keys() and not unmet(choice.when, facts):
            return Band(able[choice.kernel], tokens)
    return None


def _ahead_of(band: Band | None, choices: Sequence[Choice], facts: Facts) -> Iterator[str]:
    """The kernels that the matrix prefers for this call."""
    preferred = (choice.kernel for choice in choices if not unmet(choice.when, facts))
    return takewhile(lambda name: band is None or name != band.rule.id, preferred)


def _merged(pieces: Sequence[Band | None]) -> tuple[Band, ...]:
    """Joins neighbours that have one kernel. A route with a gap has no bands."""
    bands: list[Band] = []
    for band in pieces:
        if band is None:
            return ()
        if bands and bands[-1].candidate == band.candidate:
            bands.pop()
        bands.append(band)
    return (*bands[:-1], replace(bands[-1], max_tokens=None))


def _rejection(op: str, rule: Rule, obstacles: Sequence[Obstacle], outranked: bool) -> Rejection:
    return Rejection(
        op,
        rule.backend,
        rule.id,
        reason="; ".join(obstacle.reason for obstacle in obstacles),
        fix=next((obstacle.fix for obstacle in obstacles if obstacle.fix), None),
        routine=any(obstacle.routine for obstacle in obstacles),
        unsuited=any(obstacle.unsuited for obstacle in obstacles),
        outranked=outranked,
    )


def _why_unused(rule: Rule, choices: Sequence[Choice], calls: Sequence[Call], bands: Sequence[Band]) -> Obstacle:
    """For a rule that nothing stops from running. `calls` has one call of each kind that the plan must serve."""
    possible = [facts for facts, features in calls if not shortfalls(rule, facts, features)]
    misses = sorted(filter(None, (shortfalls(rule, *call) for call in calls)), key=len)
    nearest = "; ".join(misses[0]) if misses else ""
    if not possible:
        return Obstacle(nearest, unsuited=True)
    if not bands:
        return Obstacle(f"does not cover the whole plan: {nearest or 'needs other rules for the remaining calls'}")
    chosen = " and ".join(dict.fromkeys(band.rule.id for band in bands))
    if all(band.tuned for band in bands):
        return Obstacle(f"could run, but tuning on this GPU chose {chosen}", routine=True)
    preferred = [choice.when for choice in choices if choice.kernel == rule.id and choice.when]
    if fewest := min((unmet(when, facts) for when in preferred for facts in possible), key=len, default=()):
        return Obstacle(f"could run, but is the fastest only with {', '.join(fewest)}", routine=True)
    return Obstacle(f"could run, but ranks below {chosen} for this plan", routine=True)


def _beyond_version_1(problem: "Problem", op: str) -> str | None:
    demanded = {name for route in problem.routes if ROUTES[route][0] == op for name in problem.demands(route)}
    later = sorted(demanded - {*VERSION_1_FEATURES})
    later += {problem.cache_format} - {*VERSION_1_FORMATS} if op in ("write", "attend") else ()
    advice = "move your edits into a copy of the shipped one"
    return f"{op} needs {', '.join(later)}, which a version 1 matrix does not offer; {advice}" if later else None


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
