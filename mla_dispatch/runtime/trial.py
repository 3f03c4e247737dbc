"""Launches each chosen kernel once while planning, since a build may import and still fail its first call."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from mla_dispatch.errors import NoKernelError
from mla_dispatch.facts import ROUTES, VERSION_1_FEATURES, Fact
from mla_dispatch.matrix.decision import Candidate, Decision
from mla_dispatch.matrix.names import LAST_RESORT, VENDORS
from mla_dispatch.ops import attend, scores, top_k, write
from mla_dispatch.ops.binding import Kernel
from mla_dispatch.ops.samples import DRAFT_TOKENS, Call, Draw, Measure
from mla_dispatch.ops.workspace import Workspace
from mla_dispatch.probing.environment import Environment, Verdict
from mla_dispatch.probing.verdicts import forget_provisional, store_verdict
from mla_dispatch.problem import Problem
from mla_dispatch.runtime.executor import GLUE_BACKEND, bind_candidate
from mla_dispatch.streams import is_capturing

CONTEXT = 200
LONG_CONTEXT = 1 << 17  # long enough that a top-k shares one row among blocks
PREFILL_TOKENS = 96  # enough that a library turns from its decode kernel to its prefill one
MOST_DETAIL = 1000  # characters of an error; a failed JIT build prints its whole log

SAMPLED = {"write": write, "scores": scores, "top_k": top_k, "attend": attend}

# The facts that an op's kernels are specialized on.
SHAPES = {
    "write": ("kv_lora_rank", "rope_dim", "index_dim", "cache_format", "index_format", "page_size"),
    "scores": ("index_heads", "index_dim", "index_format", "page_size"),
    "top_k": ("topk", "page_size"),
    "attend": ("num_heads", "topk", "kv_lora_rank", "rope_dim", "cache_format", "page_size"),
}

logger = logging.getLogger("mla_dispatch")
_lock = threading.RLock()
_outcomes: dict[tuple[object, ...], Verdict] = {}


def decide_by_trial(
    decide: Callable[[Environment], Decision], environment: Environment, device: torch.device, remember: bool
) -> Decision:
    """Decides, and decides again for as long as a chosen kernel fails. `remember` keeps failures for the doctor."""
    if remember:
        environment = environment.with_verdicts(*(v for v in environment.verdicts if not v.provisional))
    while True:
        decision = decide(environment)
        # Triton first: vendors' adapters use it, and must not take its blame.
        chosen = sorted(_chosen(decision), key=lambda entry: entry[0].rule.backend != GLUE_BACKEND)
        verdicts = (_try_once(decision, candidate, call, device, remember) for candidate, call in chosen)
        failure = next((verdict for verdict in verdicts if verdict and not verdict.passed), None)
        if failure is None:
            return decision
        environment = environment.with_verdicts(*environment.verdicts, failure)


def run_sample(problem: Problem, device: torch.device, call: Call, kernel: Kernel) -> Measure:
    return SAMPLED[ROUTES[call.route][0]].sample(Draw(problem, device, call), kernel)


def shape_of(op: str, problem: Problem) -> dict[str, Fact]:
    """What a verdict is about. An extra demand is named only when it is made: a kernel that fails without it
    fails with it too, but not the other way round."""
    facts, traits = problem.facts(), problem.traits
    demands = {
        "deterministic": problem.deterministic,
        "strided_pages": traits.strided_pages and op != "top_k",
        "scales": traits.scales != "pow2" and op == "attend",
        "row_bytes": traits.padded_rows and op in ("write", "attend"),
    }
    shape = {name: facts[name] for name in (*SHAPES[op], *(name for name, made in demands.items() if made))}
    return shape | dict.fromkeys(sorted(problem.demands(op) - {*VERSION_1_FEATURES}), True)


def nearest_call(problem: Problem, candidate: Candidate, route: str, tokens: int, context: int) -> Call | None:
    """The call nearest to `tokens` that both the rule and the plan allow, if there is one."""
    step = DRAFT_TOKENS if ROUTES[route][1] == "speculative" else 1
    limits = candidate.rule.when.get("tokens")
    least = (limits and limits.min) or 1
    most = min((limits and limits.max) or problem.max_tokens, problem.max_tokens)
    allowed = range(least + -least % step, most + 1, step)
    if not allowed:
        return None
    return Call(route, next((count for count in allowed if count >= tokens), allowed[-1]), context)


def describe_error(error: BaseException) -> str:
    text = f"{type(error).__name__}: {' '.join(str(error).split())}"
    return text if len(text) <= MOST_DETAIL else f"{text[: MOST_DETAIL // 2]} ... {text[-MOST_DETAIL // 2 :]}"


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error).lower().replace("_", " ")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "out of memory" in text or "alloc failed" in text


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def _chosen(decision: Decision) -> Iterator[tuple[Candidate, Call]]:
    """One call for each of our kernels. A vendor's rule gets one for each band, as they may differ inside."""
    seen = set()
    for route, bands in decision.routes.items():
        first = 1
        for band in bands:
            rule = band.rule
            tokens = PREFILL_TOKENS if ROUTES[route][1] == "ragged" else min(first, PREFILL_TOKENS)
            call = nearest_call(decision.problem, band.candidate, route, tokens, CONTEXT)
            if call and rule.backend != LAST_RESORT and (rule.backend in VENDORS or rule.id not in seen):
                seen.add(rule.id)
                yield band.candidate, call
                if route == "top_k" and first == 1 and decision.problem.max_context > CONTEXT:
                    yield band.candidate, call._replace(context=LONG_CONTEXT)
            first = (band.max_tokens or 0) + 1


