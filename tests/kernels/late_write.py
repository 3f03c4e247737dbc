"""A kernel that lets the next one start at once, and writes that one's input much later."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, globaltimer

DELAY_NANOSECONDS = tl.constexpr(20_000_000)


@triton.jit
def _copy_late(target, source, words, BLOCK: tl.constexpr):
    gdc_launch_dependents()
    start = globaltimer()
    now = start
    while now - start < DELAY_NANOSECONDS:
        now = globaltimer()
    at = tl.arange(0, BLOCK) + (now < 0)  # ties the copy to the clock, so that it stays behind the loop
    tl.store(target + at, tl.load(source + at, at < words), at < words)


def copy_late(target, source):
    _copy_late[(1,)](target, source, target.numel(), triton.next_power_of_2(target.numel()), num_warps=1)
