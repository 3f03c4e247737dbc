"""`attend`: attention over the rows at each token's slots."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from mla_dispatch import reference
from mla_dispatch.errors import InputError
from mla_dispatch.inputs.arguments import STRIDED, expect, expect_out, expect_rows, refuse, within_plan
from mla_dispatch.inputs.cache import Cache
from mla_dispatch.ops import values
from mla_dispatch.ops.samples import Draw, Measure, Scratch
from mla_dispatch.ops.tensors import BF16, FP32, INT32, Result, aligned_rows, dense, if_dense
from mla_dispatch.problem import Problem

Query = Tensor | tuple[Tensor, Tensor | None]
Window = tuple[Cache, Tensor]

SAMPLE_WINDOW_PAGE = 256
WIDEST_FULL_LIST = 2176  # wider ones list every entry, and are mostly empty in all but the longest contexts
REHEARSED_TOKENS = 512  # warm-up gives a `by_shape` kernel every count up to here


@dataclass(slots=True)
class AttendArgs:
    kv: Tensor
    q: Tensor
    slots: Tensor  # as wide as spec.slot_width or, for a kernel with narrow_slots, from 1 to that
    out: Tensor | None = None
    want_lse: bool = False
    # Only for a kernel with split_query. `q` is then the latent half, and both have any strides that keep rows aligned.
    q_rope: Tensor | None = None
    sink: Tensor | None = None  # fp32 [heads]. It scales the output by sigmoid(lse - sink), and is not in the LSE
    window_kv: Tensor | None = None  # in the format of `kv`, with its own page size and stride
    window_slots: Tensor | None = None  # as `slots`, with problem.window for the width

    def check_values(self, problem: Problem) -> None:
        values.check_slots("slots", self.slots, self.kv)
        if self.window_kv is not None and self.window_slots is not None:
            values.check_slots("window's slots", self.window_slots, self.window_kv)


# Gives the output, in `out` or in a tensor of the kernel's own, and the LSE if it is wanted.
Attend = Callable[[AttendArgs], tuple[Tensor, Tensor | None]]


def results(problem: Problem, tokens: int, heads: int, want_lse: bool) -> list[Result]:
    out: Result = (tokens, heads, int(problem.spec.value_dim)), torch.bfloat16
    return [out, ((tokens, heads), torch.float32)] if want_lse else [out]


def pools(problem: Problem, cache: Any, slots: Any, window: Any) -> tuple[Cache, Tensor, Window | None]:
    """The first pool, its slots, and the second pool. A window that stands alone becomes the first."""
    if not problem.spec.window:
        raise InputError("this plan has no window; give its ModelSpec window=, the most slots in that list")
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise InputError(f"window must be a pair, (cache, slots), got {type(window).__name__}")
    near, near_slots = window
    if problem.window:
        if slots is None and _width(near_slots) >= 0:
            cache, slots = near, near_slots[:, :0]
        return cache, slots, (near, near_slots)
    if slots is not None and _width(slots):
        raise InputError("this layer has only a window (topk is 0), so it takes one list; pass slots=None")
    return near, near_slots, None


def arguments(
    problem: Problem,
    device: torch.device,
    cache: Cache,
    q: Query,
    slots: Tensor,
    sink: Tensor | None,
    window: Window | None,
    outs: Sequence[Tensor | None],
) -> AttendArgs:
    """`outs` has an entry for the output, and one for the LSE if it is wanted."""
    spec, heads, q_rope, out, want_lse = problem.spec, problem.spec.num_heads, None, outs[0], len(outs) > 1
    if isinstance(q, tuple | list) and len(q) == 2:
        tokens = expect_rows("q[0]", q[0], (heads, spec.kv_lora_rank), BF16, device)
        if spec.rope_dim or q[1] is not None:
            expect("q[1]", q[1], (tokens, heads, spec.rope_dim), BF16, device)
        q, q_rope = (
            (aligned_rows(q[0]), aligned_rows(q[1])) if spec.rope_dim and q[1] is not None else (dense(q[0]), None)
        )
    else:
        tokens = expect_rows("q", q, (heads, spec.head_dim), BF16, device)
        q = dense(q)
    slots = _slot_list("slots", slots, within_plan(problem, "q", tokens), spec.slot_width, device)
    if want_lse and outs[1] is not None:
        expect_out("out[1]", outs[1], (tokens, heads), FP32, device)
    if out is not None:
        expect_out("out", out, (tokens, heads, spec.value_dim), BF16, device)
        if out.data_ptr() == q.data_ptr():  # a kernel may write one part of a row before it has read another
            out = None
    args = AttendArgs(cache.part("kv"), q, slots, if_dense(out), want_lse, q_rope)
    if sink is not None:
        if not spec.sinks:
            raise InputError("this plan's kernels were chosen without sinks; give its ModelSpec sinks=True")
        args.sink = dense(expect("sink", sink, (heads,), FP32, device))
    if window is not None:
        args.window_kv = window[0].part("kv")
        args.window_slots = _slot_list("window's slots", window[1], tokens, problem.window, device)
        if args.window_kv.shape[2] != args.kv.shape[2]:
            raise InputError(
                f"both pools must have rows of {args.kv.shape[2]}, got {args.window_kv.shape[2]} in window"
            )
    return args


def completed(kernel: Attend, features: Collection[str], problem: Problem) -> Attend:
    """`kernel`, behind whatever it takes to do without the shortcuts that it lacks."""
    splits, narrow = "split_query" in features, "narrow_slots" in features

    def run(args: AttendArgs) -> tuple[Tensor, Tensor | None]:
        if args.q_rope is not None and not splits:
            args = replace(args, q=torch.cat([args.q.detach(), args.q_rope.detach()], 2).contiguous(), q_rope=None)
        if not narrow:
            args.slots = _widened(args.slots, problem.spec.slot_width)
            if args.window_slots is not None:
                args.window_slots = _widened(args.window_slots, problem.window)
        return kernel(args)

    return kernel if splits and narrow else run


def sample(draw: Draw, kernel: Attend) -> Measure:
    spec, kv, window = draw.spec, draw.filled_kv(), None
    q = draw.normal(draw.tokens, spec.num_heads, spec.head_dim, std=1 / (spec.softmax_scale * spec.head_dim**0.5))
    args = AttendArgs(kv, q, _sample_slots(draw, spec.slot_width), want_lse=True)
    if spec.sinks:
        args.sink = draw.normal(spec.num_heads, std=4).float()
    if draw.problem.window:
        window = args.window_kv, args.window_slots = (
            draw.filled_kv(SAMPLE_WINDOW_PAGE),
            _sample_slots(draw, spec.window),
        )
    out, lse = kernel(args)

    def measure() -> float:
        options: Any = {"value_dim": spec.value_dim, "sink": args.sink, "window": window}
        expected, expected_lse = reference.attend(kv, q, args.slots, spec.softmax_scale, spec.kv_lora_rank, **options)
        empty = expected_lse.isinf()
        if lse is None or not torch.equal(lse == -math.inf, empty):
            return math.inf
        return max(reference.relative_error(out, expected), reference.relative_error(lse[~empty], expected_lse[~empty]))

    return measure


def warm_up(scratch: Scratch, tokens: int) -> Iterator[AttendArgs]:
    spec, zeros = scratch.problem.spec, scratch.zeros
    q = zeros(tokens, spec.num_heads, spec.head_dim)
    queries = [(q, None), *[(q[..., : spec.kv_lora_rank], q[..., spec.kv_lora_rank :])] * bool(spec.rope_dim)]
    sinks = [None, *[zeros(spec.num_heads, dtype=torch.float32)] * spec.sinks]
    near = None if scratch.window is None else zeros(tokens, spec.window, dtype=torch.int32)
    lists = [zeros(tokens, width, dtype=torch.int32) for width in {1, spec.slot_width}]
    for slots, want_lse, (latent, rope), sink in itertools.product(lists, (False, True), queries, sinks):
        halves = (latent, None) if rope is None else (aligned_rows(latent), aligned_rows(rope))
        yield AttendArgs(scratch.kv, halves[0], slots, None, want_lse, halves[1], sink, scratch.window, near)


def _width(slots: object) -> int:
    return slots.shape[1] if isinstance(slots, Tensor) and slots.dim() == 2 and slots.layout == STRIDED else -1


def _slot_list(name: str, slots: Tensor, tokens: int, most: int, device: torch.device) -> Tensor:
    width = _width(slots)
    if not 0 <= width <= most or slots.shape[0] != tokens or slots.dtype != torch.int32 or slots.device != device:
        refuse(name, slots, (tokens, f"at most {most}"), INT32, device)
    return dense(slots) if width else _widened(slots, 1)


def _widened(slots: Tensor, width: int) -> Tensor:
    return slots if slots.shape[1] == width else pad(slots, (0, width - slots.shape[1]), value=-1)


def _sample_slots(draw: Draw, width: int) -> Tensor:
    slots = torch.full((draw.tokens, width), -1, dtype=torch.int32, device=draw.device)
    for token in range(draw.tokens):
        count = 0 if token == 2 else min(width, draw.slots) // (1 + token % 3)
        slots[token, draw.shuffled(width)[:count]] = draw.shuffled(draw.slots)[:count]
    return slots
