"""What several kernels do alike: start, and find what a token sees."""

from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from mla_dispatch.kernels.triton import launch

FIRST_SM_WITH_OVERLAP = tl.constexpr(launch.FIRST_SM_WITH_OVERLAP)


def _interpreted_range(start: Any, stop: Any, step: Any = 1, num_stages: int | None = None) -> Iterator[Any]:
    while start < stop:
        yield start
        start = start + step


# For bounds known only at run time, which the interpreter's own `range` cannot read under NumPy 2.4.
dynamic_range = _interpreted_range if triton.knobs.runtime.interpret else tl.range


@triton.jit
def await_inputs(SM: tl.constexpr) -> None:
    """Every kernel starts with this: it is launched while the one before it may still be running."""
    if SM >= FIRST_SM_WITH_OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def locate(
    token: tl.tensor, token_map: tl.tensor, map_stride: tl.tensor, next_n: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A token's request, and how many of that request's new tokens follow it."""
    if next_n == 0:
        request = tl.load(token_map + token)
        later = tl.load(token_map + map_stride + token)
    else:
        request = token // next_n
        later = next_n - 1 - token % next_n
    return request, later


@triton.jit
def visible_length(
    seq_lens: tl.tensor, length_step: tl.tensor, request: tl.tensor, later: tl.tensor, width: tl.tensor
) -> tl.tensor:
    length = tl.load(seq_lens + request.to(tl.int64) * length_step)
    return tl.minimum(tl.maximum(length, later) - later, width)
