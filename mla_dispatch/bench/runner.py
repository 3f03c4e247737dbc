"""Measures cells: finds each one's contenders, times them and checks their answers."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import partial
from typing import Any
from unittest import mock

import torch

from mla_dispatch.bench.contender import Contender
from mla_dispatch.bench.peers import Peers
from mla_dispatch.bench.peers.libraries import HOPPER
from mla_dispatch.bench.pools import Pools
from mla_dispatch.bench.results import Cell, Kind, Measurement, Result
from mla_dispatch.bench.timing import Call, Timer, Timing
from mla_dispatch.bench.workloads import WORKLOADS
from mla_dispatch.bench.workloads.base import OpWorkload, ThroughPlan, Workload
from mla_dispatch.errors import FallbackWarning, MLADispatchError
from mla_dispatch.matrix.decision import Candidate, Decision
from mla_dispatch.matrix.names import BACKENDS, LAST_RESORT, VENDORS
from mla_dispatch.matrix.obstacles import unmet
from mla_dispatch.ops.binding import Kernel
from mla_dispatch.ops.workspace import Workspace
from mla_dispatch.probing.cards import ROUTE_AS
from mla_dispatch.probing.environment import Environment
from mla_dispatch.problem import Problem
from mla_dispatch.runtime import planner
from mla_dispatch.runtime.executor import bind_candidate
from mla_dispatch.runtime.plan import Plan
from mla_dispatch.runtime.planner import Request, decide_request


@dataclass(frozen=True)
class Variant:
    """How a plan differs from the default one."""

    disable: tuple[str, ...] = ()
    batch_invariant: bool = False
    card: int | None = None  # whose kernels an SM90 is to run


DEFAULT, ALONE = Variant(), Variant(VENDORS)
STEP_PLANS = {
    "plan-invariant": Variant(VENDORS, batch_invariant=True),
    **{f"plan-as-sm{card}": Variant(VENDORS, card=card) for card in (80, 89, 120)},
    "plan-triton": Variant((*VENDORS, "cuda")),
    "plan-torch": Variant(tuple(backend for backend in BACKENDS if backend != LAST_RESORT)),
}
V4: dict[str, Any] = {"kv_lora_rank": 448, "value_dim": 512, "sinks": True, "window": 128, "index_ratio": 4}
SPEC_AXES = {"heads": "num_heads", "index_heads": "index_heads", "topk": "topk"}
TORCH_STEP = (8, 32768)  # the requests and context at which the torch step is always timed


class DeviceLostError(MLADispatchError, RuntimeError):
    """A kernel faulted, and the process can launch nothing more."""


@dataclass(frozen=True)
class Settings:
    repeats: int = 9
    torch: bool = False  # also time the last resort where something else can run
    compile_only: bool = False
    skip: Sequence[str] = ()  # patterns of contenders' names

    def skips(self, name: str) -> bool:
        """A stack of vendors' kernels also goes by what comes before its colon."""
        return any(fnmatch(text, pattern) for pattern in self.skip for text in (name, name.partition(":")[0]))


def rule_for(decision: Decision, route: str, tokens: int) -> str | None:
    bands = decision.routes[route]
    return next((band.rule.id for band in bands if band.max_tokens is None or tokens <= band.max_tokens), None)


