"""A plan: the four ops, with their arguments checked, on the kernels that were chosen for them."""

import warnings
from collections.abc import Callable
from typing import Any, Literal, overload

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from mla_dispatch.backends.workspace import Workspace
from mla_dispatch.errors import CaptureError, FallbackWarning, InputError, require_positive_int
from mla_dispatch.formats import Scales
from mla_dispatch.inputs import cache as caches
from mla_dispatch.inputs.arguments import expect, expect_rows, refuse
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.inputs.cache import Cache
from mla_dispatch.inputs.staging import HostInts, upload
from mla_dispatch.matrix.decision import Decision
from mla_dispatch.matrix.explain import explain
from mla_dispatch.problem import CacheTraits
from mla_dispatch.runtime.checking import NO_CAPTURE_REASON, CheckingExecutor, checking_requested
from mla_dispatch.runtime.compiled import TracedOps
from mla_dispatch.runtime.executor import Executor
from mla_dispatch.runtime.routing import describe_rerouting
from mla_dispatch.runtime.warmup import CacheLayout, Warmup

BF16 = (torch.bfloat16,)
FP32 = (torch.float32,)
INT32 = (torch.int32,)
WRITE_SLOTS = (torch.int32, torch.int64)
INDEX_QUERY = (torch.bfloat16, torch.float8_e4m3fn)
INDEX_WEIGHTS = (torch.float32, torch.bfloat16)

AttendOut = Tensor | tuple[Tensor, Tensor] | None


