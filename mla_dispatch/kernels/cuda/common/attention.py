"""The host's side of attention.cuh: one launch, and a second where rows are split to fill the GPU."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from mla_dispatch.arithmetic import ceil_div
from mla_dispatch.facts import BF16, FP8_DS_MLA, FP8_V4
from mla_dispatch.kernels.cuda.build import Program
from mla_dispatch.kernels.cuda.launch import Kernel, load
from mla_dispatch.kernels.cuda.portable import merge
from mla_dispatch.kernels.variant import example
from mla_dispatch.ops.attend import Attend, AttendArgs
from mla_dispatch.ops.binding import Binding
from mla_dispatch.problem import Problem

POOL = "width:i32 slots:pointer kv:pointer page_stride:i64 num_slots:u32 page_size:u32 page_factor:u32 page_shift:u32"
ARGUMENTS = f"""
    splits:i32 splits_factor:u32 splits_shift:u32 groups:u32 groups_factor:u32 groups_shift:u32 heads:i32
    tiles:i32 window_tiles:i32 {POOL}
    q:pointer q_tail:pointer q_token_stride:i64 q_head_stride:i64 tail_token_stride:i64 tail_head_stride:i64
    sink:pointer out:pointer lse:pointer shares:i32 scale_log2:f32 gate:pointer
    {" ".join(f"window_{field}" for field in POOL.split())}
