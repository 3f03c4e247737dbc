"""The vendors' attention."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mla_dispatch.bench.peers.libraries import HOPPER, BareKernel, Libraries, Part
from mla_dispatch.bench.workloads.attend import Attend
from mla_dispatch.facts import BF16, FP8_DS_MLA

FLASHMLA_HEADS = 64
FA3_WORKSPACE_BYTES = 128 << 20
FLASHINFER_SM90 = {"heads": 8, "topk": 2048, "tokens": 64}  # all that its kernel takes
VLLM_FA3 = ".vllm_flash_attn"
SGLANG_PREFILL = ".dsa.triton_sparse_mla_prefill"
SGLANG_PREFILL_HEADS = 32  # the most; it holds every head in one tile

Prefill = Callable[[int, Tensor, Tensor], Tensor]  # (input set, bf16 rows, slots) -> output


def attenders(libraries: Libraries, work: Attend) -> Iterator[Part]:
    def part(name: str, prepare: Callable[[Libraries, Attend], BareKernel]) -> Part:
        return Part(name, partial(prepare, libraries, work), lambda out: out[:, : work.spec.num_heads])

    spec, cache_format = work.spec, work.problem.cache_format
    if libraries.has("flashmla"):
        if cache_format != BF16:
            yield part("flashmla", _flashmla_decode)
        if cache_format == BF16 or work.ragged:
            yield part("flashmla" if cache_format == BF16 else "flashmla-bf16", partial(_in_bf16, _flashmla_prefill))
    if work.ragged and spec.num_heads <= SGLANG_PREFILL_HEADS and libraries.has("sglang", SGLANG_PREFILL):
        yield part("sglang-triton", partial(_in_bf16, _sglang_prefill))
    if libraries.sm != HOPPER:
        return
    if cache_format == BF16 and libraries.has("vllm", VLLM_FA3):
        yield part("vllm-fa3", _vllm_fa3)
    if work.ragged or not libraries.has("flashinfer"):
        return
    if cache_format == BF16 and work.cell.op == "attend":
        yield part("flashinfer-fa3", _flashinfer_fa3)
    heads, topk, tokens = FLASHINFER_SM90.values()
    fits = (cache_format, spec.num_heads, spec.topk) == (FP8_DS_MLA, heads, topk) and work.tokens <= tokens
    if fits and libraries.has("flashinfer", ".mla._sparse_mla_sm90"):
        yield part("flashinfer-sm90", _flashinfer_sm90)


def _flashmla_decode(libraries: Libraries, work: Attend) -> BareKernel:
    library, spec = libraries.load("flashmla"), work.spec
    queries, schedule = _padded_queries(work), library.get_mla_metadata()[0]  # its first call fills the schedule
    options: dict[str, Any] = {"softmax_scale": spec.softmax_scale, "is_fp8_kvcache": True}
    if work.sink is not None:
        options["attn_sink"] = torch.nn.functional.pad(work.sink, (0, -spec.num_heads % FLASHMLA_HEADS))
    decode = partial(_with_legacy_kernels(library.flash_mla_with_kvcache), **options)

    def attend(number: int, slots: Tensor) -> Tensor:
        kv, extra = work.kv[number], {}
        if window := work.windows[number]:  # it takes the window first
            extra = {"extra_k_cache": kv.unsqueeze(2), "extra_indices_in_kvcache": slots[:, None]}
            kv, slots = window
        arguments = (queries[number][:, None], kv.unsqueeze(2), None, None, int(spec.value_dim), schedule)
        return decode(*arguments, indices=slots[:, None], **extra)[0][:, 0]

    return attend


def _in_bf16(prepare: Callable[[Libraries, Attend], Prefill], libraries: Libraries, work: Attend) -> BareKernel:
    """An engine converts a prompt's FP8 keys in each layer. That is charged as one cast of as many values."""
    forward, layout = prepare(libraries, work), work.problem.kv_layout
    layers = [kv if kv.is_floating_point() else layout.decode(*layout.regions(kv)).bfloat16() for kv in work.kv]

    def attend(number: int, slots: Tensor) -> Tensor:
        kv, rows = work.kv[number], layers[number].flatten(0, 1)[:, None]
        if not kv.is_floating_point():
            kv.flatten()[: rows.numel()].view(torch.float8_e4m3fn).bfloat16()
        return forward(number, rows, slots[:, None])

    return attend


