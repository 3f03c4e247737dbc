"""A plan: the four ops, with their arguments checked, on the kernels that were chosen for them."""

import warnings
from collections.abc import Callable
from typing import Any, Literal, overload

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from mla_dispatch.errors import CaptureError, FallbackWarning, InputError, require_positive_int
from mla_dispatch.facts import Scales
from mla_dispatch.inputs import cache as caches
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.inputs.cache import Cache
from mla_dispatch.inputs.staging import HostInts, upload
from mla_dispatch.matrix.decision import Decision
from mla_dispatch.matrix.explain import chosen_kernels, explain
from mla_dispatch.ops import attend, scores, top_k, write
from mla_dispatch.ops.select import SelectArgs
from mla_dispatch.ops.tensors import deliver
from mla_dispatch.ops.workspace import Workspace
from mla_dispatch.problem import CacheTraits
from mla_dispatch.runtime.compiled import Tracer
from mla_dispatch.runtime.executor import Executor
from mla_dispatch.runtime.warmup import CacheLayout, Warmup
from mla_dispatch.state import switch
from mla_dispatch.streams import current_device, is_capturing

AttendOut = Tensor | tuple[Tensor, Tensor] | None


class Plan:
    """Made by `mla_dispatch.plan`."""

    def __init__(
        self, decide: Callable[[CacheTraits], Decision], device: torch.device, score_bytes: int, check: bool = False
    ) -> None:
        self._check = check or switch("MLA_DISPATCH_CHECK")
        self._decide = decide
        self._score_bytes = score_bytes
        self._workspace = Workspace(device)
        self._decision = decide(CacheTraits())
        self._problem = problem = self._decision.problem
        self._geometry = caches.geometry_of(problem, device)
        self._executors = {CacheTraits(): Executor(self._decision, device, self._workspace, score_bytes)}
        self._no_graph_reason = "the checking mode reads values back from the device" if self._check else None
        self.device = device
        self.spec = problem.spec
        self.cache_format = problem.cache_format
        self.index_format = problem.index_format
        self.page_size = problem.page_size
        self.max_tokens = problem.max_tokens
        self.max_context = problem.max_context
        self._layouts = {CacheLayout(CacheTraits())}
        self._traced = Tracer(self)

    @property
    def cudagraph(self) -> bool:
        """Whether decode steps of this plan may be captured."""
        return self._no_graph_reason is None and all(decision.cudagraph for decision in self._decisions())

    @property
    def workspace_bytes(self) -> int:
        """The device memory that this plan holds."""
        return self._workspace.nbytes

    def forbid_capture(self, reason: str) -> None:
        """Turns `cudagraph` off. Ops then raise under capture, giving `reason`."""
        self._no_graph_reason = reason

    def explain(self) -> str:
        """What runs, what was passed over and why, and what to install to do better."""
        graphs = "yes" if self.cudagraph else f"no ({self._no_graph_reason})" if self._no_graph_reason else "no"
        rerouted = [line for decision in self._decisions() for line in _describe_rerouting(self._decision, decision)]
        return "\n".join([explain(self._decision), "", *rerouted, f"CUDA graphs: {graphs}"])

    def allocate_cache(self, num_pages: int, *, index: bool = True) -> Cache:
        """One layer's zeroed caches. A layer that reuses another's selection needs no `index`."""
        return caches.allocate(self._problem, self.device, num_pages, index)

    def wrap_cache(self, kv: Tensor | None, index: Tensor | None, *, scales: Scales = "arbitrary") -> Cache:
        """An engine's own tensors, never copied. Declare `scales="pow2"` only if every writer rounds them so."""
        cache = caches.wrap(self._problem, self.device, kv, index, scales)
        self._executor_for(cache)
        self._layouts.add(CacheLayout.of(cache))
        return cache

    def warmup(self, *, max_next_n: int = 4) -> None:
        """Compiles every kernel that this plan can reach, for its own caches and those wrapped so far."""
        require_positive_int("max_next_n", max_next_n)
        for layout in list(self._layouts):
            self._on_device(Warmup(self._executors[layout.traits], layout, self.device).run, max_next_n)

    def upload(self, values: HostInts, *, out: Tensor | None = None) -> Tensor:
        """A block table, lengths or slots from the host, as int32 on the device. Never waits for the GPU."""
        return upload(values, self.device, out)

    def write(
        self,
        cache: Cache,
        latent: Tensor | None,
        rope: Tensor | None,
        index_key: Tensor | None,
        slots: Tensor,
    ) -> None:
        """Stores new tokens. Slot -1 is skipped, and so is a cache whose inputs are None."""
        if is_dynamo_compiling():
            self._traced.change("write", cache, latent, rope, index_key, slots)
            return
        executor = self._executor_for(cache)
        self._run(executor.write, write.arguments(self._problem, self.device, cache, latent, rope, index_key, slots))

    def scores(
        self, cache: Cache, index_q: Tensor, index_weights: Tensor, batch: Batch, *, out: Tensor | None = None
    ) -> Tensor:
        """fp32 [T, table width x page_size]. Columns past a row's length hold anything."""
        if is_dynamo_compiling():
            return self._traced.call(
                "scores", scores.results(self._problem, batch), out, cache, index_q, index_weights, batch
            )
        executor = self._executor_for(cache)
        args = scores.arguments(self._problem, self.device, cache, index_q, index_weights, batch, out)
        return deliver(self._run(executor.scores, args), out)

    def top_k(self, scores: Tensor, batch: Batch, *, out: Tensor | None = None) -> Tensor:
        """int32 [T, topk]: the slots of each row's best positions, in no set order, then -1."""
        if is_dynamo_compiling():
            return self._traced.call("top_k", top_k.results(self._problem, batch), out, scores, batch)
        args = top_k.arguments(self._problem, self.device, scores, batch, out)
        self._run(self._executors[self._problem.traits].top_k, args)
        return deliver(args.out, out)

    def select(
        self, cache: Cache, index_q: Tensor, index_weights: Tensor, batch: Batch, *, out: Tensor | None = None
    ) -> Tensor:
        """`scores`, then `top_k`, in pieces that fit the plan's workspace."""
        if is_dynamo_compiling():
            return self._traced.call(
                "select", top_k.results(self._problem, batch), out, cache, index_q, index_weights, batch
            )
        executor = self._executor_for(cache)
        scoring = scores.arguments(self._problem, self.device, cache, index_q, index_weights, batch, None)
        args = SelectArgs(scoring, top_k.target(self._problem, self.device, batch.num_tokens, out))
        self._run(executor.select, args)
        return deliver(args.out, out)

    @overload
    def attend(
        self,
        cache: Cache,
        q: Tensor,
        slots: Tensor,
        *,
        return_lse: Literal[False] = ...,
        out: Tensor | None = ...,
    ) -> Tensor: ...

    @overload
    def attend(
        self, cache: Cache, q: Tensor, slots: Tensor, *, return_lse: Literal[True], out: AttendOut = ...
    ) -> tuple[Tensor, Tensor]: ...

    def attend(
        self, cache: Cache, q: Tensor, slots: Tensor, *, return_lse: bool = False, out: AttendOut = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """bf16 [T, num_heads, kv_lora_rank]. With `return_lse`, also its natural-log LSE; `out` may then be a pair."""
        if is_dynamo_compiling():
            results = attend.results(self._problem, q.shape[0], return_lse)
            return self._traced.call("attend", results, out, cache, q, slots, return_lse=return_lse)
        executor = self._executor_for(cache)
        outs: Any = out if return_lse and isinstance(out, tuple) and len(out) == 2 else (out, None)
        args = attend.arguments(self._problem, self.device, cache, q, slots, return_lse, *outs)
        result, lse = self._run(executor.attend, args)
        return (deliver(result, outs[0]), deliver(lse, outs[1])) if return_lse else deliver(result, outs[0])

    def _run(self, op: Callable[[Any], Any], args: Any) -> Any:
        if self._no_graph_reason and is_capturing(self.device):
            raise CaptureError(f"this plan cannot be captured in a CUDA graph: {self._no_graph_reason}")
        if self._check:
            args.check_values(self._problem)
        return self._on_device(op, args)

    def _on_device(self, work: Callable[[Any], Any], argument: Any) -> Any:
        index = self.device.index
        if index is None or current_device() == index:
            return work(argument)
        with torch.cuda.device(index):
            return work(argument)

    def _executor_for(self, cache: Cache) -> Executor:
        if not isinstance(cache, Cache):
            raise InputError(f"cache must come from allocate_cache or wrap_cache, got {type(cache).__name__}")
        if cache.geometry != self._geometry:
            raise InputError(f"cache must be {self._geometry}, as this plan is, got {cache.geometry}")
        return self._executors.get(cache.traits) or self._add_executor(cache.traits)

    def _add_executor(self, traits: CacheTraits) -> Executor:
        if is_capturing(self.device):
            raise CaptureError("this plan has not yet chosen kernels for such a cache; wrap one before capture")
        decision = self._decide(traits)
        if decision.falls_back("scores") and not self._decision.falls_back("scores"):
            warnings.warn(
                "this wrapped cache needs the slow torch FP8 indexer, which turns plan.cudagraph off, because:\n"
                + decision.reasons("scores"),
                FallbackWarning,
                stacklevel=4,
            )
        executor = Executor(decision, self.device, self._workspace, self._score_bytes)
        return self._executors.setdefault(traits, executor)

    def _decisions(self) -> list[Decision]:
        return [executor.decision for executor in list(self._executors.values())]


def _describe_rerouting(usual: Decision, wrapped: Decision) -> list[str]:
    """A line for each kernel that a wrapped cache takes in place of the usual one."""
    scales, strided, padded = wrapped.problem.traits
    traits = ", ".join([f"{scales} scales", *["strided pages"] * strided, *["padded rows"] * padded])
    return [
        f"A wrapped cache ({traits}) runs {route}, {tokens}, on {band.rule.backend}, rule {band.rule.id}"
        for route, tokens, band in chosen_kernels(wrapped)
        if wrapped.routes[route] != usual.routes[route]
    ]