"""
ROW_READERS = {
    FP8_DS_MLA: {"FP8": True, "V4": False},
    FP8_V4: {"FP8": True, "V4": True},
    BF16: {"FP8": False, "V4": False},
}
TAIL_COLUMNS = 64

ROOMY_SHARED_MEMORY = 227 * 1024  # SM90, SM100 and SM103. SM120 and SM121 have 99 KiB.
# Tiling.lone_pace where a token is one group of heads. With several groups, arithmetic bounds a block, and it is 1.
MEMORY_BOUND_PACE = 0.65
# Costs, as the number of keys that take a block as long.
SHARE_KEYS = 64
MERGE_KEYS = 32
MERGE_KEYS_PER_HEAD = 3
MOST_PARTS = 1 << 17  # of one launch, which bounds their memory


class Tiling(NamedTuple):
    """An attention kernel, with the heads of one block and the keys of one tile that its source fixes."""

    program: Program
    heads: int
    keys: int
    lone_pace: float = 1  # a block's time with the GPU's bandwidth to itself, over its time on a full GPU
    persistent: bool = False  # whether a block takes one share after another
    most_groups: float = math.inf  # of 2,048 keys each; for more work, the next tiling is taken
    invariant_splits: int = 4  # of every row under batch_invariant: enough for 8 tokens, and cheap for many

    def groups(self, tokens: int, heads: int) -> int:
        return tokens * ceil_div(heads, self.heads)


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    splits: int
    shape: dict[str, int]  # the kernel's arguments that follow from the sizes


class AttendInto(Protocol):
    """With a `gate`, an int32 on the device, rows are not split, and the wide kernels do nothing where it is 0."""

    def __call__(self, args: AttendArgs, out: Tensor, lse: Tensor | None, gate: Tensor | None = None) -> None: ...


def cache_defines(problem: Problem, **more: int) -> tuple[tuple[str, int], ...]:
    layout, head_dim = problem.kv_layout, problem.spec.head_dim
    row = {
        "HEAD_DIM": head_dim,
        "ROW_BYTES": layout.region_bytes[0] if layout.name == FP8_V4 else problem.row_bytes,
        "ROPE_OFFSET": 2 * int(problem.spec.value_dim) if layout.name == BF16 else layout.rope_offset,
        "WINDOW": problem.window > 0 or layout.name == FP8_V4,  # so that V4's kinds of layer share one build
    }
    return tuple({**ROW_READERS[layout.name], **row, **more}.items())


def padded_tile_bytes(problem: Problem, keys: int) -> int:
    return keys * (problem.kv_layout.region_bytes[0] | 16)


def example_caches(*formats: str) -> list[Problem]:
    v4 = {"kv_lora_rank": 448, "value_dim": 512, "window": 128, "sinks": True}
    shapes: dict[str, list[dict[str, int]]] = {FP8_DS_MLA: [{}, {"rope_dim": 0}], FP8_V4: [v4], BF16: [{}, v4]}
    return [example(name, 32, **shape) for name in formats or ROW_READERS for shape in shapes[name]]


@functools.cache
def divider(divisor: int) -> tuple[int, int]:
    """With these, `(2 * n * factor >> 32) >> shift` is `n // divisor` for every n below 2^31."""
    shift = (divisor - 1).bit_length()
    return ceil_div(1 << 31 + shift, divisor), shift


def _pool(kv: Tensor) -> tuple[int, int, int, int, int, int]:
    pages, page_size, _ = kv.shape
    stride = kv.stride(0) * kv.element_size()
    return kv.data_ptr(), stride, min(pages * page_size, 1 << 31), page_size, *divider(page_size)


def _some_tokens(args: AttendArgs, tokens: slice) -> AttendArgs:
    by_token = {name: getattr(args, name) for name in ("q", "q_rope", "slots", "window_slots")}
    return replace(args, **{name: tensor[tokens] for name, tensor in by_token.items() if tensor is not None})


def count_splits(tokens: int, heads: int, width: int, tiling: Tiling, resident: int) -> int:
    """The count with which `resident` blocks at a time finish soonest."""
    groups, tiles = tiling.groups(tokens, heads), ceil_div(width, tiling.keys)
    merge_keys = MERGE_KEYS + MERGE_KEYS_PER_HEAD * min(heads, tiling.heads)

    def cost(splits: int) -> float:
        waves, keys = groups * splits / resident, ceil_div(tiles, splits) * tiling.keys
        last_wave = max(waves % 1, tiling.lone_pace) if waves % 1 else 0
        merging = merge_keys * max(1, waves) if splits > 1 else 0
        return (int(waves) + last_wave) * keys + math.ceil(waves) * SHARE_KEYS + merging

    return min(range(1, min(tiles, merge.MOST_SPLITS) + 1), key=cost)


def launcher(binding: Binding, *tilings: Tiling) -> AttendInto:
    problem, device = binding.problem, binding.device
    spec, invariant = problem.spec, problem.batch_invariant
    heads, scale_log2 = spec.num_heads, spec.softmax_scale / math.log(2)
    tail_offset = 2 * (spec.head_dim - TAIL_COLUMNS)
    kernels = {tiling: load(tiling.program, binding) for tiling in tilings[-1 if invariant else 0 :]}
    merge_parts = merge.merger(binding)

    @functools.lru_cache(4096)
    def launch_for(tokens: int, width: int, window_width: int, whole: bool) -> Launch:
        length = (width + window_width) / 2048
        tiling = next(tiling for tiling in kernels if tiling.groups(tokens, heads) * length <= tiling.most_groups)
        resident = kernels[tiling].resident_clusters[1]
        # Under batch_invariant, only the plan decides which part a key falls in. Empty tiles and parts add nothing.
        window_tiles = ceil_div(problem.window if invariant and window_width else window_width, tiling.keys)
        tiles = window_tiles + ceil_div(width, tiling.keys)
        if invariant:
            splits = min(tiling.invariant_splits, ceil_div(spec.slot_width + problem.window, 4 * tiling.keys))
        else:
            splits = 1 if whole else count_splits(tokens, heads, tiles * tiling.keys, tiling, resident)
        shares = tiling.groups(tokens, heads) * splits
        blocks = min(shares, resident) if tiling.persistent else shares
        shape = {"tiles": max(tiles, splits), "window_tiles": window_tiles, "shares": shares, "heads": heads}
        shape |= {"width": width, "window_width": window_width}
        for name, count in (("splits", splits), ("groups", tiling.groups(1, heads))):
            shape |= zip((name, f"{name}_factor", f"{name}_shift"), (count, *divider(count)), strict=True)
        return Launch(kernels[tiling], blocks, splits, shape)

    def attend_into(args: AttendArgs, out: Tensor, lse: Tensor | None, gate: Tensor | None = None) -> None:
        q, near, (tokens, width) = args.q, args.window_slots, args.slots.shape
        window_width = 0 if near is None else near.shape[1]
        kernel, blocks, splits, shape = launch_for(tokens, width, window_width, gate is not None)
        count = tokens * heads * splits
        if splits > 1 and count > MOST_PARTS:
            step = MOST_PARTS // (heads * splits)
            for some in (slice(first, first + step) for first in range(0, tokens, step)):
                attend_into(_some_tokens(args, some), out[some], None if lse is None else lse[some])
            return
        sink = 0 if args.sink is None else args.sink.data_ptr()
        targets = results = out.data_ptr(), 0 if lse is None else lse.data_ptr()
        if splits > 1:
            parts = torch.empty(count * merge.PART_BYTES, dtype=torch.uint8, device=device)
            targets = parts.data_ptr(), parts.data_ptr() + count * merge.VALUE_BYTES
        far = _pool(args.kv)
        window = far if args.window_kv is None else _pool(args.window_kv)
        strides = q.stride()
        tail, tail_strides = (
            (q.data_ptr() + tail_offset, strides)
            if args.q_rope is None
            else (args.q_rope.data_ptr(), args.q_rope.stride())
        )
        kernel(
            blocks,
            kv=far[0],
            slots=args.slots.data_ptr(),
            page_stride=far[1],
            num_slots=far[2],
            page_size=far[3],
            page_factor=far[4],
            page_shift=far[5],
            window_kv=window[0],
            window_slots=0 if near is None else near.data_ptr(),
            window_page_stride=window[1],
            window_num_slots=window[2],
            window_page_size=window[3],
            window_page_factor=window[4],
            window_page_shift=window[5],
            q=q.data_ptr(),
            q_tail=tail,
            q_token_stride=2 * strides[0],
            q_head_stride=2 * strides[1],
            tail_token_stride=2 * tail_strides[0],
            tail_head_stride=2 * tail_strides[1],
            sink=0 if splits > 1 else sink,
            out=targets[0],
            lse=targets[1],
            scale_log2=scale_log2,
            gate=0 if gate is None else gate.data_ptr(),
            **shape,
        )
        if splits > 1:
            merge_parts(
                tokens * heads,
                splits,
                parts=targets[0],
                summaries=targets[1],
                out=results[0],
                lse=results[1],
                sink=sink,
            )

    return attend_into


def with_results(binding: Binding, attend_into: Callable[[AttendArgs, Tensor, Tensor | None], None]) -> Attend:
    heads, value_dim, device = binding.problem.spec.num_heads, int(binding.problem.spec.value_dim), binding.device

    def run(args: AttendArgs) -> tuple[Tensor, Tensor | None]:
        out, tokens = args.out, args.q.shape[0]
        if out is None:
            out = torch.empty(tokens, heads, value_dim, dtype=torch.bfloat16, device=device)
        lse = torch.empty(tokens, heads, dtype=torch.float32, device=device) if args.want_lse else None
        attend_into(args, out, lse)
        return out, lse

    return run


def bind_tilings(binding: Binding, *tilings: Tiling) -> Attend:
    return with_results(binding, launcher(binding, *tilings))
