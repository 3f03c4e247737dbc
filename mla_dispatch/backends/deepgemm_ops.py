"""The indexer's scores on DeepGEMM: its paged kernel for a few tokens of a request, its ragged kernel for many."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mla_dispatch.arithmetic import pieces
from mla_dispatch.backends import torch_ops
from mla_dispatch.backends.deepgemm_api import DeepGemm, Query
from mla_dispatch.backends.padding import pad_heads
from mla_dispatch.backends.per_step import per_step
from mla_dispatch.facts import INDEX_FP4
from mla_dispatch.formats.index import quantize_index_fp4
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.ops.binding import Binding
from mla_dispatch.ops.scores import Scores, ScoresArgs

HEADS = (32, 64)  # what every build takes on every GPU
# The ragged kernel spreads tokens over SMs, never keys, and needs the request's keys gathered first.
RAGGED_TOKENS = 48
# The scheduler is compiled for each multiple of 32 rows. Ours are padded to one of these, so it is compiled twice.
SCHEDULE_ROWS = (32, 1024)


class _Paging(NamedTuple):
    """What the paged kernel needs that is the same in every layer."""

    lengths: Tensor
    table: Tensor
    schedule: Tensor
    requests: Tensor | None


def scores(binding: Binding) -> Scores:
    return _Scorer(binding).run


class _Scorer:
    def __init__(self, binding: Binding) -> None:
        self._api = DeepGemm(binding)
        self._layout = binding.problem.index_layout
        self._fp4 = binding.problem.index_format == INDEX_FP4
        self._quantize = _quantize_fp4 if self._fp4 else _fp8_quantizer(binding)
        self._name = binding.library and binding.library.module

    def run(self, args: ScoresArgs) -> Tensor:
        index, batch, out = args.index, args.batch, args.out
        (values, scales), weights = self._quantize(args.q, args.weights)
        values, weights = pad_heads(values, HEADS), pad_heads(weights, HEADS)
        scales = None if scales is None else pad_heads(scales, HEADS)
        parts = list(self._parts(batch))
        if len(parts) == 1:
            return self._score(index, (values, scales), weights, batch, *parts[0])
        if out is None:
            out = weights.new_empty((batch.num_tokens, self._width(batch)))
        for tokens, request in parts:
            query = values[tokens], None if scales is None else scales[tokens]
            out[tokens] = self._score(index, query, weights[tokens], batch, tokens, request)
        return out

    def _parts(self, batch: Batch) -> Iterator[tuple[slice, int | None]]:
        """Runs of tokens: with their one request for the ragged kernel, or with None for the paged one."""
        done = 0
        if self._api.has_ragged and not 0 < batch.next_n < RAGGED_TOKENS:
            for request, first, end in batch.spans():
                if end - first >= RAGGED_TOKENS:
                    yield from ((tokens, None) for tokens in pieces(done, first, SCHEDULE_ROWS[-1]))
                    yield slice(first, end), request
                    done = end
        yield from ((tokens, None) for tokens in pieces(done, batch.num_tokens, SCHEDULE_ROWS[-1]))

    def _score(
        self, index: Tensor, query: Query, weights: Tensor, batch: Batch, tokens: slice, request: int | None
    ) -> Tensor:
        if request is None:
            key = (self._name, self._layout, tokens.start, tokens.stop, self._api.sm_count())
            return self._api.paged(
                query, index, weights, *per_step(batch, index, key, lambda: self._page(batch, tokens))
            )
        width = self._width(batch)
        ends = per_step(batch, index, ("deepgemm ends", width), lambda: batch.visible(width).clamp_(min=1))
        return self._api.ragged(query, *self._gather(index, batch.block_table[request]), weights, ends[tokens])

    def _page(self, batch: Batch, tokens: slice) -> _Paging:
        api, count = self._api, tokens.stop - tokens.start
        # A row of the kernel is one token, or two that share their keys. Longer requests take several rows.
        per_row = 2 if batch.next_n and batch.next_n % 2 == 0 and not api.wants_requests else 1
        rows = count // per_row
        if batch.next_n == per_row and not api.wants_requests:
            chosen = slice(tokens.start // per_row, tokens.stop // per_row)
            requests, seq_lens, table = None, batch.seq_lens[chosen], batch.block_table[chosen]
        else:
            requests = batch.requests()[tokens][::per_row].contiguous()
            seq_lens, table = batch.seq_lens.index_select(0, requests), batch.block_table.index_select(0, requests)
        if table.stride(1) != 1:
            table = table.clone(memory_format=torch.contiguous_format)
        padded = SCHEDULE_ROWS[-1] if api.schedules_by_row and rows > SCHEDULE_ROWS[0] else rows
        lengths = (seq_lens.new_zeros if padded > rows else seq_lens.new_empty)((padded, per_row))
        # Every token is scored to its request's end, and top_k ignores the rest. A padding row scores one key,
        # as the schedulers mishandle empty ones; its page may be garbage, since TMA reads zeros out of bounds.
        torch.clamp(seq_lens[:, None].expand(rows, per_row), 1, self._width(batch), out=lengths[:rows])
        requests = requests if api.wants_requests else None
        schedule = api.schedule(lengths, requests)
        if padded > rows:
            schedule[:, 0].clamp_(max=rows)  # the end of the work is the first row that we added
        return _Paging(lengths[:rows], table, schedule, requests)

    def _gather(self, index: Tensor, pages: Tensor) -> tuple[Tensor, Tensor]:
        """One request's keys and scales, contiguous. Its length is on the device, so this takes the table's width."""
        layout, pages = self._layout, pages.clamp(0, len(index) - 1)
        words, split = index.flatten(1).view(torch.int64), layout.scale_offset // 8
        keys = words[:, :split].index_select(0, pages).view(torch.int8 if self._fp4 else torch.float8_e4m3fn)
        scales = words[:, split:].index_select(0, pages).view(torch.int32 if self._fp4 else torch.float32)
        return keys.view(-1, layout.key_bytes), scales.view(-1)

    def _width(self, batch: Batch) -> int:
        return batch.block_table.shape[1] * self._layout.page_size


def _fp8_quantizer(binding: Binding) -> Callable[[Tensor, Tensor], tuple[Query, Tensor]]:
    quantize: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] = torch_ops.quantize_query
    if binding.use_triton:
        from mla_dispatch.kernels.triton.scores import query_quantizer

        quantize = query_quantizer(binding)

    def run(q: Tensor, weights: Tensor) -> tuple[Query, Tensor]:
        values, weights = quantize(q.detach(), weights.detach())
        return (values, None), weights

    return run


def _quantize_fp4(q: Tensor, weights: Tensor) -> tuple[Query, Tensor]:
    values, scales = quantize_index_fp4(q.detach())
    return (values.view(torch.int8), scales.view(torch.int32).squeeze(-1)), weights.detach()
