"""What goes before a vendor's MQA kernel, in torch. A subclass has each step as one Triton launch."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from mla_dispatch.arithmetic import round_up
from mla_dispatch.backends import torch_ops
from mla_dispatch.facts import INDEX_FP4
from mla_dispatch.formats.base import VECTOR_BYTES
from mla_dispatch.formats.index import quantize_index_fp4
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.ops.binding import Binding
from mla_dispatch.ops.scores import width_of
from mla_dispatch.problem import Problem

Query = tuple[Tensor, Tensor | None]  # e4m3 values; or packed e2m1 values, and four ue8m0 scales in each int32


class Pager:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.fp4 = problem, problem.index_format == INDEX_FP4

    def quantize(self, q: Tensor, weights: Tensor, heads: int) -> tuple[Query, Tensor]:
        """The query in the cache's format and its weights, with zero heads added."""
        if missing := heads - q.shape[1]:
            q, weights = pad(q.view(torch.uint8), (0, 0, 0, missing)).view(q.dtype), pad(weights, (0, missing))
        if self.fp4:
            values, scales = quantize_index_fp4(q)
            return (values.view(torch.int8), scales.view(torch.int32).squeeze(-1)), weights
        values, weights = torch_ops.quantize_query(q, weights)
        return (values, None), weights

    def rows(self, batch: Batch, tokens: slice, per_row: int, padded: int, least: int) -> tuple[Tensor, Tensor, Tensor]:
        """For each `per_row` tokens: lengths [padded, per_row], which are 0 in the padding, pages, and the request.

        Every token is scored to its request's end, and top_k ignores the rest.
        """
        rows, table = (tokens.stop - tokens.start) // per_row, batch.block_table
        lengths, requests = table.new_empty((padded, per_row)), table.new_empty(rows)
        copies = batch.next_n != per_row or table.stride(1) != 1
        table = table.new_empty((rows, table.shape[1])) if copies else table[tokens.start // per_row :][:rows]
        self._fill_rows(batch, tokens, least, lengths, table if copies else None, requests)
        return lengths, table, requests

    def gather(self, index: Tensor, batch: Batch, request: int, tokens: slice) -> tuple[Tensor, Tensor, Tensor]:
        """One request's keys and scales, contiguous, and its tokens' first and end keys [2, tokens].

        Its length is on the device, so there is room for the table's whole width.
        """
        width, count = width_of(self.problem, batch), tokens.stop - tokens.start
        keys, scales = (index.new_empty((width, size)) for size in self.problem.index_layout.region_bytes)
        bounds = batch.seq_lens.new_empty((2, round_up(count, VECTOR_BYTES // 4)))[:, :count]
        self._fill_gathered(index, batch, request, tokens, keys, scales, bounds)
        key_type, scale_type = (torch.int8, torch.int32) if self.fp4 else (torch.float8_e4m3fn, torch.float32)
        return keys.view(key_type), scales.view(scale_type).view(-1), bounds

    def _fill_rows(
        self, batch: Batch, tokens: slice, least: int, lengths: Tensor, table: Tensor | None, requests: Tensor
    ) -> None:
        requests.copy_(batch.requests()[tokens][:: lengths.shape[1]])
        keys = self.problem.visibility.count(batch.seq_lens[requests]).clamp(least, width_of(self.problem, batch))
        lengths.copy_(pad(keys, (0, len(lengths) - len(keys)))[:, None])
        if table is not None:
            table.copy_(batch.block_table[requests])

    def _fill_gathered(
        self, index: Tensor, batch: Batch, request: int, tokens: slice, keys: Tensor, scales: Tensor, bounds: Tensor
    ) -> None:
        pages = index[batch.block_table[request].clamp(0, len(index) - 1)]
        for out, region in zip((keys, scales), self.problem.index_layout.regions(pages), strict=True):
            out.view(region.shape).copy_(region)
        bounds[0], bounds[1] = 0, batch.visible(len(keys), self.problem.visibility)[tokens].clamp(min=1)


def pager_for(binding: Binding) -> Pager:
    if not binding.use_triton:
        return Pager(binding.problem)
    from mla_dispatch.backends.triton_twins import TritonPager

    return TritonPager(binding.problem, binding.device)