class Plan:
    """Made by `mla_dispatch.plan`."""

    def __init__(
        self, decide: Callable[[CacheTraits], Decision], device: torch.device, score_bytes: int, check: bool = False
    ) -> None:
        check = check or checking_requested()
        self._executor_class = CheckingExecutor if check else Executor
        self._decide = decide
        self._score_bytes = score_bytes
        self._workspace = Workspace(device)
        self._decision = decide(CacheTraits())
        self._problem = problem = self._decision.problem
        self._geometry = caches.geometry_of(problem, device)
        self._executors = {CacheTraits(): self._executor_class(self._decision, device, self._workspace, score_bytes)}
        self._no_graph_reason = NO_CAPTURE_REASON if check else None
        self.device = device
        self.spec = problem.spec
        self.cache_format = problem.cache_format
        self.index_format = problem.index_format
        self.page_size = problem.page_size
        self.max_tokens = problem.max_tokens
        self.max_context = problem.max_context
        self._max_pages = problem.max_pages
        self._layouts = {CacheLayout(CacheTraits())}
        self._traced = TracedOps(self)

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
        rerouted = [line for decision in self._decisions() for line in describe_rerouting(self._decision, decision)]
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
            self._run(Warmup(self._executors[layout.traits], layout, self.device).run, max_next_n)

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
            self._traced.write(cache, latent, rope, index_key, slots)
            return
        spec, device, executor = self.spec, self.device, self._executor_for(cache)
        tokens = self._count("slots", expect_rows("slots", slots, (), WRITE_SLOTS, device))
        kv = index = None
        if latent is not None or rope is not None or index_key is None:
            kv = _kv_of(cache)
            expect("latent", latent, (tokens, spec.kv_lora_rank), BF16, device)
            if spec.rope_dim or rope is not None:
                expect("rope", rope, (tokens, spec.rope_dim), BF16, device)
        if index_key is not None:
            index = _index_of(cache)
            expect("index_key", index_key, (tokens, spec.index_dim), BF16, device)
        self._run(executor.write, kv, index, latent, rope if spec.rope_dim else None, index_key, slots)

    def scores(
        self, cache: Cache, index_q: Tensor, index_weights: Tensor, batch: Batch, *, out: Tensor | None = None
    ) -> Tensor:
        """fp32 [T, table width x page_size]. Columns past a row's length hold anything."""
        if is_dynamo_compiling():
            return self._traced.scores(cache, index_q, index_weights, batch, out)
        executor = self._executor_for(cache)
        self._check_index_query(index_q, index_weights, batch)
        if out is not None:
            expect("out", out, (batch.num_tokens, batch.block_table.shape[1] * self.page_size), FP32, self.device)
        return self._run(executor.scores, _index_of(cache), index_q, index_weights, batch, out)

    def top_k(self, scores: Tensor, batch: Batch, *, out: Tensor | None = None) -> Tensor:
        """int32 [T, topk]: the slots of each row's best positions, in no set order, then -1."""
        if is_dynamo_compiling():
            return self._traced.top_k(scores, batch, out)
        tokens = self._check_batch(batch)
        if not isinstance(scores, Tensor) or scores.dim() != 2:
            refuse("scores", scores, (tokens, "width"), FP32, self.device)
        expect("scores", scores, (tokens, scores.shape[1]), FP32, self.device)
        if out is not None:
            expect("out", out, (tokens, self.spec.topk), INT32, self.device)
        return self._run(self._executors[self._problem.traits].top_k, scores, batch, out)

    def select(
        self, cache: Cache, index_q: Tensor, index_weights: Tensor, batch: Batch, *, out: Tensor | None = None
    ) -> Tensor:
        """`scores`, then `top_k`, in pieces that fit the plan's workspace."""
        if is_dynamo_compiling():
            return self._traced.select(cache, index_q, index_weights, batch, out)
        executor = self._executor_for(cache)
        self._check_index_query(index_q, index_weights, batch)
        if out is not None:
            expect("out", out, (batch.num_tokens, self.spec.topk), INT32, self.device)
        return self._run(executor.select, _index_of(cache), index_q, index_weights, batch, out)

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
            return self._traced.attend(cache, q, slots, return_lse, out)
        spec, device, executor = self.spec, self.device, self._executor_for(cache)
        tokens = self._count("q", expect_rows("q", q, (spec.num_heads, spec.head_dim), BF16, device))
        expect("slots", slots, (tokens, spec.topk), INT32, device)
        lse_out = None
        if return_lse and isinstance(out, tuple) and len(out) == 2:
            out, lse_out = out
            expect("out[1]", lse_out, (tokens, spec.num_heads), FP32, device)
        if out is not None:
            expect("out", out, (tokens, spec.num_heads, spec.kv_lora_rank), BF16, device)
        result, lse = self._run(executor.attend, _kv_of(cache), q, slots, out, return_lse)
        if not return_lse:
            return result
        return result, lse if lse_out is None else lse_out.copy_(lse)

    def _run(self, op: Callable[..., Any], *arguments: Any) -> Any:
        index = self.device.index
        if self._no_graph_reason and index is not None and torch.cuda.is_current_stream_capturing():
            raise CaptureError(f"this plan cannot be captured in a CUDA graph: {self._no_graph_reason}")
        if index is None or torch._C._cuda_getDevice() == index:
            return op(*arguments)
        with torch.cuda.device(index):
            return op(*arguments)

    def _executor_for(self, cache: Cache) -> Executor:
        if not isinstance(cache, Cache):
            raise InputError(f"cache must come from allocate_cache or wrap_cache, got {type(cache).__name__}")
        if cache.geometry != self._geometry:
            raise InputError(f"cache must be {self._geometry}, as this plan is, got {cache.geometry}")
        return self._executors.get(cache.traits) or self._add_executor(cache.traits)

    def _add_executor(self, traits: CacheTraits) -> Executor:
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise CaptureError("this plan has not yet chosen kernels for such a cache; wrap one before capture")
        decision = self._decide(traits)
        if decision.falls_back("scores") and not self._decision.falls_back("scores"):
            warnings.warn(
                "this wrapped cache needs the slow torch FP8 indexer, which turns plan.cudagraph off, because:\n"
                + decision.reasons("scores"),
                FallbackWarning,
                stacklevel=4,
            )
        executor = self._executor_class(decision, self.device, self._workspace, self._score_bytes)
        return self._executors.setdefault(traits, executor)

    def _decisions(self) -> list[Decision]:
        return [executor.kernels.decision for executor in list(self._executors.values())]

    def _count(self, name: str, tokens: int) -> int:
        if tokens > self.max_tokens:
            raise InputError(
                f"{name} has {tokens} tokens, and the plan was made for max_tokens={self.max_tokens}; "
                "split the batch, or plan for more"
            )
        return tokens

    def _check_batch(self, batch: Batch) -> int:
        if not isinstance(batch, Batch):
            raise InputError(f"batch must come from Batch.decode or Batch.ragged, got {type(batch).__name__}")
        table = batch.block_table
        if table.device != self.device:
            raise InputError(f"batch's block_table and seq_lens must be on {self.device}, got {table.device}")
        if table.shape[1] > self._max_pages:
            raise InputError(
                f"batch's block_table spans {table.shape[1] * self.page_size} positions, and the plan was made for "
                f"max_context={self.max_context}; pass block_table[:, :{self._max_pages}], or plan for more"
            )
        return self._count("batch", batch.num_tokens)

    def _check_index_query(self, index_q: Tensor, index_weights: Tensor, batch: Batch) -> None:
        spec, tokens = self.spec, self._check_batch(batch)
        expect("index_q", index_q, (tokens, spec.index_heads, spec.index_dim), INDEX_QUERY, self.device)
        expect("index_weights", index_weights, (tokens, spec.index_heads), INDEX_WEIGHTS, self.device)


def _kv_of(cache: Cache) -> Tensor:
    if cache.kv is None:
        raise InputError("cache has no kv part; pass one to wrap_cache")
    return cache.kv


def _index_of(cache: Cache) -> Tensor:
    if cache.index is None:
        raise InputError("cache has no index part; allocate or wrap it with one")
    return cache.index
