"""vLLM's own way with long prompts on an FP8 cache: their keys go to bf16 once, and FlashMLA attends to those.

On SM90 with more than 64 heads, that beats converting each key whenever a token picks it.
"""

import os
from typing import NamedTuple

import torch
from torch import Tensor
from vllm import _custom_ops as ops
from vllm.platforms import current_platform
from vllm.v1.attention.ops import flashmla

from mla_dispatch.facts import FP8_DS_MLA
from mla_dispatch.matrix.options import Options
from mla_dispatch.probing.cards import ROUTE_AS
from mla_dispatch.runtime.plan import Plan

HEADS, HEAD_SIZE = 128, 576
LEAST_TOKENS = 1024
MOST_KEYS_FOR_A_TOKEN = 32  # so that they take a quarter of the queries' memory, and little time


class Prompts(NamedTuple):
    first_token: int
    table: Tensor


def suits(plan: Plan) -> bool:
    spec = plan.spec
    shaped = (plan.cache_format, spec.num_heads, spec.head_dim, spec.sinks) == (FP8_DS_MLA, HEADS, HEAD_SIZE, False)
    allowed = "flashmla" not in Options.from_arguments().disabled and not os.environ.get(ROUTE_AS)
    built, _ = flashmla.is_flashmla_sparse_supported()
    return shaped and allowed and built and current_platform.is_device_capability(90)


def worth_converting(
    table: Tensor, seq_lens: Tensor, page_size: int, query_lens: list[int], decodes: int
) -> Prompts | None:
    tokens, table = sum(query_lens[decodes:]), table[decodes:]
    if tokens < LEAST_TOKENS or table.numel() * page_size > MOST_KEYS_FOR_A_TOKEN * tokens:
        return None
    starts = torch.arange(0, table.shape[1] * page_size, page_size, device=table.device)
    held = starts < seq_lens[decodes : len(query_lens), None]  # later entries are stale, and page 0 is vLLM's spare
    return Prompts(sum(query_lens[:decodes]), table * held)


def attend(pool: Tensor, table: Tensor, q: tuple[Tensor, Tensor], slots: Tensor, scale: float, out: Tensor) -> None:
    """Every page of `table` is converted, as if all were one request's."""
    pages, (count, page_size) = table.view(1, -1), pool.shape[:2]
    keys, joined = out.new_empty((pages.numel() * page_size, HEAD_SIZE)), out.new_empty((len(out), HEADS, HEAD_SIZE))
    ops.cp_gather_and_upconvert_fp8_kv_cache(pool, keys, pages, pages.new_zeros(1), 1)
    ops.concat_mla_q(*q, joined)
    row_of = slots.new_full((count + 1, page_size), -1)  # the last page is for the slot -1
    row_of[pages[0]] = torch.arange(len(keys), dtype=slots.dtype, device=slots.device).view(-1, page_size)
    rows, picked = row_of.flatten()[slots], (slots >= 0).sum(1, dtype=torch.int32)
    flashmla.flash_mla_sparse_fwd(joined, keys[:, None], rows[:, None], scale, topk_length=picked, out=out)
