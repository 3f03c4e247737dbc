"""FlashInfer's two paged MQA kernels, which read our FP8 index as it is."""

import torch
from torch import Tensor

from mla_dispatch.backends.padding import vendor_module
from mla_dispatch.backends.paged_scores import Mqa, Paging
from mla_dispatch.backends.paging import Query
from mla_dispatch.ops.binding import Binding


class Sm100Mqa(Mqa):
    heads = (8, 16, 32, 64)
    pairs_tokens = False  # it takes the second of a pair to see exactly one key more
    least_length = 0

    def __init__(self, binding: Binding) -> None:
        self._module = vendor_module(binding)

    def schedule(self, lengths: Tensor, requests: Tensor | None) -> Tensor:
        return self._module.compute_paged_mqa_logits_schedule(lengths[:, 0])

    def paged(self, query: Query, index: Tensor, weights: Tensor, paging: Paging) -> Tensor:
        width = paging.table.shape[1] * index.shape[1]
        out = weights.new_empty((len(weights), self._module.padded_seq_len(width)))
        tensors = query[0].unsqueeze(1), index.unsqueeze(2), weights, paging.table, paging.lengths[:, 0]
        options = {"output_dtype": torch.float32, "schedule_meta": paging.schedule, "out": out}
        return self._module.fp8_paged_mqa_logits(*tensors, width, **options)


class Sm120Mqa(Mqa):
    """It makes its schedule inside every call."""

    def __init__(self, binding: Binding) -> None:
        self._logits = vendor_module(binding, ".sm120_paged_mqa_logits").fp8_paged_mqa_logits

    def paged(self, query: Query, index: Tensor, weights: Tensor, paging: Paging) -> Tensor:
        q, width = query[0].unflatten(0, paging.lengths.shape), paging.table.shape[1] * index.shape[1]
        return self._logits(q, index.unsqueeze(2), weights, paging.lengths, paging.table, None, width)
