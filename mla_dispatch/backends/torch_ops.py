"""The last resort: every op in plain torch, in bounded pieces, with no host sync on a GPU."""

from collections.abc import Callable, Iterator
from functools import wraps
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from mla_dispatch.arithmetic import ceil_div, pieces
from mla_dispatch.formats.index import quantize_index
from mla_dispatch.inputs.cache import MAX_SLOTS
from mla_dispatch.ops.attend import Attend, AttendArgs
from mla_dispatch.ops.binding import Binding
from mla_dispatch.ops.scores import Scores, ScoresArgs
from mla_dispatch.ops.top_k import TopK, TopKArgs
from mla_dispatch.ops.write import Write, WriteArgs

PIECE_VALUES = 1 << 24  # the largest fp32 temporary, 64 MiB

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _in_fp32(binding: Binding, kernel: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Keeps the caller's autocast and autograd out of a kernel."""

    @wraps(kernel)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with torch.no_grad(), torch.autocast(binding.device.type, enabled=False):
            return kernel(*args, **kwargs)

    return run


def _pieces(start: int, stop: int, values_each: int) -> Iterator[slice]:
    return pieces(start, stop, max(1, PIECE_VALUES // max(1, values_each)))


def _scatter(pages: Tensor, slots: Tensor, rows: Tensor) -> None:
    """Writes `rows` at `slots`, but for slots outside `pages`.

    Dropping those would need a sync. Each repeats a valid row's write instead, or, if there is none,
    writes slot 0's own bytes back.
    """
    page_size = pages.shape[1]
    valid = (slots >= 0) & (slots < len(pages) * page_size)
    source = torch.where(valid, torch.arange(len(slots), device=slots.device), valid.byte().argmax())
    any_valid = valid.any()
    targets = slots[source] * any_valid
    pages[targets // page_size, targets % page_size] = torch.where(any_valid, rows[source], pages[0, 0])


def write(binding: Binding) -> Write:
    problem = binding.problem
    kv_layout, index_layout = problem.kv_layout, problem.index_layout
    rope_width = (problem.row_bytes - kv_layout.rope_offset) // 2

    def run(args: WriteArgs) -> None:
        kv, index, latent, rope, index_key, slots = (
            args.kv,
            args.index,
            args.latent,
            args.rope,
            args.index_key,
            args.slots,
        )
        for tokens in _pieces(0, len(slots), problem.spec.head_dim):
            targets = slots[tokens].long()
            if kv is not None and latent is not None:
                tail = latent.new_zeros(len(targets), rope_width) if rope is None else rope[tokens]
                for region, rows in zip(kv_layout.regions(kv), kv_layout.encode(latent[tokens], tail), strict=True):
                    _scatter(region, targets, rows)
            if index is not None and index_key is not None:
                encoded = index_layout.encode(index_key[tokens])
                for region, rows in zip(index_layout.regions(index), encoded, strict=True):
                    _scatter(region, targets, rows)

    return torch.inference_mode()(_in_fp32(binding, run))  # an engine's cache may be an inference tensor


def quantize_query(q: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """An e4m3 indexer query, and the weights with its scales folded in."""
    if q.dtype == torch.float8_e4m3fn:
        return q, weights
    values, scales = quantize_index(q)
    return values, weights * scales


def scores(binding: Binding) -> Scores:
    layout = binding.problem.index_layout
    heads, page_size = binding.problem.spec.index_heads, layout.page_size

    def score_pages(index: Tensor, pages: Tensor, q: Tensor, weights: Tensor, out: Tensor) -> None:
        inside = (pages >= 0) & (pages < len(index))
        key_bytes, scale_bytes = layout.regions(index[pages * inside])
        keys = key_bytes.view(torch.float8_e4m3fn).float().flatten(0, 1)
        scales = scale_bytes.view(torch.float32).flatten()
        for tokens in _pieces(0, len(q), heads * max(len(keys), layout.dim)):
            queries, gains = quantize_query(q[tokens], weights[tokens])
            products = (queries.float() @ keys.T).relu_()
            out[tokens] = products.mul_(gains[..., None]).sum(1).mul_(scales)
        out.unflatten(1, (-1, page_size)).masked_fill_(~inside[:, None], -torch.inf)

    def run(args: ScoresArgs) -> Tensor:
        index, q, weights, batch, out = args.index, args.q, args.weights, args.batch, args.out
        table = batch.block_table
        if out is None:
            out = weights.new_empty(len(q), table.shape[1] * page_size)
        for request, first, end in batch.spans():
            used = table.shape[1]
            if not table.is_cuda:  # where reading a length costs no sync
                used = min(used, ceil_div(int(batch.seq_lens[request]), page_size))
            for pages in _pieces(0, used, page_size * max(heads, layout.dim)):
                columns = out[first:end, pages.start * page_size : pages.stop * page_size]
                score_pages(index, table[request, pages], q[first:end], weights[first:end], columns)
        return out

    return _in_fp32(binding, run)


def _ordered_keys(scores: Tensor) -> Tensor:
    """int32 keys in the scores' order, all above the least int32. Zeros tie, and NaN is the largest."""
    bits = (scores + 0.0).view(torch.int32)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).masked_fill_(scores.isnan(), 0x7FFFFFFF)


def top_k(binding: Binding) -> TopK:
    problem = binding.problem
    page_size = problem.page_size

    def run(args: TopKArgs) -> None:
        scores, batch, out = args.scores, args.batch, args.out
        width = min(scores.shape[1], batch.block_table.shape[1] * page_size)
        visible, requests = batch.visible(width)[:, None], batch.requests()[:, None]
        if not scores.is_cuda:
            width = int(visible.max())
        count = min(problem.spec.topk, width)
        positions = torch.arange(width, device=scores.device)
        out[:, count:] = -1
        for tokens in _pieces(0, len(scores), 2 * width):
            keys = _ordered_keys(scores[tokens, :width]).masked_fill_(positions >= visible[tokens], -(2**31))
            if problem.deterministic:
                keys = (keys.long() << 31) - positions
            best = keys.topk(count).indices
            slots = batch.block_table[requests[tokens], best // page_size].long() * page_size + best % page_size
            out[tokens, :count] = slots.where((best < visible[tokens]) & (slots >= 0) & (slots <= MAX_SLOTS), -1)

    return _in_fp32(binding, run)


def attend(binding: Binding) -> Attend:
    problem = binding.problem
    spec, layout, page_size = problem.spec, problem.kv_layout, problem.page_size

    def run(args: AttendArgs) -> tuple[Tensor, Tensor | None]:
        kv, q, slots, out = args.kv, args.q, args.slots, args.out
        if out is None:
            out = q.new_empty(len(q), spec.num_heads, spec.kv_lora_rank)
        lse = q.new_empty(len(q), spec.num_heads, dtype=torch.float32)
        for tokens in _pieces(0, len(q), spec.topk * (spec.head_dim + spec.num_heads)):
            skipped = (slots[tokens] < 0) | (slots[tokens] >= len(kv) * page_size)
            chosen = slots[tokens].masked_fill(skipped, 0)
            rows = (region[chosen // page_size, chosen % page_size] for region in layout.regions(kv))
            keys = layout.decode(*(part.masked_fill_(skipped[..., None], 0) for part in rows))
            logits = (q[tokens].float() @ keys.mT).mul_(spec.softmax_scale)
            logits.masked_fill_(skipped[:, None], -torch.inf)
            lse[tokens] = logits.logsumexp(-1)
            probabilities = logits.softmax(-1).masked_fill_(skipped[:, None], 0)
            out[tokens] = probabilities @ keys[..., : spec.kv_lora_rank]
        return out, lse if args.want_lse else None

    return _in_fp32(binding, run)
