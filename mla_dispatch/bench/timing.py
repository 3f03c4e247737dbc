"""Clocks. Each times `call(i)`, which runs on the i-th set of inputs, and returns what the last call gave."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mla_dispatch.bench.results import Rates

Outputs = tuple[Tensor, ...]
Call = Callable[[int], Outputs]

SLOW_MICROSECONDS = 2000  # such a call hides its launch, and is repeated less
FEW_REPEATS = 5
HEAVY_MICROSECONDS = 500  # such calls can reach the power limit, and would inherit the clock of what ran before them
SETTLING_MICROSECONDS = 100_000
IDLE_REPEATS = 25
TICK_MICROSECONDS = 0.032  # of the events' clock
HOST_CALLS = 48  # too few to fill the launch queue, which would make the host wait


class Timing(NamedTuple):
    samples: Sequence[float]  # microseconds per call
    method: str
    outputs: Outputs
    last_set: int

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        ordered, quarter = sorted(self.samples), len(self.samples) // 4
        return (ordered[-1 - quarter] - ordered[quarter]) / self.median


def poison(outputs: Outputs) -> None:
    for tensor in outputs:
        tensor.fill_(torch.nan if tensor.is_floating_point() else 255 if tensor.dtype == torch.uint8 else -2)


class Timer:
    """On a GPU, use it with a side stream current: the default stream cannot be captured."""

    def __init__(self, device: torch.device, repeats: int) -> None:
        self.device = device
        self.repeats = repeats
        self.on_gpu = device.type == "cuda"
        l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size if self.on_gpu else 0
        self._filler = torch.ones(l2_bytes, dtype=torch.float32, device=device)  # four times the L2
        self._spacer = torch.zeros(1024, device=device)
        self._idle: dict[tuple[int, bool], float] = {}  # what a cycle takes with no call in it
        self._last_graph: torch.cuda.CUDAGraph | None = None

    def synchronize(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize(self.device)

    def on_device(self, call: Call, sets: int, *, capturable: bool) -> Timing:
        """As in a model: L2 is cold, and an ordinary kernel between calls keeps each from overlapping the next."""
        if not self.on_gpu:
            return self.end_to_end(call, sets)
        call(0)
        once = self._events(lambda: call(0), 1)[0]
        slow = once > SLOW_MICROSECONDS
        calls, repeats = (1, min(FEW_REPEATS, self.repeats)) if slow else (sets, self.repeats)
        if (calls, capturable) not in self._idle:
            self._idle[calls, capturable] = statistics.median(
                self._cycles(lambda _: (), calls, capturable, IDLE_REPEATS)[0]
            )
        settling = int(SETTLING_MICROSECONDS / (once * calls)) if once > HEAVY_MICROSECONDS else 0
        samples, outputs = self._cycles(call, calls, capturable, repeats, settling)
        times = [max(sample - self._idle[calls, capturable], TICK_MICROSECONDS) / calls for sample in samples]
        return Timing(times, "graph" if capturable else "eager", outputs, calls - 1)

    def end_to_end(self, call: Call, sets: int) -> Timing:
        """Wall time, until the device has finished."""
        samples = []
        for number in range(min(self.repeats, FEW_REPEATS + 1) + 1):
            self.synchronize()
            start = time.perf_counter()
            outputs = call(number % sets)
            self.synchronize()
            samples.append(1e6 * (time.perf_counter() - start))
        return Timing(samples[1:], "wall", outputs, number % sets)

    def on_host(self, call: Call, sets: int) -> Timing:
        """How long an eager call keeps the Python thread. Other processes only ever add, so the best runs count."""
        samples, calls = [], HOST_CALLS if self.on_gpu else 1
        for _ in range(4 * self.repeats + 1):
            self.synchronize()
            start = time.perf_counter()
            for number in range(calls):
                outputs = call(number % sets)
            samples.append(1e6 * (time.perf_counter() - start) / calls)
        return Timing(sorted(samples)[: self.repeats], "host", outputs, number % sets)

    def measure_rates(self) -> Rates:
        """The best that torch gets from this GPU, on a large copy or sum and on large matrix products."""

        def rate(work: float, run: Callable[[], object]) -> float:
            return 1e6 * work / min(self._events(run, 6))

        source = torch.randn(1 << 28, device=self.device)
        target = torch.empty_like(source)
        bandwidth = max(rate(2 * source.nbytes, lambda: target.copy_(source)), rate(source.nbytes, source.sum))
        side = 8192
        matrix = source[: side * side].view(side, side).bfloat16()
        bf16 = fp8 = rate(2 * side**3, lambda: matrix @ matrix.T)
        if torch.cuda.get_device_capability(self.device) >= (8, 9):
            small, one = matrix.to(torch.float8_e4m3fn), torch.ones((), device=self.device)
            fp8 = rate(
                2 * side**3,
                lambda: torch._scaled_mm(small, small.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True),
            )
        return Rates(bytes=bandwidth, bf16_flops=bf16, fp8_flops=fp8)

    def _cycles(
        self, call: Call, calls: int, capturable: bool, repeats: int, settling: int = 0
    ) -> tuple[list[float], Outputs]:
        def cycle() -> Outputs:
            for number in range(calls - 1):
                self._spacer.add_(1)
                call(number)
            self._spacer.add_(1)
            return call(calls - 1)

        outputs = cycle()
        run: Callable[[], object] = cycle
        if capturable:
            graph, outputs = self._capture(cycle)
            poison(outputs)
            run = graph.replay
        return self._events(run, settling + 1 + repeats)[-repeats:], outputs

    def _flush_l2(self) -> None:
        self._filler.sum()  # by reading: a write would leave dirty lines for the timed kernel to evict

    def _capture(self, cycle: Callable[[], Outputs]) -> tuple[torch.cuda.CUDAGraph, Outputs]:
        # One pool for all graphs; it lives as long as one of them does. After a failure, a new one is begun.
        previous, self._last_graph = self._last_graph, None
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool=previous.pool() if previous else None)
        try:
            outputs = cycle()
        finally:
            graph.capture_end()
        self._last_graph = graph
        return graph, outputs

    def _events(self, run: Callable[[], object], repeats: int) -> list[float]:
        pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
        for start, end in pairs:
            self._flush_l2()  # which also keeps the device busy while the host queues the timed work
            start.record()
            run()
            end.record()
        self.synchronize()
        return [1000 * start.elapsed_time(end) for start, end in pairs]
