"""`doctor --verify`: runs every candidate against the reference, and stores the verdicts."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from mla_dispatch.cli.doctor.child import Answer, Job, examine
from mla_dispatch.cli.doctor.supervisor import Lost, Supervisor
from mla_dispatch.errors import printable
from mla_dispatch.facts import ROUTES
from mla_dispatch.matrix.decision import Candidate, Decision
from mla_dispatch.ops.samples import Call
from mla_dispatch.probing.environment import Environment, Verdict
from mla_dispatch.probing.verdicts import store_verdict
from mla_dispatch.problem import CacheTraits, Problem
from mla_dispatch.runtime.planner import Request, decide_request
from mla_dispatch.runtime.trial import GLUE_BACKEND, PREFILL_TOKENS, nearest_call, shape_of

GPU_TOKENS = (4, PREFILL_TOKENS)
CPU_TOKENS = (4,)
LONG_ROW = 100_037  # top_k spreads such a row over a cluster
MAX_ERROR = 5e-3


@dataclass(frozen=True)
class Outcome:
    op: str
    backend: str
    rule: str
    module: str | None
    passed: bool | None  # None: nothing was learnt, as when memory ran out
    detail: str
    seconds: float
    not_stored: str | None = None


def verify_candidates(
    requests: Sequence[Request], environment: Environment, traits: CacheTraits, device: torch.device, seconds: int
) -> tuple[Environment, tuple[Outcome, ...]]:
    """Decides again after each kernel, since a failure may make another copy of its library a candidate."""
    outcomes: list[Outcome] = []
    fresh: list[Verdict] = []
    done: set[str] = set()
    with _progress() as progress, Supervisor(seconds, "--timeout") as supervisor:
        task = progress.add_task("")
        while True:
            decisions = (decide_request(request, environment.with_verdicts(*fresh), traits) for request in requests)
            jobs = {_subject(job): job for decision in decisions for job in _jobs(decision, device)}
            waiting = [job for subject, job in jobs.items() if subject not in done]
            if not waiting:
                break
            job, started = waiting[0], time.monotonic()
            rule, module, op = job.candidate.rule, job.candidate.module, ROUTES[job.calls[0].route][0]
            progress.update(task, description=printable(rule.id), completed=len(done), total=len(done) + len(waiting))
            passed, detail = _run(supervisor, job)
            not_stored = None
            if passed is not None:
                shape = shape_of(op, job.decision.problem)
                fresh.append(Verdict(rule=rule.id, module=module, passed=passed, detail=detail, shape=shape))
                not_stored = store_verdict(environment, fresh[-1])
            elapsed = round(time.monotonic() - started, 2)
            outcomes.append(Outcome(op, rule.backend, rule.id, module, passed, detail, elapsed, not_stored))
            if not progress.console.is_terminal:  # a log gets lines, not a bar
                progress.console.print(
                    printable(f"[{len(outcomes)}/{len(done) + len(waiting)}] {rule.id}: {detail}"), soft_wrap=True
                )
            done.add(_subject(job))

    replaced = [(verdict.rule, verdict.module, verdict.shape) for verdict in fresh]
    kept = [v for v in environment.verdicts if (v.rule, v.module, v.shape) not in replaced]
    return environment.with_verdicts(*kept, *fresh), tuple(outcomes)


def _subject(job: Job) -> str:
    """What its verdict is about. Kinds of layer may share it."""
    op = ROUTES[job.calls[0].route][0]
    return repr((job.candidate.rule.id, job.candidate.module, shape_of(op, job.decision.problem)))


def _run(supervisor: Supervisor, job: Job) -> Answer:
    answer = supervisor.run(partial(examine, job))
    if isinstance(answer, Lost):
        return Answer(False if answer.blamed else None, answer.detail)
    if not answer.passed:  # its CUDA context may be dead
        supervisor.dismiss()
    return answer


def _jobs(decision: Decision, device: torch.device) -> list[Job]:
    calls: dict[str, dict[Call, None]] = {}
    candidates: dict[str, Candidate] = {}
    for route, able in decision.candidates.items():
        for candidate in able:
            for tokens, context in _sizes(decision.problem, ROUTES[route][0], device):
                if call := nearest_call(decision.problem, candidate, route, tokens, context):
                    candidates[candidate.rule.id] = candidate
                    calls.setdefault(candidate.rule.id, {})[call] = None
    jobs = [
        Job(decision, c, device, tuple(calls[rule]), c.rule.tolerance or MAX_ERROR) for rule, c in candidates.items()
    ]
    return sorted(jobs, key=lambda job: job.candidate.rule.backend != GLUE_BACKEND)


def _sizes(problem: Problem, op: str, device: torch.device) -> list[tuple[int, int]]:
    """Token counts, each with a context."""
    context = (
        2 * problem.spec.slot_width * problem.tokens_per_row + 37
    )  # so that top_k has a choice, and the last page is partly filled
    if device.type != "cuda":
        return [(tokens, context) for tokens in CPU_TOKENS]
    return [(tokens, context) for tokens in GPU_TOKENS] + [(1, LONG_ROW)] * (op not in ("write", "attend"))


def _progress() -> Progress:
    console = Console(stderr=True, highlight=False, markup=False, emoji=False)
    return Progress(
        SpinnerColumn(),
        TextColumn("Verifying {task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