def _flashmla_prefill(libraries: Libraries, work: Attend) -> Prefill:
    forward, queries = _with_legacy_kernels(libraries.load("flashmla").flash_mla_sparse_fwd), _padded_queries(work)
    return lambda number, rows, slots: forward(queries[number], rows, slots, work.spec.softmax_scale)[0]


def _sglang_prefill(libraries: Libraries, work: Attend) -> Prefill:
    forward, counts = (
        libraries.load("sglang", SGLANG_PREFILL).sparse_mla_prefill,
        work.visible.clamp(max=work.spec.topk),
    )
    return lambda number, rows, slots: forward(work.q[number], rows, slots, work.spec.softmax_scale, topk_length=counts)


def _flashinfer_sm90(libraries: Libraries, work: Attend) -> BareKernel:
    library, lengths = libraries.load("flashinfer", ".mla"), work.integers([work.spec.topk] * work.tokens)
    size = library.get_sparse_mla_sm90_workspace_size_bytes(work.tokens, 1)
    scratch = torch.empty(size, dtype=torch.uint8, device=work.device)
    decode = partial(library.sparse_mla_decode_sm90, sm_scale=work.spec.softmax_scale, backend="specialized")

    def attend(number: int, slots: Tensor) -> Tensor:
        return decode(work.q[number][:, None], work.kv[number], slots[:, None], lengths, scratch)[:, 0]

    return attend


def _vllm_fa3(libraries: Libraries, work: Attend) -> BareKernel:
    """FlashAttention 3. Each token is a request, and its slots are a table of one-token pages."""
    spec, widths = work.spec, [work.spec.kv_lora_rank, work.spec.rope_dim]
    forward = partial(
        libraries.load("vllm", VLLM_FA3).flash_attn_varlen_func,
        max_seqlen_q=1,
        cu_seqlens_q=work.integers(list(range(work.tokens + 1))),
        max_seqlen_k=spec.topk,
        seqused_k=(work.slots[0] >= 0).sum(1, dtype=torch.int32),
        softmax_scale=spec.softmax_scale,
        causal=True,
        fa_version=3,
    )
    rows = [kv.flatten(0, 1)[:, None, None].split(widths, -1) for kv in work.kv]
    queries = [q.split(widths, -1) for q in work.q]

    def attend(number: int, slots: Tensor) -> Tensor:
        (latent, rope), (q_latent, q_rope) = rows[number], queries[number]
        return forward(q=q_rope, k=rope, v=latent, q_v=q_latent, block_table=slots)

    return attend


def _flashinfer_fa3(libraries: Libraries, work: Attend) -> BareKernel:
    """Dense MLA over pages of one token. Its plan holds the slots, so each input set gets a wrapper."""
    spec, widths = work.spec, [work.spec.kv_lora_rank, work.spec.rope_dim]
    wrapper_type = libraries.load("flashinfer", ".mla").BatchMLAPagedAttentionWrapper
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


def _padded_queries(work: Attend) -> list[Tensor]:
    return [torch.nn.functional.pad(q, (0, 0, 0, -work.spec.num_heads % FLASHMLA_HEADS)) for q in work.q]


def _with_legacy_kernels(function: Callable[..., Any]) -> Callable[..., Any]:
    """Builds that have this switch serve V3.2's and V4's rows only behind it."""
    return partial(function, use_legacy=True) if "use_legacy" in inspect.signature(function).parameters else function
