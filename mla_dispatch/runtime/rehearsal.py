"""Warm-up for kernels with the feature `by_shape`, which prepare themselves anew for each token count and cache."""

import itertools
from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from mla_dispatch.arithmetic import round_up
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.inputs.cache import Cache
from mla_dispatch.ops.attend import REHEARSED_TOKENS, AttendArgs
from mla_dispatch.ops.scores import SCHEDULE_ROWS, ScoresArgs
from mla_dispatch.problem import CacheTraits
from mla_dispatch.runtime.executor import Executor


class Rehearsal:
    """Attends on the caller's own pools, to no slot. Once it has run, it also takes each pool that is added."""

    def __init__(self) -> None:
        self.has_run = False
        self._pools: WeakKeyDictionary[Cache, CacheTraits] = WeakKeyDictionary()
        self._done: set[object] = set()

    def add(self, cache: Cache, traits: CacheTraits) -> None:
        self._pools[cache] = traits

    def run(self, executor_of: Callable[[CacheTraits], Executor]) -> None:
        self.has_run, pools = True, [(cache.kv, traits) for cache, traits in list(self._pools.items())]
        kinds = {(kv.shape, kv.stride(), traits): (kv, traits) for kv, traits in pools if kv is not None}
        windows = [*kinds] if executor_of(CacheTraits()).problem.window else []
        for far, near in itertools.product(kinds, [None, *windows]):
            (kv, traits), window = kinds[far], None if near is None else kinds[near]
            if (far, near) not in self._done and (window is None or window[0].shape[2] == kv.shape[2]):
                executor = executor_of(traits if window is None else traits.with_window(window[1]))
                _attend(executor, kv, None if window is None else window[0])
                self._done.add((far, near))


def rehearse_scores(executor: Executor, index: Tensor) -> None:
    """A scheduler is compiled for each multiple of 32 rows."""
    spec, (step, most) = executor.problem.spec, SCHEDULE_ROWS
    for end in range(step, min(round_up(executor.problem.max_tokens, step), most) + 1, step):
        if _goes_by_shape(executor, "scores", tokens := min(end, executor.problem.max_tokens)):
            table = index.new_zeros((tokens, 1), dtype=torch.int32)
            q = index.new_zeros((tokens, spec.index_heads, spec.index_dim), dtype=torch.bfloat16)
            executor.scores(ScoresArgs(index, q, q[..., 0].float().contiguous(), Batch.decode(table, table[:, 0] + 1)))


def _attend(executor: Executor, kv: Tensor, window: Tensor | None) -> None:
    spec, most = executor.problem.spec, min(executor.problem.max_tokens, REHEARSED_TOKENS)
    if not (counts := [tokens for tokens in range(1, most + 1) if _goes_by_shape(executor, "attend", tokens)]):
        return
    q = kv.new_zeros((most, spec.num_heads, spec.head_dim), dtype=torch.bfloat16)
    slots = kv.new_full((most, 1), -1, dtype=torch.int32)
    sinks = [None, *[kv.new_zeros(spec.num_heads, dtype=torch.float32)] * spec.sinks]
    for tokens, sink in itertools.product(counts, sinks):
        near = None if window is None else slots[:tokens]
        Executor.attend(executor, AttendArgs(kv, q[:tokens], slots[:tokens], None, False, None, sink, window, near))


def _goes_by_shape(executor: Executor, route: str, tokens: int) -> bool:
    bands = executor.decision.routes[route]
    return "by_shape" in next((b for b in bands[:-1] if tokens <= (b.max_tokens or 0)), bands[-1]).rule.features
