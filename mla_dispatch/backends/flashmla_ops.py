"""FlashMLA's two sparse kernels: decode reads the FP8 formats, prefill reads bf16. Either serves any batch."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from mla_dispatch.arithmetic import round_up
from mla_dispatch.backends.packing import Outcome, packer_for
from mla_dispatch.backends.padding import in_blocks, padded_heads, vendor_module
from mla_dispatch.facts import FP8_V4
from mla_dispatch.ops.attend import WIDEST_FULL_LIST, Attend, AttendArgs
from mla_dispatch.ops.binding import Binding

HEADS = (64, 128)
DECODE_TOPK_MULTIPLE = 64
PREFILL_TOPK_MULTIPLE = 128
DECODE_TOKENS = 1024  # it allocates 2 KiB of partial sums for each token and head


def _legacy_option(binding: Binding, function: str) -> dict[str, bool]:
    """SGLang's build keeps SM90 and the V3.2 and V4 formats behind a keyword."""
    assert binding.library is not None
    return {"use_legacy": True} if "use_legacy" in binding.library.symbols[function] else {}


def sparse_decode(binding: Binding) -> Attend:
    flash_mla, spec, packer = vendor_module(binding), binding.problem.spec, packer_for(binding)
    legacy, takes_lengths = _legacy_option(binding, "flash_mla_with_kvcache"), binding.problem.cache_format == FP8_V4
    # Without lengths a schedule depends on the shapes alone, so it never goes stale. Graphs point into these.
    schedules: dict[Hashable, Any] = {}

    def run(args: AttendArgs) -> tuple[Tensor, Tensor | None]:
        near, width = args.window_kv, round_up(args.slots.shape[1], DECODE_TOPK_MULTIPLE)
        near_width = 0 if args.window_slots is None else round_up(args.window_slots.shape[1], DECODE_TOPK_MULTIPLE)
        packed = packer.pack(args, padded_heads(args.q.shape[1], HEADS), width, near_width)
        options: dict[str, Any] = {"k_cache": args.kv.unsqueeze(2), "indices": packed.slots.unsqueeze(1), **legacy}
        lengths = "topk_length"
        if near is not None and packed.near_slots is not None:  # the window comes first, as in the engines
            options |= {"extra_k_cache": options["k_cache"], "extra_indices_in_kvcache": options["indices"]}
            options |= {"k_cache": near.unsqueeze(2), "indices": packed.near_slots.unsqueeze(1)}
            lengths = "extra_topk_length"
        if packed.sink is not None:
            options["attn_sink"] = packed.sink
        shapes: Hashable = packed.q.shape, width, near_width, args.kv.shape[1], near is not None and near.shape[1]
        if takes_lengths and width > WIDEST_FULL_LIST:
            options[lengths], shapes = packed.lengths, None
        with binding.workspace:  # another stream may be filling the schedule
            schedule = schedules.get(shapes) or flash_mla.get_mla_metadata()[0]
            result, lse = flash_mla.flash_mla_with_kvcache(
                q=packed.q.unsqueeze(1),
                block_table=None,
                cache_seqlens=None,
                head_dim_v=int(spec.value_dim),
                tile_scheduler_metadata=schedule,
                softmax_scale=float(spec.softmax_scale),
                is_fp8_kvcache=True,
                **options,
            )
            # One that is made under capture is filled only when that graph is replayed.
            if shapes and shapes not in schedules and not (result.is_cuda and torch.cuda.is_current_stream_capturing()):
                schedules[shapes] = schedule
        return packer.finish(args, Outcome(result[:, 0], lse[..., 0]))

    return in_blocks(run, DECODE_TOKENS, HEADS[-1])


def sparse_prefill(binding: Binding) -> Attend:
    flash_mla, spec, packer = vendor_module(binding), binding.problem.spec, packer_for(binding)
    legacy = _legacy_option(binding, "flash_mla_sparse_fwd")

    def run(args: AttendArgs) -> tuple[Tensor, Tensor | None]:
        q, slots, sink = args.q, args.slots, args.sink
        heads, width = padded_heads(q.shape[1], HEADS), round_up(slots.shape[1], PREFILL_TOPK_MULTIPLE)
        if (heads, width) != (q.shape[1], slots.shape[1]) or args.q_rope is not None or not q.is_contiguous():
            q, sink, slots, *_ = packer.pack(args, heads, width)  # it checks the slots itself
        rows = args.kv.view(-1, 1, args.kv.shape[2])[..., : spec.head_dim]
        options = legacy if sink is None else {"attn_sink": sink, **legacy}
        result, _, lse = flash_mla.flash_mla_sparse_fwd(
            q, rows, slots.unsqueeze(1), float(spec.softmax_scale), int(spec.value_dim), **options
        )
        return packer.finish(args, Outcome(result, lse))

    return in_blocks(run, binding.problem.max_tokens, HEADS[-1])
