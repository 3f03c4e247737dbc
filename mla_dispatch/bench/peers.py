"""The vendors' kernels called bare, at their best: inputs already padded, quantized and scheduled."""

import inspect
from collections.abc import Callable, Collection, Iterator
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from mla_dispatch.bench.contender import Contender
from mla_dispatch.bench.timing import Call, Outputs
from mla_dispatch.bench.workloads import Attend, Scores, Step, TopK, Workload
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.probing.environment import Environment
from mla_dispatch.runtime.plan import Plan

FLASHMLA_HEADS = 64
FLASHMLA_SMS = (90, 100, 103)
HOPPER = 90
HOPPER_NEXT_N = 2  # the most that DeepGEMM takes there
FA3_WORKSPACE_BYTES = 128 << 20

BareAttend = Callable[[int, Tensor], Tensor]  # (input set, slots) -> output


class Peers:
    def __init__(self, environment: Environment, disabled: Collection[str]) -> None:
        self._gpu = environment.gpu
        self._modules = {
            library.backend: library.module
            for library in reversed(environment.libraries)
            if library.status in ("ok", "unsupported") and library.backend not in disabled
        }
        if self._gpu and self._gpu.sm not in FLASHMLA_SMS:
            self._modules.pop("flashmla", None)

    def of(self, work: Workload) -> Iterator[Contender]:
        if self._gpu is None:
            return
        if isinstance(work, Attend):
            yield from self._attention(work, self._gpu.sm)
        elif isinstance(work, Scores) and "deepgemm" in self._modules:
            yield from self._indexers(work, self._gpu.sm)
        elif isinstance(work, TopK) and "flashinfer" in self._modules:
            yield Contender("bare-flashinfer", "peer", partial(self._top_k, work))

    def stack(self, work: Step, plan: Callable[[], Plan]) -> Iterator[Contender]:
        """No vendor ships a cache writer, so the stack borrows the plan's."""

        def prepare() -> Call:
            writer, scores = plan(), self._paged_scores(work.scores, 1)
            select, attend = self._selector(work, work.batch), self._flashmla(work.attend)

            def call(number: int) -> Outputs:
                work.write_with(writer, number)
                slots = select(scores(number)[0])
                return slots, attend(number, slots)

            return call

        if self._gpu and {"deepgemm", "flashinfer", "flashmla"} <= self._modules.keys():
            heads = work.spec.num_heads
            yield Contender("bare-vendors", "peer", prepare, unpad=lambda outputs: (outputs[0], outputs[1][:, :heads]))

    def _library(self, backend: str) -> Any:
        return import_module(self._modules[backend])

    def _attention(self, work: Attend, sm: int) -> Iterator[Contender]:
        def contender(name: str, make: Callable[[Attend], BareAttend]) -> Contender:
            def prepare() -> Call:
                attend = make(work)
                return lambda number: (attend(number, work.slots[number]),)

            return Contender(name, "peer", prepare, unpad=lambda outputs: (outputs[0][:, : work.spec.num_heads],))

        quantized = work.problem.kv_layout.quantized
        if "flashmla" in self._modules:
            yield contender("bare-flashmla", self._flashmla)
            if quantized and work.ragged:  # engines convert a prompt's keys once; that is left untimed
                yield contender("bare-flashmla-bf16", self._flashmla_prefill)
        if "flashinfer" in self._modules and sm == HOPPER and not quantized and not work.ragged:
            yield contender("bare-flashinfer-fa3", self._fa3)

    def _flashmla(self, work: Attend) -> BareAttend:
        if not work.problem.kv_layout.quantized:
            return self._flashmla_prefill(work)
        library, spec, kv = self._library("flashmla"), work.spec, [kv.unsqueeze(2) for kv in work.kv]
        decode = _with_legacy_kernels(library.flash_mla_with_kvcache)
        queries, schedule = _padded_queries(work), library.get_mla_metadata()[0]  # its first call fills the schedule

        def attend(number: int, slots: Tensor) -> Tensor:
            arguments = (queries[number][:, None], kv[number], None, None, spec.kv_lora_rank, schedule)
            out, _ = decode(*arguments, softmax_scale=spec.softmax_scale, is_fp8_kvcache=True, indices=slots[:, None])
            return out[:, 0]

        return attend

    def _flashmla_prefill(self, work: Attend) -> BareAttend:
        layout, queries = work.problem.kv_layout, _padded_queries(work)
        forward = _with_legacy_kernels(self._library("flashmla").flash_mla_sparse_fwd)
        layers = [kv if kv.is_floating_point() else layout.decode(*layout.regions(kv)).bfloat16() for kv in work.kv]
        rows = [kv.flatten(0, 1)[:, None] for kv in layers]
        return lambda number, slots: forward(queries[number], rows[number], slots[:, None], work.spec.softmax_scale)[0]

    def _fa3(self, work: Attend) -> BareAttend:
        """Dense MLA over pages of one token. Its plan holds the slots, so each input set gets a wrapper."""
        spec, widths = work.spec, [work.spec.kv_lora_rank, work.spec.rope_dim]
        wrapper_type = import_module("flashinfer.mla").BatchMLAPagedAttentionWrapper
        scratch = torch.empty(FA3_WORKSPACE_BYTES, dtype=torch.uint8, device=work.device)
        starts = torch.arange(work.tokens + 1, dtype=torch.int32)
        lengths = torch.full((work.tokens,), spec.topk, dtype=torch.int32)
        rows = [kv.flatten(0, 1)[:, None].split(widths, -1) for kv in work.kv]
        wrappers = [wrapper_type(scratch, backend="fa3") for _ in work.slots]
        for wrapper, slots in zip(wrappers, work.slots, strict=True):
            tables = (starts, starts * spec.topk, slots.flatten(), lengths)
            wrapper.plan(*tables, spec.num_heads, *widths, 1, False, spec.softmax_scale, torch.bfloat16, torch.bfloat16)
        queries = [q.split(widths, -1) for q in work.q]
        return lambda number, _: wrappers[number].run(*queries[number], *rows[number])

    def _indexers(self, work: Scores, sm: int) -> Iterator[Contender]:
        if work.ragged:
            yield Contender("bare-deepgemm", "peer", partial(self._ragged_scores, work))
        elif sm != HOPPER or work.new_tokens <= HOPPER_NEXT_N:
            yield Contender("bare-deepgemm", "peer", partial(self._paged_scores, work, work.new_tokens))
        else:

            def unpad(outputs: Outputs) -> Outputs:
                return (outputs[0].unflatten(0, (work.requests, -1))[:, : work.new_tokens].flatten(0, 1),)

            for name, group in (("bare-deepgemm", HOPPER_NEXT_N), ("bare-deepgemm-flat", 1)):
                yield Contender(name, "peer", partial(self._paged_scores, work, group), unpad=unpad)

    def _paged_scores(self, work: Scores, group: int) -> Call:
        """Each `group` tokens of a request pass for one request; the last token is repeated to fill the last group."""
        library, page_size = self._library("deepgemm"), work.problem.page_size
        groups = -(-work.new_tokens // group)
        places = torch.arange(groups * group, device=work.device).clamp(max=work.new_tokens - 1)
        tokens = (torch.arange(work.requests, device=work.device)[:, None] * work.new_tokens + places).flatten()
        lengths = work.batch.visible(work.context)[tokens].view(-1, group).int()
        schedule = library.get_paged_mqa_logits_metadata(lengths, page_size, library.get_num_sms())
        legacy = hasattr(library, "fp8_paged_mqa_logits")
        logits = library.fp8_paged_mqa_logits if legacy else library.fp8_fp4_paged_mqa_logits
        table, calls = work.batch.block_table.repeat_interleave(groups, 0), []
        for number, index in enumerate(work.index):
            q, weights = work.quantized_query(number)
            q = q.view(torch.uint8)[tokens].view(q.dtype).unflatten(0, (-1, group))
            arguments = (index.unsqueeze(2), weights[tokens], lengths, table, schedule, table.shape[1] * page_size)
            calls.append(partial(logits, q, *arguments, False) if legacy else partial(logits, (q, None), *arguments))
        return lambda number: (calls[number](),)

    def _ragged_scores(self, work: Scores) -> Call:
        logits, batch, (index,) = self._library("deepgemm").fp8_mqa_logits, work.batch, work.index
        keys, scales = work.problem.index_layout.regions(index[batch.block_table[0].long()])
        gathered = keys.flatten(0, 1).contiguous().view(torch.float8_e4m3fn), scales.flatten().view(torch.float32)
        (q, weights), ends = work.quantized_query(0), batch.visible(work.context).int()
        starts = torch.zeros_like(ends)
        return lambda _: (logits(q, gathered, weights, starts, ends, False),)

    def _top_k(self, work: TopK) -> Call:
        select = self._selector(work, work.batch)
        return lambda number: (select(work.scores[number]),)

    def _selector(self, work: Workload, batch: Batch) -> Callable[[Tensor], Tensor]:
        transform, page_size = import_module("flashinfer").top_k_page_table_transform, work.problem.page_size
        lengths, table = batch.visible(work.context).int(), batch.block_table
        options: dict[str, Any] = {"row_to_batch": batch.requests()} if work.new_tokens > 1 else {}
        if "page_size" in inspect.signature(transform).parameters:
            options["page_size"] = page_size
        else:
            offsets = torch.arange(page_size, dtype=torch.int32, device=work.device)
            table = (table[..., None] * page_size + offsets).flatten(1)
        return lambda scores: transform(scores, table, lengths, work.spec.topk, **options)


def _padded_queries(work: Attend) -> list[Tensor]:
    return [torch.nn.functional.pad(q, (0, 0, 0, -work.spec.num_heads % FLASHMLA_HEADS)) for q in work.q]


def _with_legacy_kernels(function: Callable[..., Any]) -> Callable[..., Any]:
    """Builds that have this switch serve 576-wide rows only behind it."""
    return partial(function, use_legacy=True) if "use_legacy" in inspect.signature(function).parameters else function
