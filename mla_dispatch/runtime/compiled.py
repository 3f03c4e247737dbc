"""A plan's ops under torch.compile. Each becomes one opaque node, which calls the plan eagerly when it runs.

Nodes take only tensors and plain values, so a plan travels as a number, and a Cache or a Batch in parts.
Output sizes are arguments too: a cached graph must not depend on which plan had that number.
Plans ask `is_dynamo_compiling`, since `is_compiling` is also true in one thread while another compiles.
"""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from mla_dispatch.errors import InputError
from mla_dispatch.inputs.arguments import expect
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.inputs.cache import Cache
from mla_dispatch.problem import CacheTraits

_plans: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count(2)  # torch.compile specializes on 0 and 1


class TracedOps:
    """What torch.compile traces in place of a plan's ops."""

    def __init__(self, plan: Any) -> None:
        self._number = next(_numbers)
        self._topk, self._latent_dim, self._page_size = plan.spec.topk, plan.spec.kv_lora_rank, plan.page_size
        _plans[self._number] = plan

    def write(
        self, cache: Cache, latent: Tensor | None, rope: Tensor | None, index_key: Tensor | None, slots: Tensor
    ) -> None:
        values = [None if tensor is None else tensor.detach() for tensor in (latent, rope, index_key)]
        _write(self._number, _describe(cache), cache.kv, cache.index, *values, slots)

    def scores(self, cache: Cache, q: Tensor, weights: Tensor, batch: Batch, out: Tensor | None) -> Tensor:
        width = batch.block_table.shape[1] * self._page_size
        return _deliver(_scores(self._number, width, *_indexer_parts(cache, q, weights, batch)), out)

    def top_k(self, scores: Tensor, batch: Batch, out: Tensor | None) -> Tensor:
        return _deliver(_top_k(self._number, self._topk, scores.detach(), *_batch_parts(batch)), out)

    def select(self, cache: Cache, q: Tensor, weights: Tensor, batch: Batch, out: Tensor | None) -> Tensor:
        return _deliver(_select(self._number, self._topk, *_indexer_parts(cache, q, weights, batch)), out)

    def attend(self, cache: Cache, q: Tensor, slots: Tensor, return_lse: bool, out: Any) -> Any:
        result, lse = _attend(self._number, self._latent_dim, _describe(cache), cache.kv, q.detach(), slots, return_lse)
        if not return_lse:
            return _deliver(result, out)
        out, lse_out = out if isinstance(out, tuple) else (out, None)
        return _deliver(result, out), _deliver(lse, lse_out)


def _deliver(result: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return result
    expect("out", out, tuple(result.shape), (result.dtype,), result.device)
    return out.copy_(result)


def _describe(cache: Cache) -> str:
    traits = cache.traits
    return f"{cache.geometry}|{traits.scales}|{traits.strided_pages}|{traits.padded_rows}"


def _cache(description: str, kv: Tensor | None, index: Tensor | None) -> Cache:
    if kv is None and index is None:
        raise InputError("cache lacks the part that this op reads; allocate or wrap it with one")
    fields: list[Any] = description.split("|")
    geometry, scales, strided, padded = fields
    return Cache(kv, index, CacheTraits(scales, strided == "True", padded == "True"), geometry)


def _batch_parts(batch: Batch) -> tuple[Any, ...]:
    host_map = None if batch.host_map is None else torch.from_numpy(batch.host_map)
    return batch.block_table, batch.seq_lens, batch.next_n, host_map, batch.token_map


def _indexer_parts(cache: Cache, q: Tensor, weights: Tensor, batch: Batch) -> tuple[Any, ...]:
    return _describe(cache), cache.index, q.detach(), weights.detach(), *_batch_parts(batch)


def _batch(table: Tensor, lengths: Tensor, next_n: int, host_map: Tensor | None, token_map: Tensor | None) -> Batch:
    if host_map is None:
        return Batch.decode(table, lengths, next_n)
    return Batch(table, lengths, host_map.shape[1], 0, (), host_map.numpy(), token_map)


def _run_write(plan: int, description: str, kv: Tensor | None, index: Tensor | None, *arguments: Any) -> None:
    _plans[plan].write(_cache(description, kv, index), *arguments)


def _run_scores(plan: int, _: int, description: str, index: Tensor, q: Tensor, weights: Tensor, *batch: Any) -> Tensor:
    scores = _plans[plan].scores(_cache(description, None, index), q, weights, _batch(*batch))
    return scores.contiguous()


def _run_top_k(plan: int, _: int, scores: Tensor, *batch: Any) -> Tensor:
    return _plans[plan].top_k(scores, _batch(*batch))


def _run_select(plan: int, _: int, description: str, index: Tensor, q: Tensor, weights: Tensor, *batch: Any) -> Tensor:
    return _plans[plan].select(_cache(description, None, index), q, weights, _batch(*batch))


def _run_attend(
    plan: int, _: int, description: str, kv: Tensor, q: Tensor, slots: Tensor, return_lse: bool
) -> tuple[Tensor, Tensor]:
    result = _plans[plan].attend(_cache(description, kv, None), q, slots, return_lse=return_lse)
    out, lse = result if return_lse else (result, q.new_empty(0, dtype=torch.float32))
    return out.contiguous(), lse.contiguous()


def _attend_shapes(
    _: int, width: int, description: str, kv: Tensor, q: Tensor, slots: Tensor, return_lse: bool
) -> tuple[Tensor, Tensor]:
    return q.new_empty((*q.shape[:2], width)), q.new_empty(q.shape[:2] if return_lse else (0,), dtype=torch.float32)


def _define(name: str, schema: str, run: Any, shapes: Any, mutated: tuple[str, ...] = ()) -> Any:
    op = custom_op(f"mla_dispatch::{name}", run, mutates_args=mutated, schema=schema)
    op.register_fake(shapes)
    return op


def _row_per_token(dtype: torch.dtype, argument: int) -> Any:
    return lambda _, width, *rest: rest[argument].new_empty((rest[argument].shape[0], width), dtype=dtype)


_BATCH = "Tensor block_table, Tensor seq_lens, SymInt next_n, Tensor? host_map, Tensor? token_map"
_INDEXER = f"(SymInt plan, SymInt width, str cache, Tensor? index, Tensor q, Tensor weights, {_BATCH}) -> Tensor"

_write = _define(
    "write",
    "(SymInt plan, str cache, Tensor(a!)? kv, Tensor(b!)? index, Tensor? latent, Tensor? rope, Tensor? index_key, "
    "Tensor slots) -> ()",
    _run_write,
    lambda *_: None,
    mutated=("kv", "index"),
)
_scores = _define("scores", _INDEXER, _run_scores, _row_per_token(torch.float32, 2))
_select = _define("select", _INDEXER, _run_select, _row_per_token(torch.int32, 2))
_top_k = _define(
    "top_k",
    f"(SymInt plan, SymInt width, Tensor scores, {_BATCH}) -> Tensor",
    _run_top_k,
    _row_per_token(torch.int32, 0),
)
_attend = _define(
    "attend",
    "(SymInt plan, SymInt width, str cache, Tensor? kv, Tensor q, Tensor slots, bool return_lse) -> (Tensor, Tensor)",
    _run_attend,
    _attend_shapes,
)