def _try_once(
    decision: Decision, candidate: Candidate, call: Call, device: torch.device, remember: bool
) -> Verdict | None:
    """None if the call proved nothing."""
    problem, environment, rule = decision.problem, decision.environment, candidate.rule
    shape = shape_of(op := ROUTES[call.route][0], problem)
    sizes = problem.max_tokens, problem.max_context, problem.picking if op in ("scores", "top_k") else problem.window
    key = (device, environment.gpu, rule.id, rule.kernel, repr(candidate.library), repr(shape), sizes, call)
    with _lock:
        if key in _outcomes:
            return _outcomes[key]
        if is_capturing(device):
            return None
        verdict = Verdict(rule=rule.id, module=candidate.module, passed=True, shape=shape, provisional=True)
        with _apart_from_caller(device):
            try:
                kernel = bind_candidate(decision, candidate, device, Workspace(device))
                run_sample(problem, device, call, kernel)
                synchronize(device)
            except Exception as error:
                if is_out_of_memory(error):
                    return None
                verdict = verdict.model_copy(update={"passed": False, "detail": describe_error(error)})
                _require_context(environment, candidate, verdict, device, remember)
                logger.warning("mla-dispatch passes over rule %s, whose first call failed: %s", rule.id, verdict.detail)
        if remember and verdict.passed:  # it clears an earlier error, but no values were compared, so it is no proof
            forget_provisional(environment, verdict)
        elif remember:
            store_verdict(environment, verdict)
        _outcomes[key] = verdict
        return verdict


def _require_context(
    environment: Environment, candidate: Candidate, verdict: Verdict, device: torch.device, remember: bool
) -> None:
    try:
        synchronize(device)
    except RuntimeError as error:
        stored = remember and not store_verdict(environment, verdict.model_copy(update={"provisional": False}))
        advice = "it will be passed over" if stored else f"set MLA_DISPATCH_DISABLE={candidate.rule.backend}"
        raise NoKernelError(
            f"rule {verdict.rule} broke this process's CUDA context on its first call ({verdict.detail}). "
            f"Start the process again; {advice}"
        ) from error


@contextmanager
def _apart_from_caller(device: torch.device) -> Iterator[None]:
    """Keeps the caller's earlier errors and debug modes from being blamed on a kernel, and its RNG as it was."""
    if device.type != "cuda":
        with torch.random.fork_rng(devices=[]):
            yield
        return
    with torch.cuda.device(device), torch.random.fork_rng(devices=[device.index]), torch.no_grad():
        sync_debug_mode = torch.cuda.get_sync_debug_mode()
        if sync_debug_mode:
            torch.cuda.set_sync_debug_mode(0)
        try:
            synchronize(device)
            yield
        finally:
            if sync_debug_mode:
                torch.cuda.set_sync_debug_mode(sync_debug_mode)
