"""From one of SGLang's runners to plans, and from its tensors to caches and batches."""

import logging
from typing import Any

import torch
from sglang.srt.runtime_context import get_exec, get_schedule, get_spec, max_prefill_buffer_tokens
from torch import Tensor

from mla_dispatch.arithmetic import round_up
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.inputs.cache import Cache
from mla_dispatch.integrations.common.plans import shared_plan
from mla_dispatch.runtime.plan import Plan
from mla_dispatch.spec import ModelSpec

PADDING = 256  # a step's tokens are padded to a multiple of its ranks, or to a graph's size

logger = logging.getLogger("sglang.mla_dispatch")


class Pools:
    """A plan, and SGLang's tensors as its caches. SGLang's writers fill them, and do not round scales."""

    def __init__(
        self, runner: Any, spec: ModelSpec, kv_cache_dtype: str, page_size: int, beside: Plan | None = None
    ) -> None:
        drafts, row_width = get_spec().speculative_num_draft_tokens or 1, runner.req_to_token_pool.row_width
        prompt = max_prefill_buffer_tokens() or max(row_width, get_schedule().max_prefill_tokens)
        prompt = max([prompt, *(get_exec().graph.cuda_graph_config.prefill.bs or ())])  # captured even if above a chunk

        def prepare(plan: Plan) -> None:  # all of this must precede a capture
            plan.wrap_cache(plan.allocate_cache(2).kv, None)
            plan.warmup(max_next_n=drafts)
            logger.info("mla-dispatch chose:\n%s", plan.explain())

        self.plan = shared_plan(
            spec,
            kv_cache_dtype,
            prepare,
            device=torch.device(runner.device),
            page_size=page_size,
            max_tokens=round_up(prompt + runner.req_to_token_pool.size * drafts, PADDING),
            max_context=round_up(row_width, PADDING),
            batch_invariant=get_exec().deterministic.enable_deterministic_inference,
            share_workspace=beside,
        )
        self._caches: dict[tuple[int, torch.Size], Cache] = {}

    def kv(self, pool: Tensor) -> Cache:
        return self._wrapped(pool, pool, None)

    def index(self, pool: Tensor) -> Cache:
        return self._wrapped(pool, None, pool)

    def _wrapped(self, pool: Tensor, kv: Tensor | None, index: Tensor | None) -> Cache:
        key = pool.data_ptr(), pool.shape
        if key not in self._caches:
            self._caches[key] = self.plan.wrap_cache(kv, index)
        return self._caches[key]


def batch_of_rows(table: Tensor, lengths: Tensor, mode: Any) -> Batch:
    """From a table row and a length for each token. These are views, so a graph reads each later step from them."""
    drafts = get_spec().speculative_num_draft_tokens if mode.is_target_verify() else 1
    each = 1 if len(lengths) % drafts else drafts  # a request's drafts then read its keys once
    return Batch.decode(table[: len(lengths) : each], lengths[each - 1 :: each], each)


def with_rows(slots: Tensor, rows: int) -> Tensor:
    """Tokens that only pad a step attend to nothing."""
    if len(slots) < rows:
        return torch.nn.functional.pad(slots, (0, 0, 0, rows - len(slots)), value=-1)
    return slots if len(slots) == rows else slots[:rows]
