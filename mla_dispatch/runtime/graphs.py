"""Runs decode steps from CUDA graphs, one for each of a few batch sizes."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from mla_dispatch.errors import ConfigError, InputError, require_positive_int
from mla_dispatch.inputs.arguments import expect
from mla_dispatch.inputs.batch import Batch, expect_batch
from mla_dispatch.inputs.staging import HostInts
from mla_dispatch.inputs.token_map import NOT_A_TOKEN
from mla_dispatch.ops.write import SLOT_DTYPES
from mla_dispatch.runtime.plan import Plan


class DecodeGraphs:
    """Captures `step(batch, slots, *inputs)` at each of `batch_sizes`, and pads a call to the next one.

    `inputs` and the step's result, a tensor or a tuple of them, have a row for each token. `examples` give the
    inputs' dtypes and the shapes of their rows. Capture runs on padding alone, so it writes to no cache.
    A larger batch runs eagerly, and so does every batch if `plan.cudagraph` is false.
    """

    def __init__(
        self,
        plan: Plan,
        step: Callable[..., Any],
        examples: Sequence[Tensor],
        batch_sizes: Iterable[int],
        *,
        next_n: int = 1,
    ) -> None:
        if not isinstance(plan, Plan):
            raise ConfigError(f"plan must come from md.plan, got {type(plan).__name__}")
        if not callable(step):
            raise ConfigError(f"step must be a function of (batch, slots, *inputs), got {type(step).__name__}")
        sizes = _checked_sizes(plan, batch_sizes, next_n)
        listed = isinstance(examples, Collection) and not isinstance(examples, Tensor)
        if not listed or not all(isinstance(row, Tensor) and row.dim() for row in examples):
            raise ConfigError("examples must be a list of tensors [tokens, ...], one for each of the step's inputs")
        self._plan, self._step, self._next_n = plan, step, next_n
        self._rows = [(tuple(example.shape[1:]), example.dtype) for example in examples]
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Any]] = {}
        if plan.cudagraph:
            with torch.cuda.device(plan.device), plan._workspace, torch.no_grad():
                self._allocate(sizes[-1])
                self._capture(sizes)

    @property
    def batch_sizes(self) -> tuple[int, ...]:
        """The sizes that were captured."""
        return tuple(sorted(self._graphs))

    @torch.no_grad()
    def __call__(self, block_table: HostInts, seq_lens: HostInts, slots: HostInts, *inputs: Tensor) -> Any:
        """One step. The first three may be on the device, or on the host in any form that `Plan.upload` takes."""
        plan = self._plan
        batch = Batch.decode(self._on_device(block_table), self._on_device(seq_lens), self._next_n)
        slots = self._on_device(slots)
        self._check(batch, slots, inputs)
        size = min((size for size in self._graphs if size >= len(batch.seq_lens)), default=None)
        if size is None or not plan.cudagraph:
            return self._step(batch, slots, *inputs)
        graph, result = self._graphs[size]
        with torch.cuda.device(plan.device), plan._workspace:  # the graph uses the workspace, as an eager call does
            self._load(batch, slots, inputs, size)
            graph.replay()
            return _first_rows(result, batch.num_tokens)

    def _on_device(self, values: HostInts) -> Tensor:
        return values if isinstance(values, Tensor) and values.is_cuda else self._plan.upload(values)

    def _check(self, batch: Batch, slots: Tensor, inputs: Sequence[Tensor]) -> None:
        device = self._plan.device
        tokens = expect_batch(self._plan._problem, batch, device)
        expect("slots", slots, (tokens,), SLOT_DTYPES, device)
        if len(inputs) != len(self._rows):
            raise InputError(f"the step takes {len(self._rows)} inputs, one for each example, got {len(inputs)}")
        for number, (tensor, (row, dtype)) in enumerate(zip(inputs, self._rows, strict=True)):
            expect(f"inputs[{number}]", tensor, (tokens, *row), (dtype,), device)

    @torch.inference_mode(False)
    def _allocate(self, requests: int) -> None:
        plan, tokens = self._plan, requests * self._next_n
        self._table = torch.zeros(requests, plan._problem.max_pages, dtype=torch.int32, device=plan.device)
        self._lengths = torch.zeros(requests, dtype=torch.int32, device=plan.device)
        self._most_seen = torch.zeros(1, dtype=torch.int32, device=plan.device)
        self._pages = -1  # of the last call's table
        self._slots = torch.full((tokens,), -1, dtype=torch.int64, device=plan.device)
        self._inputs = [torch.zeros(tokens, *row, dtype=dtype, device=plan.device) for row, dtype in self._rows]

    def _capture(self, sizes: Sequence[int]) -> None:
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        for size in reversed(sizes):  # the largest first, so that the others fit in its memory
            tokens = size * self._next_n
            batch = Batch.decode(self._table[:size], self._lengths[:size], self._next_n)
            batch.most_seen = self._most_seen
            arguments = batch, self._slots[:tokens], *(tensor[:tokens] for tensor in self._inputs)
            with torch.cuda.stream(stream):
                _check_result(self._step(*arguments), tokens)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                self._graphs[size] = graph, self._step(*arguments)
        torch.cuda.current_stream().wait_stream(stream)

    def _load(self, batch: Batch, slots: Tensor, inputs: Sequence[Tensor], size: int) -> None:
        (requests, pages), tokens = batch.block_table.shape, batch.num_tokens
        self._table[:requests, :pages] = batch.block_table
        if pages != self._pages:
            self._narrow_to(pages)
        # Each draft that overhangs the table sees all of it, as in an eager call.
        torch.clamp(batch.seq_lens, max=self._tokens_spanned + self._next_n, out=self._lengths[:requests])
        for buffer, tensor in zip((self._slots, *self._inputs), (slots, *inputs), strict=True):
            buffer[:tokens] = tensor
        if requests < size:
            self._lengths[requests:size].zero_()
            self._slots[tokens : size * self._next_n].fill_(-1)

    def _narrow_to(self, pages: int) -> None:
        spanned = self._plan._problem.storage.position(pages * self._plan.page_size)
        self._pages, self._tokens_spanned = pages, min(spanned, NOT_A_TOKEN // 2)  # which int32 holds
        self._most_seen.fill_(self._tokens_spanned)
        self._table[:, pages:] = 0  # an indexer may read a little past the last page, and must find one there


def _checked_sizes(plan: Plan, batch_sizes: Iterable[int], next_n: int) -> list[int]:
    require_positive_int("next_n", next_n)
    sizes = list(batch_sizes) if isinstance(batch_sizes, Iterable) else []
    if not sizes:
        raise ConfigError(f"batch_sizes must be a list of request counts, such as [1, 2, 4, 8], got {batch_sizes!r}")
    for size in sizes:
        require_positive_int("each of batch_sizes", size)
    if max(sizes) * next_n > plan.max_tokens:
        raise ConfigError(
            f"batch_sizes reach {max(sizes) * next_n} tokens, and the plan was made for max_tokens={plan.max_tokens}"
        )
    return sorted(set(sizes))


def _check_result(result: Any, tokens: int) -> None:
    parts = result if isinstance(result, tuple | list) else [result]
    if not all(isinstance(part, Tensor) and part.shape[:1] == (tokens,) for part in parts):
        raise ConfigError("step must return a tensor, or a tuple of tensors, with a row for each token")


def _first_rows(result: Any, tokens: int) -> Any:
    """Copies, since the next replay overwrites the result."""
    if isinstance(result, Tensor):
        return result[:tokens].clone()
    parts = [part[:tokens].clone() for part in result]
    return parts if isinstance(result, list) else tuple(parts)
