"""FlashMLA's two sparse kernels: decode reads fp8_ds_mla, prefill reads bf16. Either serves any batch."""

from typing import Any

import torch
from torch import Tensor

from mla_dispatch.arithmetic import round_up
from mla_dispatch.backends.packing import slot_cleaner
from mla_dispatch.backends.padding import in_blocks, pad_heads, vendor_module
from mla_dispatch.ops.attend import Attend, AttendArgs
from mla_dispatch.ops.binding import Binding

HEADS = (64, 128)
DECODE_TOPK_MULTIPLE = 64
PREFILL_TOPK_MULTIPLE = 128
DECODE_TOKENS = 1024  # it allocates 2 KiB of partial sums for each token and head


def _legacy_option(binding: Binding, function: str) -> dict[str, bool]:
    """SGLang's build keeps SM90 and the V3.2 formats behind a keyword."""
    assert binding.library is not None
    return {"use_legacy": True} if "use_legacy" in binding.library.symbols[function] else {}


def _empty_rows_to_minus_infinity(lse: Tensor) -> Tensor:
    return lse.nan_to_num(nan=torch.nan, posinf=-torch.inf, neginf=-torch.inf)


def sparse_decode(binding: Binding) -> Attend:
    flash_mla, spec = vendor_module(binding), binding.problem.spec
    options = _legacy_option(binding, "flash_mla_with_kvcache")
    clean = slot_cleaner(binding, round_up(spec.topk, DECODE_TOPK_MULTIPLE))
    # Without topk_length a schedule depends on the shape alone, so it never goes stale. Graphs point into these.
    schedules: dict[torch.Size, Any] = {}

    def run(args: AttendArgs) -> tuple[Tensor, Tensor | None]:
        kv, q, slots, want_lse = args.kv, args.q, args.slots, args.want_lse
        heads, query = q.shape[1], pad_heads(q, HEADS).unsqueeze(1)
        indices = clean(kv, slots).unsqueeze(1)
        with binding.workspace:  # another stream may be filling the schedule
            schedule = schedules.get(query.shape) or flash_mla.get_mla_metadata()[0]
            result, lse = flash_mla.flash_mla_with_kvcache(
                q=query,
                k_cache=kv.unsqueeze(2),
                block_table=None,
                cache_seqlens=None,
                head_dim_v=spec.kv_lora_rank,
                tile_scheduler_metadata=schedule,
                softmax_scale=float(spec.softmax_scale),
                is_fp8_kvcache=True,
                indices=indices,
                **options,
            )
            # One that is made under capture is filled only when that graph is replayed.
            if query.shape not in schedules and not (q.is_cuda and torch.cuda.is_current_stream_capturing()):
                schedules[query.shape] = schedule
        return result[:, 0, :heads], _empty_rows_to_minus_infinity(lse[:, :heads, 0]) if want_lse else None

    return in_blocks(run, DECODE_TOKENS, HEADS[-1])


def sparse_prefill(binding: Binding) -> Attend:
    flash_mla, problem, spec = vendor_module(binding), binding.problem, binding.problem.spec
    options = _legacy_option(binding, "flash_mla_sparse_fwd")
    missing = -spec.topk % PREFILL_TOPK_MULTIPLE

    def run(args: AttendArgs) -> tuple[Tensor, Tensor | None]:
        kv, q, slots, want_lse = args.kv, args.q, args.slots, args.want_lse
        heads = q.shape[1]
        if missing:
            slots = torch.nn.functional.pad(slots, (0, missing), value=-1)
        rows = kv.view(-1, 1, kv.shape[2])[..., : spec.head_dim]
        result, _, lse = flash_mla.flash_mla_sparse_fwd(
            pad_heads(q, HEADS), rows, slots.unsqueeze(1), float(spec.softmax_scale), spec.kv_lora_rank, **options
        )
        return result[:, :heads], _empty_rows_to_minus_infinity(lse[:, :heads]) if want_lse else None

    return in_blocks(run, problem.max_tokens, HEADS[-1])
