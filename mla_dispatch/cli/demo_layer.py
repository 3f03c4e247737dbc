"""The demo's work: one attention layer on random inputs, used as an engine would."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mla_dispatch import reference
from mla_dispatch.arithmetic import ceil_div
from mla_dispatch.cli.demo_check import Check, Inputs, Pool, Results
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.runtime.plan import Plan

TOKENS_CHECKED = 4  # of each step: the reference is far slower than the kernels

Step = Callable[[], Results]


class Layer:
    def __init__(self, plan: Plan, requests: int) -> None:
        spec = plan.spec
        self.plan = plan
        self._random = torch.Generator(plan.device).manual_seed(0)
        self._lengths = [0] * requests
        self._pool = self._allocate(1 if spec.index_groups else spec.index_ratio, bool(spec.index_heads))
        self._window = self._allocate(1, index=False) if spec.window and spec.topk else None
        self._sink = self._normal(spec.num_heads).float() + 3 if spec.sinks else None
        self._check = Check(plan, self._pool, self._window, self._sink)
        self.errors = self._check.errors

    def prefill(self, prompts: Sequence[int]) -> float:
        """Caches the prompts, in ragged chunks. Returns the seconds that the kernels took."""
        self._lengths = [0] * len(prompts)
        seconds = 0.0
        for counts in _chunks(prompts, self.plan.max_tokens):
            inputs = self._advance(counts)
            step = self._stepper(inputs, partial(Batch.ragged, seq_lens=self._seq_lens(), query_lens=counts))
            seconds += self._checked(step, inputs, counts)
        return seconds

    def decode(self, steps: int) -> list[float]:
        """The seconds of each step. Where the plan allows it, one CUDA graph is replayed for them all."""
        counts = [1] * len(self._lengths)
        inputs = self._advance(counts)
        seq_lens = self._seq_lens()
        step = self._stepper(inputs, partial(Batch.decode, seq_lens=seq_lens))
        step()
        if self.plan.cudagraph:
            step = _captured(step)
        seconds = [self._checked(step, inputs, counts)]
        while len(seconds) < steps:
            for buffer, fresh in zip(inputs, self._advance(counts), strict=True):
                buffer.copy_(fresh)
            seq_lens += 1
            seconds.append(self._checked(step, inputs, counts))
        return seconds

    def _allocate(self, ratio: int, index: bool) -> Pool:
        plan = self.plan
        pages = len(self._lengths) * ceil_div(plan.max_context, ratio * plan.page_size)
        shuffled = torch.randperm(pages, generator=self._random, device=plan.device)
        return Pool(plan.allocate_cache(pages, index=index), shuffled.view(len(self._lengths), -1).int(), ratio)

    def _stepper(self, inputs: Inputs, batch_over: Callable[[Tensor], Batch]) -> Step:
        plan, spec, cache, window = self.plan, self.plan.spec, self._pool.cache, self._window
        batch, window_batch = batch_over(self._pool.table), batch_over((window or self._pool).table)
        index_key = inputs.index_key if spec.index_heads else None

        def step() -> Results:
            plan.write(cache, *self._halves(inputs.row), index_key, plan.new_slots(batch))
            options: dict[str, Any] = {"sink": self._sink} if spec.sinks else {}
            if window:
                plan.write(window.cache, *self._halves(inputs.window_row), None, plan.new_slots(window_batch, ratio=1))
                options["window"] = window.cache, plan.recent(window_batch, spec.window)
            picks, candidates = self._pick(inputs, batch)
            return Results(picks, candidates, plan.attend(cache, inputs.q, picks, **options))

        return step

    def _pick(self, inputs: Inputs, batch: Batch) -> tuple[Tensor, Tensor | None]:
        plan, spec, cache = self.plan, self.plan.spec, self._pool.cache
        if not spec.index_heads:
            return plan.recent(batch) if spec.topk else plan.recent(batch, spec.window), None
        if not spec.candidate_blocks:
            return plan.select(cache, inputs.index_q, inputs.index_weights, batch), None
        # An earlier layer, with weights of its own, picks the candidates.
        _, candidates = plan.select(cache, inputs.index_q, -inputs.index_weights, batch, return_candidates=True)
        return plan.select(cache, inputs.index_q, inputs.index_weights, batch, candidates=candidates), candidates

    def _halves(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return rows[:, : self.plan.spec.kv_lora_rank], rows[:, self.plan.spec.kv_lora_rank :]

    def _advance(self, counts: Sequence[int]) -> Inputs:
        """Gives request r `counts[r]` new tokens."""
        spec, tokens = self.plan.spec, sum(counts)
        self._lengths = [length + count for length, count in zip(self._lengths, counts, strict=True)]
        return Inputs(
            row=self._normal(tokens, spec.head_dim),
            window_row=self._normal(tokens, spec.head_dim),
            index_key=self._normal(tokens, spec.index_dim),
            index_q=self._normal(tokens, spec.index_heads, spec.index_dim),
            index_weights=self._normal(tokens, spec.index_heads).float(),
            q=self._normal(tokens, spec.num_heads, spec.head_dim),
        )

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random, device=self.plan.device, dtype=torch.bfloat16)

    def _seq_lens(self) -> Tensor:
        return self.plan.upload(self._lengths)

    def _checked(self, step: Step, inputs: Inputs, counts: list[int]) -> float:
        results, seconds = _timed(step, self.plan.device)
        seen = reference.visible_lengths(self._lengths, counts)
        completing = [token for token, (_, length) in enumerate(seen) if length % self._pool.ratio == 0]
        for token in {*torch.linspace(0, len(seen) - 1, TOKENS_CHECKED).long().tolist(), *completing[-1:]}:
            self._check.compare(inputs, results, token, *seen[token])
        return seconds


def _chunks(prompts: Sequence[int], budget: int) -> Iterator[list[int]]:
    """Each step's new tokens per request, first come first served."""
    left = list(prompts)
    while any(left):
        counts: list[int] = []
        for remaining in left:
            counts.append(min(remaining, budget - sum(counts)))
        left = [remaining - count for remaining, count in zip(left, counts, strict=True)]
        yield counts


def _captured(step: Step) -> Step:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()

    def replay() -> Results:
        graph.replay()
        return results

    return replay


def _timed(step: Step, device: torch.device) -> tuple[Results, float]:
    if device.type == "cpu":
        began = time.perf_counter()
        return step(), time.perf_counter() - began
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    results = step()
    end.record()
    end.synchronize()
    return results, start.elapsed_time(end) / 1e3
