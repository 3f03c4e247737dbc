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
FEW_REPEATS = 3
WARM_CALLS = 16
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
        self.l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size if self.on_gpu else 0
        self._filler = torch.ones(self.l2_bytes, dtype=torch.float32, device=device)  # four times the L2
        self._last_graph: torch.cuda.CUDAGraph | None = None

    def synchronize(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize(self.device)

    def on_device(self, call: Call, sets: int, *, warm: bool, capturable: bool) -> Timing:
        if not self.on_gpu:
            return self.end_to_end(call, sets)
        call(0)
        slow = self._events(lambda: call(0), self._flush_l2, 1)[0] > SLOW_MICROSECONDS
        order = [0] if slow else [number % sets for number in range(WARM_CALLS if warm else sets)]
        repeats = min(FEW_REPEATS, self.repeats) if slow else self.repeats

        def cycle() -> Outputs:
            for number in order[:-1]:
                call(number)
            return call(order[-1])

        outputs = cycle()
        run: Callable[[], object] = cycle
        if capturable:
            graph, outputs = self._capture(cycle)
            poison(outputs)
            run = graph.replay
        # Either way the device is busy while the host queues the timed work.
        samples = self._events(run, run if warm else self._flush_l2, repeats + 1)[1:]
        method = "graph" if capturable else "eager"
        return Timing([sample / len(order) for sample in samples], method, outputs, order[-1])

    def end_to_end(self, call: Call, sets: int) -> Timing:
        """Wall time, until the device has finished."""
        samples = []
        for number in range(min(self.repeats, 2 * FEW_REPEATS) + 1):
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
            return 1e6 * work / min(self._events(run, self._flush_l2, 6))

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

    def _events(self, run: Callable[[], object], before: Callable[[], object], repeats: int) -> list[float]:
        pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
        for start, end in pairs:
            before()
            start.record()
            run()
            end.record()
        self.synchronize()
        return [1000 * start.elapsed_time(end) for start, end in pairs]
