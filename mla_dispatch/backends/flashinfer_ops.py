"""FlashInfer's sparse decode. Each of its two functions hides two kernels, with different caches and rules."""

import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mla_dispatch.arithmetic import ceil_div, round_up
from mla_dispatch.backends import torch_ops
from mla_dispatch.backends.flashinfer_scores import Sm100Mqa, Sm120Mqa
from mla_dispatch.backends.packing import Outcome, Packed, packer_for
from mla_dispatch.backends.padding import in_blocks, padded_heads, vendor_module
from mla_dispatch.backends.paged_scores import Scorer
from mla_dispatch.ops.attend import REHEARSED_TOKENS, Attend, AttendArgs
from mla_dispatch.ops.binding import Binding
from mla_dispatch.ops.glue import Glue
from mla_dispatch.ops.scores import Scores

DECODE = "mla.trtllm_batch_decode_with_kv_cache_mla"
DECODE_V4 = "mla.trtllm_batch_decode_sparse_mla_dsv4"
HEADS = (8, 16, 32, 64, 128)
QK_NOPE_HEAD_DIM = 128  # of the model before absorption; it must be given, and no kernel reads it
VALUE_DIM = 512
MIB = 1 << 20

SM120_TILE = 64  # slots
SM120_SPLIT_TOKENS = 64  # up to here it splits rows, through the workspace
SM120_TILE_BYTES = VALUE_DIM * 2 + 4  # for each token and head
SCALE_FORMATS = {"pow2": "pow2_fp32", "arbitrary": "arbitrary_fp32"}
OLD_SM120_TOPK = 2048  # the only width that 0.6 takes at every token count; lengths bound the work

TRTLLM_TOPK_MULTIPLE = 128
TRTLLM_WINDOW = 128
TRTLLM_ROWS = 1 << 16  # tokens x heads in one call
TRTLLM_LSE_ROWS = 1 << 13  # and in one that gives an LSE
TRTLLM_ROW_BYTES = 2048  # its softmax statistics
TRTLLM_FIXED_BYTES = 128 * MIB  # counters, and partial sums whose size follows the SM count

Result = tuple[Tensor, Tensor | None]


def scores_sm100(binding: Binding) -> Scores:
    return Scorer(binding, Sm100Mqa(binding)).run


def scores_sm120(binding: Binding) -> Scores:
    return Scorer(binding, Sm120Mqa(binding)).run


def packed_decode(binding: Binding) -> Attend:
    """SM120 and SM121: a bf16 query against fp8_ds_mla.

    0.6 fills a row's last tile with slot 0 and multiplies that by zero, so a NaN there would reach every short row.
    It gets whole tiles, and the launch that follows it adds the rest.
    """
    assert binding.library is not None
    problem, old = binding.problem, "zero_row" not in binding.library.features
    packer, decode = packer_for(binding, tile=SM120_TILE if old else 1), _decoder(binding)
    width = OLD_SM120_TOPK if old else round_up(problem.spec.slot_width, SM120_TILE)
    add_rest = _own_attention(binding, continues=True)
    # It tells a model without RoPE by this name.
    scales = SCALE_FORMATS[problem.traits.scales if problem.spec.rope_dim else "arbitrary"]

    def run(args: AttendArgs) -> Result:
        kv, (tokens, heads, _) = args.kv, args.q.shape
        packed = packer.pack(
            args, heads if tokens <= SM120_SPLIT_TOKENS and not old else padded_heads(heads, HEADS), width
        )
        pages = kv.view(-1, 1, SM120_TILE, kv.shape[2]) if old else kv.unsqueeze(1)
        options = {"backend": "sparse", "kv_scale_format": scales, "workspace_buffer": _sm120_scratch(packed)}
        out, lse = decode(args, packed, pages, True, options)  # always with an LSE, which is part of a plan's key
        if packed.rest is None:
            return packer.finish(args, Outcome(out, lse, 2, sink=args.sink))
        return add_rest(heads)(replace(args, q=packed.q[:, :heads], q_rope=None, slots=packed.rest), out, lse)

    return _as_planned(binding, run)


