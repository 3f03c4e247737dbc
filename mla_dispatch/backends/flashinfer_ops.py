"""FlashInfer's sparse decode. One function hides two kernels, with different caches and different rules."""

from typing import Any

import torch
from torch import Tensor

from mla_dispatch.arithmetic import round_up
from mla_dispatch.backends.packing import Packer, TritonPacker
from mla_dispatch.backends.padding import in_blocks, pad_heads, padded_heads, vendor_module
from mla_dispatch.ops.attend import Attend, AttendArgs
from mla_dispatch.ops.binding import Binding

DECODE = "mla.trtllm_batch_decode_with_kv_cache_mla"
HEADS = (8, 16, 32, 64, 128)
QK_NOPE_HEAD_DIM = 128  # of the model before absorption; it must be given, and no kernel reads it
MIB = 1 << 20

PACKED_TOPK = 2048  # the only width that it takes at every token count; lengths bound the work
PACKED_PAGE_SIZE = 64
PACKED_SPLIT_TOKENS = 64  # up to here it splits rows, through the workspace
PACKED_SPLIT_BYTES = PACKED_TOPK // 64 * (512 * 2 + 4)  # for each token and head
SCALE_FORMATS = {"pow2": "pow2_fp32", "arbitrary": "arbitrary_fp32"}

TRTLLM_TOPK_MULTIPLE = 128
TRTLLM_ROWS = 1 << 16  # tokens x heads in one call
TRTLLM_ROW_BYTES = 2048  # its softmax statistics
TRTLLM_FIXED_BYTES = 128 * MIB  # counters, and partial sums whose size follows the SM count


def packed_decode(binding: Binding) -> Attend:
    """SM120 and SM121: a bf16 query against fp8_ds_mla."""
    problem = binding.problem
    heads = max(16, padded_heads(problem.spec.num_heads, HEADS))
    size = min(problem.max_tokens, PACKED_SPLIT_TOKENS) * heads * PACKED_SPLIT_BYTES + MIB
    options = {
        "backend": "sparse",
        "kv_scale_format": SCALE_FORMATS[problem.traits.scales],
        "workspace_buffer": binding.workspace.hold("flashinfer packed", size),
    }
    kernel = _decode(binding, PACKED_TOPK, PACKED_PAGE_SIZE, options, guard=True)
    return in_blocks(kernel, problem.max_tokens, HEADS[-1])


def trtllm_decode(binding: Binding) -> Attend:
    """SM100 and SM103: a bf16 query against a bf16 cache."""
    assert binding.library is not None
    problem, workspace = binding.problem, binding.workspace
    heads = padded_heads(problem.spec.num_heads, HEADS)
    tokens = min(problem.max_tokens, TRTLLM_ROWS // heads)
    size = TRTLLM_FIXED_BYTES + tokens * heads * TRTLLM_ROW_BYTES
    # Left to choose, newer releases take cuDNN for some shapes.
    options = {"backend": "trtllm-gen", "workspace_buffer": workspace.hold("flashinfer trtllm", size)}
    if "multi_ctas_kv_counter_buffer" in binding.library.symbols[DECODE]:  # or it zeroes a new one at every call
        options["multi_ctas_kv_counter_buffer"] = workspace.hold("flashinfer counters", 4 * TRTLLM_ROWS)
    width, page_size = round_up(problem.spec.topk, TRTLLM_TOPK_MULTIPLE), 32 if problem.page_size % 64 else 64
    return in_blocks(_decode(binding, width, page_size, options, guard=False), tokens, HEADS[-1])


def _decode(binding: Binding, width: int, page_size: int, options: dict[str, Any], guard: bool) -> Attend:
    decode, spec = vendor_module(binding, ".mla").trtllm_batch_decode_with_kv_cache_mla, binding.problem.spec
    packer = (TritonPacker if binding.use_triton else Packer)(binding, width, guard)

    def run(args: AttendArgs) -> tuple[Tensor, Tensor | None]:
        kv, q, slots, out, want_lse = args.kv, args.q, args.slots, args.out, args.want_lse
        heads, query = q.shape[1], pad_heads(q.detach(), HEADS)
        result = out
        if result is None or query.shape[1] != heads:
            result = q.new_empty((*query.shape[:2], spec.kv_lora_rank))
        lse = q.new_empty(query.shape[:2], dtype=torch.float32) if want_lse else None
        with binding.workspace:
            packed = packer.pack(kv, slots)
            try:
                # Each token is a request of its own: with more to a request, the packed kernel ignores seq_lens.
                decode(
                    query=query.unsqueeze(1),
                    kv_cache=kv.view(-1, 1, page_size, kv.shape[2]),
                    qk_nope_head_dim=QK_NOPE_HEAD_DIM,
                    kv_lora_rank=spec.kv_lora_rank,
                    qk_rope_head_dim=spec.rope_dim,
                    block_tables=packed.slots.unsqueeze(1),
                    seq_lens=packed.lengths,
                    max_seq_len=width,
                    sparse_mla_top_k=width,
                    out=result.unsqueeze(1),
                    bmm1_scale=float(spec.softmax_scale),
                    bmm2_scale=1.0,
                    lse=lse,
                    return_lse=want_lse,
                    **options,
                )
            finally:
                packer.finish(kv, packed, result, lse)
        if result is not out:
            result = result[:, :heads]
        return result, None if lse is None else lse[:, :heads]

    return run
