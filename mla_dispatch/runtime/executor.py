"""Binds a decision's kernels, and gives each checked call to the one that serves it."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from mla_dispatch.errors import CaptureError
from mla_dispatch.facts import ROUTES
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.kernels import catalog
from mla_dispatch.matrix.decision import Candidate, Decision
from mla_dispatch.ops import attend, scores
from mla_dispatch.ops.addressing import CopyArgs, SlotArgs
from mla_dispatch.ops.attend import AttendArgs
from mla_dispatch.ops.binding import Binding, Kernel
from mla_dispatch.ops.glue import Glue
from mla_dispatch.ops.picker import Picker, Picks
from mla_dispatch.ops.scores import ScoresArgs
from mla_dispatch.ops.select import SelectArgs, Selector
from mla_dispatch.ops.top_k import TopK, TopKArgs
from mla_dispatch.ops.workspace import Workspace
from mla_dispatch.ops.write import WriteArgs
from mla_dispatch.problem import Problem

GLUE_BACKEND = "triton"
COMPLETIONS: dict[str, Callable[..., Kernel]] = {"scores": scores.completed, "attend": attend.completed}


def bind(kernel: str, binding: Binding) -> Kernel:
    backend, _, name = kernel.partition(".")
    if backend in catalog.OUR_BACKENDS:
        return catalog.host_module(kernel).bind(binding)
    return getattr(import_module(f"mla_dispatch.backends.{backend}_ops"), name)(binding)


def may_use_triton(decision: Decision) -> bool:
    """For work that no matrix routes. It is so if Triton could run some op, and has failed at none."""
    offered = any(c.rule.backend == GLUE_BACKEND for route in decision.candidates.values() for c in route)
    return offered and all(v.passed or v.module != GLUE_BACKEND for v in decision.environment.verdicts)


def glue_for(device: torch.device, use_triton: bool) -> Glue:
    if not use_triton:
        return Glue()
    from mla_dispatch.kernels.triton.glue import TritonGlue

    return TritonGlue(device)


def bind_candidate(decision: Decision, candidate: Candidate, device: torch.device, workspace: Workspace) -> Kernel:
    rule, gpu = candidate.rule, decision.environment.gpu
    binding = Binding(decision.problem, device, gpu, candidate.library, workspace, may_use_triton(decision))
    kernel = bind(rule.kernel, binding)
    if rule.cudagraph or device.type != "cuda":
        return kernel

    def eager_only(args: Any) -> Any:
        if torch.cuda.is_current_stream_capturing():
            raise CaptureError(
                f"rule {rule.id} ({rule.backend}) cannot be captured in a CUDA graph. Run this "
                "step eagerly when plan.cudagraph is false; plan.explain() says what to install to capture it"
            )
        return kernel(args)

    return eager_only


class Executor:
    """The kernels for one kind of cache."""

    def __init__(self, decision: Decision, device: torch.device, workspace: Workspace, score_bytes: int) -> None:
        self.decision, self.problem, self._device, self._workspace = decision, decision.problem, device, workspace
        self.glue = glue_for(device, may_use_triton(decision))
        self._bound: dict[tuple[str, Problem], Kernel] = {}
        self._write, self._attend = self._route("write"), self._route("attend")
        scoring = {ROUTES[route][1]: route for route in decision.routes if ROUTES[route][0] == "scores"}
        self._scorers = {kind: self._route(route) for kind, route in scoring.items()}
        if scoring:
            picking = self._features_of("top_k")
            shortcuts = {kind: self._features_of(route) | picking for kind, route in scoring.items()}
            self._picker = Picker(self.problem, device, self.glue, self._top_k_for, "positions" in picking)
            self.selector = Selector(self.problem, workspace, score_bytes, self._score, self._picker, shortcuts)

    def mapped(self, batch: Batch) -> Batch:
        """`batch`, with a token map for the query lengths that the device holds now."""
        if batch.device_query_lens is None or not batch.num_tokens:
            return batch
        token_map = self.glue.token_map(batch.device_query_lens, batch.num_tokens)
        return batch.changed(token_map=token_map, device_query_lens=None)

    def write(self, args: WriteArgs) -> None:
        if tokens := args.slots.shape[0]:
            self._write(tokens)(args)

    def scores(self, args: ScoresArgs) -> Tensor:
        width, batch = scores.width_of(self.problem, args.batch), self.mapped(args.batch)
        if not batch.num_tokens or not width:
            return args.weights.new_empty((batch.num_tokens, width))
        args.batch = batch
        result = self._score(args)
        if self.problem.deterministic:  # kernels leave these columns as they found them
            unseen = torch.arange(width, device=self._device) >= batch.visible(width, self.problem.visibility)[:, None]
            result.masked_fill_(unseen, -torch.inf)
        return result

    def top_k(self, args: TopKArgs) -> None:
        self._pick_from(args.scores, args.batch, Picks(args.out, args.positions))

    def select(self, args: SelectArgs) -> None:
        args.scoring.batch = self.mapped(args.scoring.batch)
        self.selector(args)

    def attend(self, args: AttendArgs) -> tuple[Tensor, Tensor | None]:
        tokens = args.q.shape[0]
        return self._attend(tokens)(args) if tokens else self.no_attention(args)

    def no_attention(self, args: AttendArgs) -> tuple[Tensor, Tensor]:
        results = attend.results(self.problem, 0, args.q.shape[1], True)
        out, lse = (args.q.new_empty(shape, dtype=dtype) for shape, dtype in results)
        return out, lse

    def new_slots(self, args: SlotArgs) -> None:
        if _addresses_something(args):
            self.glue.new_slots(self.mapped(args.batch), args.storage, args.page_size, args.out)

    def slots_at(self, args: SlotArgs) -> None:
        if _addresses_something(args) and args.positions is not None:
            self.glue.slots_at(
                args.positions, self.mapped(args.batch), args.ratio, args.share, args.page_size, args.out
            )

    def recent(self, args: SlotArgs) -> None:
        if _addresses_something(args):
            self.glue.recent(self.mapped(args.batch), args.storage, args.page_size, args.out)

    def copy_slots(self, args: CopyArgs) -> None:
        if len(args.source):
            self.glue.copy_slots(args.regions, args.source, args.target)

    def _pick_from(self, scores: Tensor, batch: Batch, picks: Picks) -> None:
        if scores.numel() and batch.block_table.shape[1]:
            self._picker(scores, self.mapped(batch), picks)
        else:
            picks.clear()

    def _score(self, args: ScoresArgs) -> Tensor:
        kind = args.batch.kind if args.candidates is None else "candidates"
        return self._scorers[kind](args.batch.num_tokens)(args)

    def _features_of(self, route: str) -> frozenset[str]:
        """Those that it has at any number of tokens."""
        return frozenset.intersection(*(frozenset(band.rule.features) for band in self.decision.routes[route]))

    def _top_k_for(self, problem: Problem) -> TopK:
        by_tokens = self._route("top_k", problem)
        return lambda args: by_tokens(args.batch.num_tokens)(args)

    def _route(self, route: str, problem: Problem | None = None) -> Callable[[int], Kernel]:
        """A function from a token count to its kernel."""
        bands = self.decision.routes[route]
        kernels = [self._kernel(ROUTES[route][0], band.candidate, problem or self.problem) for band in bands]
        ends = [band.max_tokens or 0 for band in bands[:-1]]
        return lambda tokens: kernels[bisect_left(ends, tokens)]

    def _kernel(self, op: str, candidate: Candidate, problem: Problem) -> Kernel:
        key = candidate.rule.id, problem
        if key not in self._bound:
            kernel = bind_candidate(replace(self.decision, problem=problem), candidate, self._device, self._workspace)
            complete = COMPLETIONS.get(op)
            self._bound[key] = complete(kernel, candidate.rule.features, problem) if complete else kernel
        return self._bound[key]


def _addresses_something(args: SlotArgs) -> bool:
    """If not, the answer is already written."""
    if args.out.numel() and args.batch.block_table.numel():
        return True
    args.out.fill_(-1)
    return False
