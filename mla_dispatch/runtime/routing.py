"""Binds a decision's kernels, and finds the one for a call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from mla_dispatch.backends.interface import Binding, bind
from mla_dispatch.backends.workspace import Workspace
from mla_dispatch.errors import CaptureError
from mla_dispatch.matrix.decision import Candidate, Decision
from mla_dispatch.matrix.explain import chosen_kernels

Kernel = Callable[..., Any]


def bind_candidate(decision: Decision, candidate: Candidate, device: torch.device, workspace: Workspace) -> Kernel:
    triton_runs = any(band.rule.backend == "triton" for bands in decision.routes.values() for band in bands)
    binding = Binding(decision.problem, device, decision.environment.gpu, candidate.library, workspace, triton_runs)
    kernel = bind(candidate.rule.kernel, binding)
    if candidate.rule.cudagraph or device.type != "cuda":
        return kernel

    def eager_only(*arguments: Any) -> Any:
        if torch.cuda.is_current_stream_capturing():
            raise CaptureError(
                f"rule {candidate.rule.id} ({candidate.rule.backend}) cannot be captured in a CUDA graph. Run this "
                "step eagerly when plan.cudagraph is false; plan.explain() says what to install to capture it"
            )
        return kernel(*arguments)

    return eager_only


def describe_rerouting(usual: Decision, wrapped: Decision) -> list[str]:
    """A line for each kernel that a wrapped cache takes in place of the usual one."""
    scales, strided, padded = wrapped.problem.traits
    traits = ", ".join([f"{scales} scales", *["strided pages"] * strided, *["padded rows"] * padded])
    return [
        f"A wrapped cache ({traits}) runs {route}, {tokens}, on {band.rule.backend}, rule {band.rule.id}"
        for route, tokens, band in chosen_kernels(wrapped)
        if wrapped.routes[route] != usual.routes[route]
    ]


def _by_tokens(bands: Sequence[tuple[int | None, Kernel]]) -> Callable[[int], Kernel]:
    def pick(tokens: int) -> Kernel:
        for most, kernel in bands:
            if most is None or tokens <= most:
                return kernel
        raise AssertionError("the last band has no limit")

    return pick


class Kernels:
    """The kernels for one kind of cache. Each attribute maps a token count to a callable."""

    def __init__(self, decision: Decision, device: torch.device, workspace: Workspace) -> None:
        self.decision = decision
        bound: dict[str, Kernel] = {}
        routes = {}
        for route, bands in decision.routes.items():
            for band in bands:
                if band.rule.id not in bound:
                    bound[band.rule.id] = bind_candidate(decision, band.candidate, device, workspace)
            routes[route] = _by_tokens([(band.max_tokens, bound[band.rule.id]) for band in bands])
        self.write = routes["write"]
        self.top_k = routes["top_k"]
        self.attend = routes["attend"]
        self.scores = {
            "decode": routes["scores"],
            "speculative": routes["scores.speculative"],
            "ragged": routes["scores.ragged"],
        }
