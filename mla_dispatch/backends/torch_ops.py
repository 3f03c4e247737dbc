"""The last resort: every op in plain torch, in bounded pieces, with no host sync on a GPU.

A product's bits depend on its shape, so under `batch_invariant` every piece is one token, and of one shape.
"""

from collections.abc import Callable, Iterator
from functools import wraps
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from mla_dispatch.arithmetic import ceil_div, pieces
from mla_dispatch.formats.index import quantize_index
from mla_dispatch.ops.attend import Attend, AttendArgs
from mla_dispatch.ops.binding import Binding
from mla_dispatch.ops.glue import ordered_keys, scatter, slots_of_rows
from mla_dispatch.ops.scores import Scores, ScoresArgs, width_of
from mla_dispatch.ops.top_k import TopK, TopKArgs
from mla_dispatch.ops.write import Write, WriteArgs

PIECE_VALUES = 1 << 24  # the largest fp32 temporary, 64 MiB
INVARIANT_KEYS = 1024  # in a piece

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
                    scatter(region, targets, rows)
            if index is not None and index_key is not None:
                encoded, group = index_layout.encode(index_key[tokens]), args.slots_per_key
                targets = (targets // group).where(targets % group == group - 1, -1)
                for region, rows in zip(index_layout.regions(index), encoded, strict=True):
                    scatter(region, targets, rows)

    return torch.inference_mode()(_in_fp32(binding, run))  # an engine's cache may be an inference tensor


def quantize_query(q: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """An e4m3 indexer query, and the weights with its scales folded in."""
    if q.dtype == torch.float8_e4m3fn:
        return q, weights
    values, scales = quantize_index(q)
    return values, weights * scales


def scores(binding: Binding) -> Scores:
    problem = binding.problem
    layout, heads, invariant = problem.index_layout, problem.spec.index_heads, problem.batch_invariant
    page_size = layout.page_size
    step = max(1, (INVARIANT_KEYS if invariant else PIECE_VALUES // max(heads, layout.dim)) // page_size)

    def score(keys: Tensor, scales: Tensor, q: Tensor, weights: Tensor) -> Tensor:
        """Keys [n, dim] that all the tokens share, or [T, n, dim]."""
        queries, gains = quantize_query(q, weights)
        return (queries.float() @ keys.mT).relu_().mul_(gains[..., None]).sum(1).mul_(scales)

    def score_pages(index: Tensor, pages: Tensor, q: Tensor, weights: Tensor, out: Tensor) -> None:
        inside = (pages >= 0) & (pages < len(index))
        chosen = pad(pages * inside, (0, step - len(pages) if invariant else 0))
        keys, scales = (part.flatten(0, 1) for part in _decoded(*layout.regions(index[chosen])))
        for tokens in _pieces(0, len(q), PIECE_VALUES if invariant else heads * max(len(keys), layout.dim)):
            out[tokens] = score(keys, scales, q[tokens], weights[tokens])[:, : out.shape[1]]
        out.unflatten(1, (-1, page_size)).masked_fill_(~inside[:, None], -torch.inf)

    def score_candidates(args: ScoresArgs, candidates: Tensor, out: Tensor) -> None:
        batch, index, size = args.batch, args.index, problem.spec.candidate_block_size
        visible, requests = batch.visible(width_of(problem, batch), problem.visibility), batch.requests()
        for tokens in _pieces(0, len(out), PIECE_VALUES if invariant else out.shape[1] * max(heads, layout.dim)):
            entries = (candidates[tokens, :, None].long() * size + torch.arange(size, device=out.device)).flatten(1)
            slots = slots_of_rows(
                batch, requests[tokens], entries.where(entries < visible[tokens, None], -1), page_size
            )
            skipped = (slots < 0) | (slots >= len(index) * page_size)
            slots.masked_fill_(skipped, 0)
            keys = _decoded(*(region[slots // page_size, slots % page_size] for region in layout.regions(index)))
            out[tokens] = score(*keys, args.q[tokens], args.weights[tokens]).masked_fill_(skipped, -torch.inf)

    def run(args: ScoresArgs) -> Tensor:
        index, q, weights, batch, out = args.index, args.q, args.weights, args.batch, args.out
        table = batch.block_table
        if out is None:
            out = weights.new_empty(
                len(q), width_of(problem, batch) if args.candidates is None else problem.candidate_columns
            )
        if args.candidates is not None:
            score_candidates(args, args.candidates, out)
            return out
        for request, first, end in batch.spans():
            used = table.shape[1]
            if not table.is_cuda:  # where reading a length costs no sync
                used = min(used, ceil_div(int(problem.visibility.count(batch.seq_lens[request])), page_size))
            for pages in pieces(0, used, step):
                columns = out[first:end, pages.start * page_size : pages.stop * page_size]
                score_pages(index, table[request, pages], q[first:end], weights[first:end], columns)
        return out

    return _in_fp32(binding, run)


def _decoded(key_bytes: Tensor, scale_bytes: Tensor) -> tuple[Tensor, Tensor]:
    return key_bytes.view(torch.float8_e4m3fn).float(), scale_bytes.view(torch.float32).squeeze(-1)


def top_k(binding: Binding) -> TopK:
    problem = binding.problem
    page_size, picking = problem.page_size, problem.picking

    def with_groups(picked: Tensor, visible: Tensor, seen: Tensor) -> Tensor:
        """Each pick's tokens, then the tail."""
        group, columns = picking.group, torch.arange(picking.width, device=picked.device)
        members = pad(picked, (0, 1)).gather(1, (columns // group).clamp(max=picked.shape[1]).expand(len(picked), -1))
        past = columns - visible.clamp(max=picking.count) * group
        tail = visible * group + past
        tail = tail.where((tail < seen) & (past < group - 1 + picking.visibility.lag), -1)
        return torch.where(past < 0, members * group + columns % group, tail)

    def run(args: TopKArgs) -> None:
        scores, batch, span = args.scores, args.batch, args.batch.block_table.shape[1] * page_size
        seen, requests = batch.capped(batch.tokens_seen())[:, None], batch.requests()
        if picking.group > 1:
            seen = seen.clamp(max=span)
        width = min(scores.shape[1], span // picking.group)
        visible = picking.visibility.count(seen).clamp(max=width)
        if not scores.is_cuda:
            width = int(visible.max())
        count, columns = min(picking.count, width), torch.arange(width, device=scores.device)
        for tokens in _pieces(0, len(scores), 4 * max(width, picking.width)):
            keys, ends = ordered_keys(scores[tokens, :width]).long(), visible[tokens]
            keys.masked_fill_((columns < picking.first) | (columns >= ends - picking.last), 2**31)
            best = ((keys.masked_fill_(columns >= ends, -(2**31)) << 31) - columns).topk(count).indices
            if picking.group > 1:
                positions = with_groups(best, ends, seen[tokens])
            else:
                positions = pad(best.where(best < ends, -1), (0, picking.width - count), value=-1)
            args.out[tokens] = slots_of_rows(batch, requests[tokens], positions, page_size)
            if args.positions is not None:
                args.positions[tokens] = positions

    return _in_fp32(binding, run)


def attend(binding: Binding) -> Attend:
    problem = binding.problem
    spec, layout = problem.spec, problem.kv_layout

    def gather(kv: Tensor, slots: Tensor, planned: int) -> tuple[Tensor, Tensor]:
        if problem.batch_invariant:
            slots = pad(slots, (0, planned - slots.shape[1]), value=-1)
        page_size = kv.shape[1]
        skipped = (slots < 0) | (slots >= len(kv) * page_size)
        chosen = slots.masked_fill(skipped, 0)
        rows = (region[chosen // page_size, chosen % page_size] for region in layout.regions(kv))
        return layout.decode(*(part.masked_fill_(skipped[..., None], 0) for part in rows)), skipped

    def run(args: AttendArgs) -> tuple[Tensor, Tensor | None]:
        q, out = args.q, args.out
        if out is None:
            out = q.new_empty(len(q), spec.num_heads, spec.value_dim)
        lse = q.new_empty(len(q), spec.num_heads, dtype=torch.float32)
        values_each = (spec.slot_width + problem.window) * (spec.head_dim + spec.num_heads)
        for tokens in _pieces(0, len(q), PIECE_VALUES if problem.batch_invariant else values_each):
            keys, skipped = gather(args.kv, args.slots[tokens], spec.slot_width)
            if args.window_kv is not None and args.window_slots is not None:
                near = gather(args.window_kv, args.window_slots[tokens], problem.window)
                keys, skipped = torch.cat([keys, near[0]], 1), torch.cat([skipped, near[1]], 1)
            logits = (q[tokens].float() @ keys.mT).mul_(spec.softmax_scale)
            logits.masked_fill_(skipped[:, None], -torch.inf)
            lse[tokens] = total = logits.logsumexp(-1)
            probabilities = logits.softmax(-1)
            if args.sink is not None:
                probabilities *= (total - args.sink).sigmoid()[..., None]
            out[tokens] = probabilities.masked_fill_(skipped[:, None], 0) @ keys[..., : spec.value_dim]
        return out, lse if args.want_lse else None

    return _in_fp32(binding, run)
