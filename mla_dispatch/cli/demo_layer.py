"""The demo's work: one attention layer on random inputs, used as an engine would, and held to the reference."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mla_dispatch import reference
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.runtime.plan import Plan

TOKENS_CHECKED = 4  # of each step: the reference is far slower than the kernels


class Inputs(NamedTuple):
    """What a model computes for a step's new tokens, and the slots where they go."""

    latent: Tensor
    rope: Tensor
    index_key: Tensor
    index_q: Tensor
    index_weights: Tensor
    q: Tensor
    slots: Tensor


@dataclass
class Errors:
    """The worst seen so far."""

    write: float = 0.0  # relative error of the cached rows, which is their quantization
    select: float = 0.0  # share of the reference's picks that were missed
    attend: float = 0.0  # relative error, on the dequantized cache
    tokens: int = 0


class Layer:
    def __init__(self, plan: Plan, requests: int) -> None:
        self.plan = plan
        self.errors = Errors()
        self._random = torch.Generator(plan.device).manual_seed(0)
        pages = -(-plan.max_context // plan.page_size)
        self._cache = plan.allocate_cache(requests * pages)
        shuffled = torch.randperm(requests * pages, generator=self._random, device=plan.device)
        self._table = shuffled.view(requests, pages).int()
        self._lengths = [0] * requests

    def prefill(self, prompts: Sequence[int]) -> float:
        """Caches the prompts, in ragged chunks. Returns the seconds that the kernels took."""
        self._lengths = [0] * len(prompts)
        seconds = 0.0
        for counts in _chunks(prompts, self.plan.max_tokens):
            inputs = self._advance(counts)
            batch = Batch.ragged(self._table, self._seq_lens(), counts)
            seconds += self._checked(self._stepper(inputs, batch), inputs, counts)
        return seconds

    def decode(self, steps: int) -> list[float]:
        """The seconds of each step. Where the plan allows it, one CUDA graph is replayed for them all."""
        counts = [1] * len(self._lengths)
        inputs = self._advance(counts)
        seq_lens = self._seq_lens()
        step = self._stepper(inputs, Batch.decode(self._table, seq_lens))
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

    def _stepper(self, inputs: Inputs, batch: Batch) -> Callable[[], tuple[Tensor, Tensor]]:
        plan, cache = self.plan, self._cache

        def step() -> tuple[Tensor, Tensor]:
            plan.write(cache, inputs.latent, inputs.rope, inputs.index_key, inputs.slots)
            picks = plan.select(cache, inputs.index_q, inputs.index_weights, batch)
            return picks, plan.attend(cache, inputs.q, picks)

        return step

    def _advance(self, counts: Sequence[int]) -> Inputs:
        """Gives request r `counts[r]` new tokens."""
        spec, device, tokens = self.plan.spec, self.plan.device, sum(counts)
        slots = [
            reference.slots_of(pages, torch.arange(length, length + count, device=device), self.plan.page_size)
            for pages, length, count in zip(self._table, self._lengths, counts, strict=True)
        ]
        self._lengths = [length + count for length, count in zip(self._lengths, counts, strict=True)]

        def normal(*shape: int) -> Tensor:
            return torch.randn((tokens, *shape), generator=self._random, device=device, dtype=torch.bfloat16)

        return Inputs(
            latent=normal(spec.kv_lora_rank),
            rope=normal(spec.rope_dim),
            index_key=normal(spec.index_dim),
            index_q=normal(spec.index_heads, spec.index_dim),
            index_weights=normal(spec.index_heads).float(),
            q=normal(spec.num_heads, spec.head_dim),
            slots=torch.cat(slots),
        )

    def _seq_lens(self) -> Tensor:
        return torch.tensor(self._lengths, dtype=torch.int32, device=self.plan.device)

    def _checked(self, step: Callable[[], tuple[Tensor, Tensor]], inputs: Inputs, counts: list[int]) -> float:
        (picks, out), seconds = _timed(step, self.plan.device)
        seen = reference.visible_lengths(self._lengths, counts)
        for token in torch.linspace(0, len(seen) - 1, TOKENS_CHECKED).long().unique().tolist():
            request, visible = seen[token]
            self._compare(Inputs(*(tensor[token] for tensor in inputs)), request, visible, picks[token], out[token])
        return seconds

    def _compare(self, token: Inputs, request: int, visible: int, picks: Tensor, out: Tensor) -> None:
        spec, errors, pages = self.plan.spec, self.errors, self._table[request]
        kv, index = self._cache.kv, self._cache.index
        assert kv is not None
        assert index is not None
        row = reference.read_kv(kv, token.slots[None], spec.kv_lora_rank, spec.rope_dim)[0]
        errors.write = max(errors.write, reference.relative_error(row, torch.cat([token.latent, token.rope]).double()))

        scores = reference.score_row(index, pages, visible, token.index_q, token.index_weights)
        best = scores.topk(min(spec.topk, visible)).values
        # Any position that ties with the last pick would do as well.
        good = reference.slots_of(pages, (scores >= best[-1]).nonzero()[:, 0], self.plan.page_size)
        wanted = max(len(best), int((picks >= 0).sum()))
        errors.select = max(errors.select, 1 - int(torch.isin(good, picks.long()).sum()) / wanted)

        expected, _ = reference.attend(kv, token.q[None], picks[None], spec.softmax_scale, spec.kv_lora_rank)
        errors.attend = max(errors.attend, reference.relative_error(out, expected[0]))
        errors.tokens += 1


def _chunks(prompts: Sequence[int], budget: int) -> Iterator[list[int]]:
    """Each step's new tokens per request, first come first served."""
    left = list(prompts)
    while any(left):
        counts: list[int] = []
        for remaining in left:
            counts.append(min(remaining, budget - sum(counts)))
        left = [remaining - count for remaining, count in zip(left, counts, strict=True)]
        yield counts


def _captured(step: Callable[[], tuple[Tensor, Tensor]]) -> Callable[[], tuple[Tensor, Tensor]]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()

    def replay() -> tuple[Tensor, Tensor]:
        graph.replay()
        return results

    return replay


def _timed(step: Callable[[], tuple[Tensor, Tensor]], device: torch.device) -> tuple[tuple[Tensor, Tensor], float]:
    if device.type == "cpu":
        began = time.perf_counter()
        return step(), time.perf_counter() - began
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    results = step()
    end.record()
    end.synchronize()
    return results, start.elapsed_time(end) / 1e3
