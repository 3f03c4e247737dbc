"""The vendors' scores and top-k."""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mla_dispatch.arithmetic import ceil_div
from mla_dispatch.bench.peers.libraries import HOPPER, BareKernel, Libraries, Part
from mla_dispatch.bench.workloads.base import Workload
from mla_dispatch.bench.workloads.select import Scores

HOPPER_NEXT_N = 2  # the most that DeepGEMM takes there
SGLANG_TOP_K, DEEP_SELECT = ".dsv4.topk", ".deep_select"


def scorers(libraries: Libraries, work: Scores, flat: bool = False) -> Iterator[Part]:
    """With `flat`, only one whose rows a top-k can take as they are."""
    if not libraries.has("deepgemm"):
        return
    if work.ragged:
        yield Part("deepgemm", partial(_ragged_scores, libraries, work))
    elif libraries.sm != HOPPER or work.new_tokens <= HOPPER_NEXT_N:
        yield Part("deepgemm", partial(_paged_scores, libraries, work, work.new_tokens))
    else:

        def unpad(scores: Tensor) -> Tensor:
            return scores.unflatten(0, (work.requests, -1))[:, : work.new_tokens].flatten(0, 1)

        if not flat:
            yield Part("deepgemm", partial(_paged_scores, libraries, work, HOPPER_NEXT_N), unpad)
        yield Part("deepgemm-flat", partial(_paged_scores, libraries, work, 1))


def selectors(libraries: Libraries, work: Workload) -> Iterator[Part]:
    if libraries.has("sglang", SGLANG_TOP_K):
        if work.ragged:
            yield Part("sglang", partial(_sglang_ragged, libraries, work), partial(_slots_at, work))
        else:
            yield Part("sglang", partial(_sglang_paged, libraries, work))
    if libraries.has("sglang", DEEP_SELECT):
        yield Part("deepselect", partial(_deep_select, libraries, work))
    if libraries.has("flashinfer"):
        yield Part("flashinfer", partial(_flashinfer, libraries, work))


def _paged_scores(libraries: Libraries, work: Scores, group: int) -> BareKernel:
    """Each `group` tokens of a request pass for one request; the last token is repeated to fill the last group."""
    library, groups = libraries.load("deepgemm"), ceil_div(work.new_tokens, group)
    places = torch.arange(groups * group, device=work.device).clamp(max=work.new_tokens - 1)
    tokens = (torch.arange(work.requests, device=work.device)[:, None] * work.new_tokens + places).flatten()
    lengths = work.visible[tokens].view(-1, group)
    schedule = library.get_paged_mqa_logits_metadata(lengths, work.problem.page_size, library.get_num_sms())
    legacy = hasattr(library, "fp8_paged_mqa_logits")
    logits = library.fp8_paged_mqa_logits if legacy else library.fp8_fp4_paged_mqa_logits
    table, calls = work.batch.block_table.repeat_interleave(groups, 0), []
    for number, index in enumerate(work.index):
        q, weights = work.quantized_query(number)
        q = q.view(torch.uint8)[tokens].view(q.dtype).unflatten(0, (-1, group))
        arguments = (index.unsqueeze(2), weights[tokens], lengths, table, schedule, work.width)
        calls.append(partial(logits, q, *arguments, False) if legacy else partial(logits, (q, None), *arguments))
    return lambda number, _: calls[number]()


def _ragged_scores(libraries: Libraries, work: Scores) -> BareKernel:
    logits, (index,) = libraries.load("deepgemm").fp8_mqa_logits, work.index
    keys, scales = work.problem.index_layout.regions(index[work.batch.block_table[0, : work.used_pages].long()])
    gathered = keys.flatten(0, 1).contiguous().view(torch.float8_e4m3fn), scales.flatten().view(torch.float32)
    (q, weights), starts = work.quantized_query(0), torch.zeros_like(work.visible)
    return lambda *_: logits(q, gathered, weights, starts, work.visible, False)


def _sglang_paged(libraries: Libraries, work: Workload) -> BareKernel:
    library, table, out = libraries.load("sglang", SGLANG_TOP_K), _token_table(work), work.empty_slots()
    schedule = library.plan_topk_v2(work.visible)

    def select(_: int, scores: Tensor) -> Tensor:
        library.topk_transform_paged_v2(scores, work.visible, table, out, work.problem.page_size, schedule)
        return out

    return select


def _sglang_ragged(libraries: Libraries, work: Workload) -> BareKernel:
    """Gives positions: an engine attends to a prompt's gathered keys."""
    library, offsets, out = libraries.load("sglang", SGLANG_TOP_K), torch.zeros_like(work.visible), work.empty_slots()

    def select(_: int, scores: Tensor) -> Tensor:
        library.topk_transform_ragged_v2(scores, work.visible, out_offsets=offsets, out_indices=out)
        return out

    return select


def _deep_select(libraries: Libraries, work: Workload) -> BareKernel:
    transform = libraries.load("sglang", DEEP_SELECT).topk_page_transform
    options = {"page_table": _token_table(work), "page_size": work.problem.page_size, "end": work.visible}
    return lambda _, scores: transform(scores, work.spec.topk, **options)


def _flashinfer(libraries: Libraries, work: Workload) -> BareKernel:
    transform, page_size = libraries.load("flashinfer").top_k_page_table_transform, work.problem.page_size
    table = work.batch.block_table
    options: dict[str, Any] = {"row_to_batch": work.batch.requests()} if work.new_tokens > 1 else {}
    if "page_size" in inspect.signature(transform).parameters:
        options["page_size"] = page_size
    else:
        offsets = torch.arange(page_size, dtype=torch.int32, device=work.device)
        table = (table[..., None] * page_size + offsets).flatten(1)
    return lambda _, scores: transform(scores, table, work.visible, work.spec.topk, **options)


def _token_table(work: Workload) -> Tensor:
    return work.batch.block_table.repeat_interleave(work.new_tokens, 0)


def _slots_at(work: Workload, positions: Tensor) -> Tensor:
    page_size, known = work.problem.page_size, positions.clamp(0, work.width - 1).long()
    slots = _token_table(work).gather(1, known // page_size) * page_size + known % page_size
    return torch.where(positions == known, slots, positions).int()