def trtllm_decode(binding: Binding) -> Attend:
    """SM100 and SM103: a bf16 query against a bf16 cache. It cannot take an empty row."""
    problem, packer, decode = binding.problem, packer_for(binding, never_empty=True), _decoder(binding)
    heads = padded_heads(problem.spec.num_heads, HEADS)
    tokens, lse_tokens = (min(problem.max_tokens, rows // heads) for rows in (TRTLLM_ROWS, TRTLLM_LSE_ROWS))
    options = _trtllm_options(binding, DECODE, lse_tokens * heads * TRTLLM_ROW_BYTES)
    width, page_size = round_up(problem.spec.slot_width, TRTLLM_TOPK_MULTIPLE), 32 if problem.page_size % 64 else 64

    def needs_lse(args: AttendArgs) -> bool:
        return args.want_lse or args.sink is not None

    def run(args: AttendArgs) -> Result:
        packed = packer.pack(args, padded_heads(args.q.shape[1], HEADS), width)
        with binding.workspace:
            out, lse = decode(args, packed, args.kv.view(-1, 1, page_size, args.kv.shape[2]), needs_lse(args), options)
        return packer.finish(args, Outcome(out, lse, 2, packed.counts, args.sink))

    plain, with_lse = in_blocks(run, tokens, HEADS[-1]), in_blocks(run, lse_tokens, HEADS[-1])
    return lambda args: with_lse(args) if needs_lse(args) else plain(args)


def packed_v4(binding: Binding) -> Attend:
    """SM120 and SM121: one or two pools of fp8_v4."""
    problem, packer, decode = binding.problem, packer_for(binding), _v4_decoder(binding)
    widths = round_up(problem.spec.slot_width, SM120_TILE), round_up(problem.window, SM120_TILE)

    def run(args: AttendArgs) -> Result:
        packed = packer.pack(args, padded_heads(args.q.shape[1], HEADS), *widths)
        pools: dict[str, Any] = {
            "swa_kv_cache": args.kv.unsqueeze(1),
            "sparse_indices": packed.slots,
            "swa_topk_lens": packed.lengths,
        }
        if args.window_kv is not None:
            pools = {
                "swa_kv_cache": args.window_kv.unsqueeze(1),
                "sparse_indices": packed.near_slots,
                "swa_topk_lens": packed.near_lengths,
                "compressed_kv_cache": args.kv.unsqueeze(1),
                "extra_sparse_indices": packed.slots,
                "extra_sparse_topk_lens": packed.lengths,
            }
        options = {"backend": "sparse", "workspace_buffer": _sm120_scratch(packed), **pools}
        return packer.finish(args, Outcome(*decode(args, packed, options)))

    return _as_planned(binding, run)


def trtllm_v4(binding: Binding) -> Attend:
    """SM100 and SM103: one or two pools of bf16, under one table whose first 128 columns are the window's."""
    problem, packer, decode = binding.problem, packer_for(binding, never_empty=True, joined=True), _v4_decoder(binding)
    fixed = _trtllm_options(binding, DECODE_V4, 0)
    width = round_up(problem.spec.slot_width, TRTLLM_TOPK_MULTIPLE)

    def run(args: AttendArgs) -> Result:
        packed, far = (
            packer.pack(args, padded_heads(args.q.shape[1], HEADS), width, TRTLLM_WINDOW),
            args.kv.unsqueeze(1),
        )
        if args.window_kv is None or packed.both is None:  # the start of the one list serves as the window
            near, table, seen, lengths = far, packed.slots, packed.lengths, packed.lengths.clamp(min=TRTLLM_WINDOW)
        else:
            near, table, seen, lengths = args.window_kv.unsqueeze(1), packed.both, packed.near_lengths, packed.lengths
        pools = {"swa_kv_cache": near, "compressed_kv_cache": far, "sparse_indices": table}
        with binding.workspace:
            out, lse = decode(args, packed, {"seq_lens": seen, "sparse_topk_lens": lengths, **pools, **fixed})
        return packer.finish(args, Outcome(out, lse, counts=packed.counts))

    return in_blocks(run, TRTLLM_ROWS // padded_heads(problem.spec.num_heads, HEADS), HEADS[-1])


def _decoder(binding: Binding) -> Callable[..., Result]:
    function, spec = vendor_module(binding, ".mla").trtllm_batch_decode_with_kv_cache_mla, binding.problem.spec

    def decode(args: AttendArgs, packed: Packed, pages: Tensor, want_lse: bool, options: dict[str, Any]) -> Result:
        out, width = _result(args, packed), packed.slots.shape[1]
        lse = out.new_empty(out.shape[:2], dtype=torch.float32) if want_lse else None
        # Each token is a request of its own: with more to a request, the packed kernel ignores seq_lens.
        function(
            query=packed.q.detach().unsqueeze(1),
            kv_cache=pages,
            qk_nope_head_dim=QK_NOPE_HEAD_DIM,
            kv_lora_rank=spec.kv_lora_rank,
            qk_rope_head_dim=spec.rope_dim,
            block_tables=packed.slots.unsqueeze(1),
            seq_lens=packed.lengths,
            max_seq_len=width,
            sparse_mla_top_k=width,
            out=out.unsqueeze(1),
            bmm1_scale=float(spec.softmax_scale),
            bmm2_scale=1.0,
            lse=lse,
            return_lse=want_lse,
            **options,
        )
        return out, lse

    return decode


def _v4_decoder(binding: Binding) -> Callable[..., Result]:
    """The V4 function gives no LSE, so a call that wants one also runs our own kernel."""
    function, own = vendor_module(binding, ".mla").trtllm_batch_decode_sparse_mla_dsv4, _own_attention(binding)
    scale = float(binding.problem.spec.softmax_scale)

    def decode(args: AttendArgs, packed: Packed, options: dict[str, Any]) -> Result:
        out, sink = _result(args, packed), None if packed.sink is None else packed.sink.detach()
        function(query=packed.q.detach().unsqueeze(1), out=out.unsqueeze(1), bmm1_scale=scale, sinks=sink, **options)
        if not args.want_lse:
            return out, None
        return out, own(out.shape[1])(replace(args, q=packed.q, q_rope=None, out=None, sink=None))[1]

    return decode


def _result(args: AttendArgs, packed: Packed) -> Tensor:
    shape = (*packed.q.shape[:2], VALUE_DIM)
    return args.out if args.out is not None and args.out.shape == shape else packed.q.new_empty(shape)


def _own_attention(binding: Binding, continues: bool = False) -> Callable[[int], Callable[..., Result]]:
    """For each count of heads. One that `continues` also takes the vendor's result and base-2 LSE, and adds to them."""

    @functools.cache
    def bind(heads: int) -> Callable[..., Result]:
        problem = replace(binding.problem, spec=replace(binding.problem.spec, num_heads=heads))
        if not binding.use_triton:
            in_torch = torch_ops.attend(replace(binding, problem=problem))
            return functools.partial(_continue_in_torch, in_torch) if continues else in_torch
        from mla_dispatch.kernels.triton import attend

        return attend.bind(replace(binding, problem=problem), continues)

    return bind


def _continue_in_torch(attend: Attend, args: AttendArgs, begun: Tensor, lse_log2: Tensor) -> Result:
    heads, (rest, rest_lse) = args.q.shape[1], attend(replace(args, out=None, sink=None, want_lse=True))
    assert rest_lse is not None
    lse = (lse_log2 * math.log(2)).masked_fill(lse_log2 < -1e29, -torch.inf)
    out, lse = Glue().merge([begun[:, :heads], rest], [lse[:, :heads], rest_lse], args.sink)
    return out, lse if args.want_lse else None


def _sm120_scratch(packed: Packed) -> Tensor:
    """It need not be zeroed, so the plan holds none."""
    tokens, heads, _ = packed.q.shape
    tiles = sum(
        ceil_div(slots.shape[1], SM120_TILE) for slots in (packed.slots, packed.near_slots) if slots is not None
    )
    row_bytes = 4 + (tiles * SM120_TILE_BYTES if tokens <= SM120_SPLIT_TOKENS else 0)
    return packed.q.new_empty(tokens * round_up(heads, 16) * row_bytes + MIB, dtype=torch.uint8)


def _as_planned(binding: Binding, kernel: Attend) -> Attend:
    """From 0.7 it cannot meet a shape for the first time under capture. Warm-up rehearses the small token counts, and
    a larger call that has not run before is cut into those."""
    whole, cut = (in_blocks(kernel, tokens, HEADS[-1]) for tokens in (binding.problem.max_tokens, REHEARSED_TOKENS))
    met: set[Hashable] = set()

    def run(args: AttendArgs) -> Result:
        if args.q.shape[0] <= REHEARSED_TOKENS:
            return whole(args)
        shapes = args.q.shape[0], args.kv.shape, args.window_kv is not None and args.window_kv.shape, args.sink is None
        if shapes not in met and torch.cuda.is_current_stream_capturing():
            return cut(args)
        met.add(shapes)
        return whole(args)

    return run


def _trtllm_options(binding: Binding, function: str, more_bytes: int) -> dict[str, Any]:
    assert binding.library is not None
    # Left to choose, newer releases take other kernels for some shapes.
    options: dict[str, Any] = {"backend": "trtllm-gen"}
    options["workspace_buffer"] = binding.workspace.hold("flashinfer trtllm", TRTLLM_FIXED_BYTES + more_bytes)
    if "multi_ctas_kv_counter_buffer" in binding.library.symbols[function]:  # or it zeroes a new one at every call
        options["multi_ctas_kv_counter_buffer"] = binding.workspace.hold("flashinfer counters", 4 * TRTLLM_ROWS)
    return options
