"""A plan: the ops, with their arguments checked, on the kernels that were chosen for them."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, overload

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from mla_dispatch.errors import CaptureError, FallbackWarning, require_positive_int
from mla_dispatch.facts import Scales
from mla_dispatch.inputs import cache as caches
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.inputs.cache import Cache
from mla_dispatch.inputs.staging import HostInts, upload
from mla_dispatch.matrix.decision import Decision
from mla_dispatch.matrix.explain import chosen_kernels, explain
from mla_dispatch.ops import addressing, attend, scores, select, top_k, write
from mla_dispatch.ops.attend import Query, Window
from mla_dispatch.ops.tensors import Outs, deliver, delivered, one_for_each
from mla_dispatch.ops.workspace import Workspace
from mla_dispatch.problem import CacheTraits
from mla_dispatch.runtime.compiled import Tracer
from mla_dispatch.runtime.executor import Executor
from mla_dispatch.runtime.rehearsal import Rehearsal
from mla_dispatch.runtime.warmup import CacheLayout, Warmup
from mla_dispatch.spec import ModelSpec
from mla_dispatch.state import switch
from mla_dispatch.streams import current_device, is_capturing


class Plan:
    """Made by `mla_dispatch.plan`."""

    def __init__(
        self,
        decide: Callable[[CacheTraits], Decision],
        device: torch.device,
        score_bytes: int,
        check: bool = False,
        *,
        spec: ModelSpec | None = None,
        make_executor: Callable[..., Executor] = Executor,
        workspace: Workspace | None = None,
    ) -> None:
        """`spec` is the caller's, where the kernels are decided for another."""
        self._check = check or switch("MLA_DISPATCH_CHECK")
        self._decide, self._make_executor, self._score_bytes = decide, make_executor, score_bytes
        self._workspace = workspace or Workspace(device)
        self._decision = decide(CacheTraits())
        self._problem = problem = replace(self._decision.problem, spec=spec or self._decision.problem.spec)
        self._geometry = caches.geometry_of(problem, device)
        self._executor = make_executor(self._decision, device, self._workspace, score_bytes)
        self._executors = {CacheTraits(): self._executor}
        self._no_graph_reason = "the checking mode reads values back from the device" if self._check else None
        self.device = device
        self.spec = problem.spec
        self.cache_format = problem.cache_format
        self.index_format = problem.index_format
        self.page_size = problem.page_size
        self.max_tokens = problem.max_tokens
        self.max_context = problem.max_context
        self._layouts = {CacheLayout(CacheTraits(), problem.page_size)}
        self._rehearsal = Rehearsal()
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

    def allocate_cache(self, num_pages: int, *, index: bool = True, page_size: int | None = None) -> Cache:
        """One layer's zeroed caches. A window's pool, or a layer that reuses another's selection, needs no `index`."""
        return self._admit(caches.allocate(self._problem, self.device, num_pages, index, page_size))

    def wrap_cache(self, kv: Tensor | None, index: Tensor | None, *, scales: Scales = "arbitrary") -> Cache:
        """An engine's own tensors, never copied. Declare `scales="pow2"` only if every writer rounds them so."""
        return self._admit(caches.wrap(self._problem, self.device, kv, index, scales))

    def warmup(self, *, max_next_n: int = 4) -> None:
        """Compiles every kernel that this plan can reach, for the caches that it has made or wrapped so far."""
        require_positive_int("max_next_n", max_next_n)
        layouts = list(self._layouts)
        for layout in layouts:
            self._on_device(Warmup(self._executor_of, layout, layouts, self.device).run, max_next_n)
        self._on_device(self._rehearsal.run, self._executor_of)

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
        """fp32 [T, table width x keys in a page]. Columns past a row's length hold anything."""
        if is_dynamo_compiling():
            results = scores.results(self._problem, batch)
            return self._traced.call("scores", results, out, cache, index_q, index_weights, batch)
        executor = self._executor_for(cache)
        args = scores.arguments(self._problem, self.device, cache, index_q, index_weights, batch, out)
        return deliver(self._run(executor.scores, args), out)

    def top_k(self, scores: Tensor, batch: Batch, *, out: Tensor | None = None) -> Tensor:
        """int32 [T, slot_width]: the slots of each row's best positions, in no set order, then -1."""
        if is_dynamo_compiling():
            return self._traced.call("top_k", top_k.results(self._problem, batch), out, scores, batch)
        args = top_k.arguments(self._problem, self.device, scores, batch, out)
        self._run(self._executor.top_k, args)
        return deliver(args.out, out)

    def select(
        self,
        cache: Cache,
        index_q: Tensor,
        index_weights: Tensor,
        batch: Batch,
        *,
        out: Outs = None,
        return_positions: bool = False,
        candidates: Tensor | None = None,
        return_candidates: bool = False,
    ) -> Any:
        """`scores`, then `top_k`, in pieces that fit the workspace. The slots, then whatever else was asked for."""
        if is_dynamo_compiling():
            results = select.results(self._problem, batch.num_tokens, return_positions, return_candidates)
            asked = {
                "return_positions": return_positions,
                "candidates": candidates,
                "return_candidates": return_candidates,
            }
            return self._traced.call("select", results, out, cache, index_q, index_weights, batch, **asked)
        executor = self._executor_for(cache)
        scoring = scores.arguments(self._problem, self.device, cache, index_q, index_weights, batch, None)
        outs = one_for_each(out, 1 + bool(return_positions) + bool(return_candidates))
        args = select.arguments(
            self._problem, self.device, scoring, candidates, return_positions, return_candidates, outs
        )
        self._run(executor.select, args)
        return delivered(args.picks.tensors(), outs)

    @overload
    def attend(
        self,
        cache: Cache,
        q: Query,
        slots: Tensor | None,
        *,
        return_lse: Literal[False] = ...,
        out: Tensor | None = ...,
        sink: Tensor | None = ...,
        window: Window | None = ...,
    ) -> Tensor: ...

    @overload
    def attend(
        self,
        cache: Cache,
        q: Query,
        slots: Tensor | None,
        *,
        return_lse: Literal[True],
        out: Outs = ...,
        sink: Tensor | None = ...,
        window: Window | None = ...,
    ) -> tuple[Tensor, Tensor]: ...

    def attend(
        self,
        cache: Cache,
        q: Query,
        slots: Any,
        *,
        return_lse: bool = False,
        out: Outs = None,
        sink: Tensor | None = None,
        window: Window | None = None,
    ) -> Any:
        """bf16 [T, num_heads, value_dim]. With `return_lse`, also its natural-log LSE; `out` may then be a pair."""
        if is_dynamo_compiling():
            tokens = (q if isinstance(q, Tensor) else q[0]).shape[0]
            results = attend.results(self._problem, tokens, self.spec.num_heads, return_lse)
            asked = {"return_lse": return_lse, "sink": sink, "window": window}
            return self._traced.call("attend", results, out, cache, q, slots, **asked)
        if window is not None:
            cache, slots, window = attend.pools(self._problem, cache, slots, window)
        traits = self._traits_of(cache)
        executor = self._executor_of(traits if window is None else traits.with_window(self._traits_of(window[0])))
        outs = one_for_each(out, 2 if return_lse else 1)
        args = attend.arguments(self._problem, self.device, cache, q, slots, sink, window, outs)
        return delivered(self._run(executor.attend, args), outs)

    def new_slots(
        self, batch: Batch, *, ratio: int | None = None, page_size: int | None = None, out: Tensor | None = None
    ) -> Tensor:
        """int32 [T]: where this step's tokens go, or -1. `ratio` and `page_size` describe a pool unlike the plan's."""
        if is_dynamo_compiling():
            results = [((batch.num_tokens,), torch.int32)]
            return self._traced.call("new_slots", results, out, batch, ratio=ratio, page_size=page_size)
        args = addressing.new_slots_arguments(self._problem, self.device, batch, ratio, page_size, out)
        self._run(self._executor.new_slots, args)
        return deliver(args.out, out)

    def slots_at(self, positions: Tensor, batch: Batch, *, out: Tensor | None = None) -> Tensor:
        """int32 [T, K]: the slots of `positions`, as `select` returns them, under this batch's table. -1 stays -1."""
        if is_dynamo_compiling():
            return self._traced.call("slots_at", [(tuple(positions.shape), torch.int32)], out, positions, batch)
        args = addressing.slots_at_arguments(self._problem, self.device, positions, batch, out)
        self._run(self._executor.slots_at, args)
        return deliver(args.out, out)

    def recent(
        self,
        batch: Batch,
        n: int | None = None,
        ratio: int | None = None,
        *,
        page_size: int | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """int32 [T, n]: the slots of each token's last `n` tokens or, with no `n`, of all the entries that it sees."""
        if is_dynamo_compiling():
            width = addressing.recent_width(self._problem, batch, n, ratio, page_size)
            results = [((batch.num_tokens, width), torch.int32)]
            return self._traced.call("recent", results, out, batch, n, ratio, page_size=page_size)
        args = addressing.recent_arguments(self._problem, self.device, batch, n, ratio, page_size, out)
        self._run(self._executor.recent, args)
        return deliver(args.out, out)

    def copy_slots(self, cache: Cache, source: Tensor, target: Tensor) -> None:
        """Copies tokens within both caches. All are read before any is written, and a pair with a -1 is skipped."""
        if is_dynamo_compiling():
            self._traced.change("copy_slots", cache, source, target)
            return
        self._traits_of(cache)
        self._run(
            self._executor.copy_slots, addressing.copy_arguments(self._problem, self.device, cache, source, target)
        )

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

    def _admit(self, cache: Cache) -> Cache:
        """Chooses its kernels now, alone and beside every other pool, since that cannot be done under capture."""
        layout = CacheLayout.of(self._problem, cache, self._traits_of(cache))
        self._executor_of(layout.traits)
        for other in list(self._layouts) if self._problem.window else ():
            self._executor_of(layout.traits.with_window(other.traits))
            self._executor_of(other.traits.with_window(layout.traits))
        self._layouts.add(layout)
        self._rehearsal.add(cache, layout.traits)
        if self._rehearsal.has_run and not is_capturing(self.device):
            self._on_device(self._rehearsal.run, self._executor_of)
        return cache

    def _traits_of(self, cache: Cache) -> CacheTraits:
        return caches.traits_under(self._problem, self._geometry, cache)

    def _executor_for(self, cache: Cache) -> Executor:
        return self._executor_of(self._traits_of(cache))

    def _executor_of(self, traits: CacheTraits) -> Executor:
        return self._executors.get(traits) or self._add_executor(traits)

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
        executor = self._make_executor(decision, self.device, self._workspace, self._score_bytes)
        return self._executors.setdefault(traits, executor)

    def _decisions(self) -> list[Decision]:
        return [executor.decision for executor in list(self._executors.values())]


def _describe_rerouting(usual: Decision, wrapped: Decision) -> list[str]:
    """A line for each kernel that a wrapped cache takes in place of the usual one."""
    scales, *flags = wrapped.problem.traits
    names = [name.replace("_", " ") for name, flag in zip(CacheTraits._fields[1:], flags, strict=True) if flag]
    traits = ", ".join([f"{scales} scales", *names])
    return [
        f"A wrapped cache ({traits}) runs {route}, {tokens}, on {band.rule.backend}, rule {band.rule.id}"
        for route, tokens, band in chosen_kernels(wrapped)
        if wrapped.routes[route] != usual.routes[route]
    ]
