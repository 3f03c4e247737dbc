"""Binds a decision's kernels, and gives each checked call to the one that serves it."""

from bisect import bisect_left
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from mla_dispatch.errors import CaptureError
from mla_dispatch.facts import ROUTES
from mla_dispatch.kernels import catalog
from mla_dispatch.matrix.decision import Candidate, Decision
from mla_dispatch.ops import attend, scores
from mla_dispatch.ops.attend import AttendArgs
from mla_dispatch.ops.binding import Binding, Kernel
from mla_dispatch.ops.scores import ScoresArgs
from mla_dispatch.ops.select import Selector
from mla_dispatch.ops.top_k import TopKArgs
from mla_dispatch.ops.workspace import Workspace
from mla_dispatch.ops.write import WriteArgs

GLUE_BACKEND = "triton"


def bind(kernel: str, binding: Binding) -> Kernel:
    backend, _, name = kernel.partition(".")
    if backend in catalog.OUR_BACKENDS:
        return catalog.host_module(kernel).bind(binding)
    return getattr(import_module(f"mla_dispatch.backends.{backend}_ops"), name)(binding)


def may_use_triton(decision: Decision) -> bool:
    """For work that no matrix routes. It is so if Triton could run some op, and has failed at none."""
    offered = any(c.rule.backend == GLUE_BACKEND for route in decision.candidates.values() for c in route)
    return offered and all(v.passed or v.module != GLUE_BACKEND for v in decision.environment.verdicts)


def binding_for(decision: Decision, candidate: Candidate | None, device: torch.device, workspace: Workspace) -> Binding:
    library = candidate.library if candidate else None
    return Binding(decision.problem, device, decision.environment.gpu, library, workspace, may_use_triton(decision))


def bind_candidate(decision: Decision, candidate: Candidate, device: torch.device, workspace: Workspace) -> Kernel:
    rule = candidate.rule
    kernel = bind(rule.kernel, binding_for(decision, candidate, device, workspace))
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
        self.decision, self.problem, self._device = decision, decision.problem, device
        chosen = {band.rule.id: band.candidate for bands in decision.routes.values() for band in bands}
        bound = {name: bind_candidate(decision, candidate, device, workspace) for name, candidate in chosen.items()}
        # (op, kind of batch) -> a function from a token count to its kernel
        self._routes = {
            ROUTES[route]: _by_tokens([band.max_tokens or 0 for band in bands[:-1]], [bound[b.rule.id] for b in bands])
            for route, bands in decision.routes.items()
        }
        self.select = Selector(self.problem, workspace, score_bytes, self._score, self.top_k)

    def write(self, args: WriteArgs) -> None:
        if tokens := args.slots.shape[0]:
            self._routes["write", "decode"](tokens)(args)

    def scores(self, args: ScoresArgs) -> Tensor:
        width = scores.width_of(self.problem, args.batch)
        if not args.batch.num_tokens or not width:
            return args.weights.new_empty((args.batch.num_tokens, width))
        result = self._score(args)
        if self.problem.deterministic:  # kernels leave these columns as they found them
            unseen = torch.arange(width, device=self._device) >= args.batch.visible(width)[:, None]
            result.masked_fill_(unseen, -torch.inf)
        return result

    def top_k(self, args: TopKArgs) -> None:
        if args.scores.numel() and args.batch.block_table.shape[1]:
            self._routes["top_k", "decode"](args.batch.num_tokens)(args)
        else:
            args.out.fill_(-1)

    def attend(self, args: AttendArgs) -> tuple[Tensor, Tensor | None]:
        if tokens := args.q.shape[0]:
            return self._routes["attend", "decode"](tokens)(args)
        out, lse = (args.q.new_empty(shape, dtype=dtype) for shape, dtype in attend.results(self.problem, 0, True))
        return out, lse

    def _score(self, args: ScoresArgs) -> Tensor:
        return self._routes["scores", args.batch.kind](args.batch.num_tokens)(args)


def _by_tokens(ends: list[int], kernels: list[Kernel]) -> Callable[[int], Kernel]:
    return lambda tokens: kernels[bisect_left(ends, tokens)]