class Runner:
    """`request` holds what a cell's shape leaves open."""

    def __init__(self, request: Request, device: torch.device, environment: Environment, settings: Settings) -> None:
        self._request, self._device, self._environment, self._settings = request, device, environment, settings
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._peers = Peers(environment, request.options.disabled, settings.skips)
        self._workspace = Workspace(device)
        self._kernels: dict[tuple[Problem, str], Kernel] = {}
        self._plans: dict[tuple[Problem, Variant], Plan] = {}
        with self._running():
            self._timer = Timer(device, settings.repeats)
            self.rates = self._timer.measure_rates() if self._stream and not settings.compile_only else None
        self._pools = Pools(device, small=self.rates is None)

    def measure(self, cell: Cell, announce: Callable[[str], None] = lambda name: None) -> Result:
        request = self._request_for(cell)
        decision = decide_request(request, self._environment)
        with self._running():
            try:
                work = WORKLOADS[cell.op](cell, decision.problem, self._pools)
            except torch.OutOfMemoryError as error:
                return Result(cell=cell, measurements=(_failure("inputs", "baseline", error),))
            measurements = []
            for contender in self._contenders(cell, work, request, decision):
                if not self._settings.skips(contender.name):
                    announce(contender.name)
                    measurements.append(self._attempt(cell, work, contender))
        chosen: str | None = "plan"
        alone: str | None = "plan-no-vendors" if _uses_vendors(decision) and cell.op in ("select", "step") else "plan"
        if _by_rule(work):
            assert isinstance(work, OpWorkload)
            chosen = rule_for(decision, work.route, work.tokens)
            alone = rule_for(self._decide_without(request, VENDORS), work.route, work.tokens)
        floor = work.floor(self.rates) if self.rates and cell.suite not in ("dispatch", "host") else None
        return Result(
            cell=cell,
            measurements=tuple(measurements),
            floor=floor,
            bytes=work.bytes,
            flops=work.flops,
            chosen=chosen,
            chosen_alone=alone,
        )

    @contextmanager
    def _running(self) -> Iterator[None]:
        device = torch.cuda.device(self._device) if self._stream else nullcontext()
        with device, torch.cuda.stream(self._stream), torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore", FallbackWarning)
            yield

    def _request_for(self, cell: Cell) -> Request:
        base = self._request
        sizes: dict[str, Any] = {field: cell.size(axis) for axis, field in SPEC_AXES.items() if axis in cell.shape}
        if cell.suite.startswith("v4_"):
            sizes |= V4
        return replace(
            base,
            spec=replace(base.spec, **sizes),
            kv_cache_dtype=str(cell.shape.get("cache", base.kv_cache_dtype)),
            max_tokens=max(base.max_tokens, cell.size("requests") * cell.new_tokens),
            max_context=max(base.max_context, cell.width),
        )

    def _decide_without(self, request: Request, backends: Iterable[str]) -> Decision:
        disabled = {**request.options.disabled, **dict.fromkeys(backends, "the benchmark")}
        return decide_request(replace(request, options=replace(request.options, disabled=disabled)), self._environment)

    def _contenders(self, cell: Cell, work: Workload, request: Request, decision: Decision) -> Iterator[Contender]:
        def planned(name: str, kind: Kind, through: ThroughPlan, variant: Variant = DEFAULT) -> Contender:
            capturable = (self._decide_without(request, variant.disable) if variant.disable else decision).cudagraph
            return Contender(name, kind, lambda: through(self._plan(decision.problem, variant)), capturable)

        if cell.suite not in ("dispatch", "lengths"):
            yield from self._peers.of(work)
        if isinstance(work, OpWorkload):
            rules, chosen = self._rules(work, decision), rule_for(decision, work.route, work.tokens)
            if _by_rule(work):
                needed = chosen, rule_for(self._decide_without(request, VENDORS), work.route, work.tokens)
                yield from (
                    rule for rule in rules if rule.kind != "torch" or self._settings.torch or rule.name in needed
                )
                return
            if cell.suite == "dispatch":
                yield from (replace(rule, name="launch", kind="baseline") for rule in rules if rule.name == chosen)
        yield planned("plan", "plan", work.through_plan)
        yield from (planned(name, "baseline", through) for name, through in work.baselines().items())
        if _uses_vendors(decision) and cell.op in ("select", "step"):
            yield planned("plan-no-vendors", "plan", work.through_plan, ALONE)
        if cell.suite == "step":
            on_hopper = self._environment.gpu is not None and self._environment.gpu.sm == HOPPER
            with_torch = self._settings.torch or (work.requests, cell.size("context")) == TORCH_STEP
            for name, variant in STEP_PLANS.items():
                if with_torch if name == "plan-torch" else on_hopper or not variant.card:
                    yield planned(name, "plan", work.through_plan, variant)

    def _rules(self, work: OpWorkload, decision: Decision) -> Iterator[Contender]:
        def prepare(candidate: Candidate) -> Call:
            key = decision.problem, candidate.rule.id
            if key not in self._kernels:
                self._kernels[key] = bind_candidate(decision, candidate, self._device, self._workspace)
            return work.through_kernel(self._kernels[key])

        for candidate in decision.candidates[work.route]:
            rule = candidate.rule
            if not unmet(rule.when, {"tokens": work.tokens}):
                kind: Kind = "adapter" if rule.backend in VENDORS else "torch" if rule.backend == LAST_RESORT else "own"
                yield Contender(rule.id, kind, partial(prepare, candidate), rule.cudagraph)

    def _plan(self, problem: Problem, variant: Variant) -> Plan:
        if (problem, variant) not in self._plans:
            with mock.patch.dict(os.environ, {ROUTE_AS: f"sm{variant.card}"} if variant.card else {}):
                self._plans[problem, variant] = planner.plan(
                    problem.spec,
                    problem.cache_format,
                    device=self._device,
                    disable=(*variant.disable, *self._request.options.disabled),
                    **replace(problem, batch_invariant=variant.batch_invariant).plan_options(),
                )
        return self._plans[problem, variant]

    def _attempt(self, cell: Cell, work: Workload, contender: Contender) -> Measurement:
        name, kind = contender.name, contender.kind
        try:
            timing = self._time(cell, work, contender)
            error = work.error(contender.unpad(timing.outputs), timing.last_set)
        except Exception as failure:  # vendors raise anything, and the other contenders still deserve their turn
            try:
                self._timer.synchronize()
            except RuntimeError as fault:
                raise DeviceLostError(
                    f"{name} faulted on `{cell}` ({_first_line(fault)}); run again with --skip {name}"
                ) from failure
            return _failure(name, kind, failure)
        if not error <= work.tolerance:
            detail = f"its error is {error:.2g}, and {work.tolerance:g} is allowed"
            finite = error if math.isfinite(error) else None
            return Measurement(name=name, kind=kind, status="wrong", error=finite, detail=detail)
        checked = Measurement(name=name, kind=kind, status="ok", error=error)
        if not timing.samples:
            return checked
        timed = {"microseconds": round(timing.median, 3), "spread": round(timing.spread, 4), "method": timing.method}
        return checked.model_copy(update=timed)

    def _time(self, cell: Cell, work: Workload, contender: Contender) -> Timing:
        call = contender.prepare()
        if self._settings.compile_only:
            return Timing((), "none", call(0), 0)
        if cell.suite == "dispatch":
            return self._timer.on_host(call, work.sets)
        if cell.suite == "host":
            return self._timer.end_to_end(call, work.sets)
        return self._timer.on_device(call, work.sets, capturable=contender.capturable)


def _by_rule(work: Workload) -> bool:
    """Whether each rule's kernel is timed, and not a plan's call."""
    return isinstance(work, OpWorkload) and work.cell.suite not in ("dispatch", "lengths")


def _uses_vendors(decision: Decision) -> bool:
    return any(band.rule.backend in VENDORS for bands in decision.routes.values() for band in bands)


def _failure(name: str, kind: Kind, error: Exception) -> Measurement:
    return Measurement(name=name, kind=kind, status="failed", detail=_first_line(error))


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip().splitlines()[0][:300]
