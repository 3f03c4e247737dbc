"""The indexer's scores on a vendor's MQA kernels: a paged one for a few tokens of a request, a ragged one for many."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from mla_dispatch.arithmetic import pieces
from mla_dispatch.backends.padding import padded_heads
from mla_dispatch.backends.paging import Query, pager_for
from mla_dispatch.backends.per_step import per_step
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.ops.binding import Binding
from mla_dispatch.ops.scores import SCHEDULE_ROWS, ScoresArgs, width_of

# The ragged kernel spreads tokens over SMs, never keys, and needs the request's keys gathered first.
RAGGED_TOKENS = 48
MOST_SCORES = 2**31 - 1  # in one call; some kernels count them in int32
ROW_PADDING = 1024  # the most that a kernel adds to a row of scores


class Paging(NamedTuple):
    """What a paged kernel needs that is the same in every layer."""

    lengths: Tensor  # [rows, tokens in a row]
    table: Tensor
    schedule: Tensor | None
    requests: Tensor | None


class Mqa(ABC):
    """One vendor's kernels."""

    heads: tuple[int, ...] = (32, 64)
    pairs_tokens = True  # whether a row may be two tokens that share their keys
    # Most schedulers mishandle an empty row, so it scores one key. On a garbage page TMA reads zeros.
    least_length = 1
    has_ragged = False
    wants_requests = False  # each row's request, beside its pages
    schedules_by_row = False  # a schedule is (row, split) pairs, one for each SM and one that marks the end

    def sm_count(self) -> int:
        """If an engine may change how many SMs it uses between steps."""
        return 0

    def schedule(self, lengths: Tensor, requests: Tensor | None) -> Tensor | None:
        return None

    @abstractmethod
    def paged(self, query: Query, index: Tensor, weights: Tensor, paging: Paging) -> Tensor:
        """`query` and `weights` have a row for each token."""

    def ragged(self, query: Query, keys: Tensor, scales: Tensor, weights: Tensor, bounds: Tensor) -> Tensor:
        """Every token against the same contiguous keys, from `bounds[0, token]` to `bounds[1, token]`."""
        raise NotImplementedError


class Scorer:
    def __init__(self, binding: Binding, api: Mqa) -> None:
        self._api, self._pager, self._problem = api, pager_for(binding), binding.problem
        self._heads = padded_heads(binding.problem.spec.index_heads, api.heads)
        module = binding.library and binding.library.module
        self._kind = module, type(api), binding.problem.index_layout, binding.problem.visibility

    def run(self, args: ScoresArgs) -> Tensor:
        index, batch, out = args.index, args.batch, args.out
        (values, scales), weights = self._pager.quantize(args.q.detach(), args.weights.detach(), self._heads)
        parts = list(self._parts(batch))
        if len(parts) == 1:
            return self._score(index, (values, scales), weights, batch, *parts[0])
        if out is None:
            out = weights.new_empty((batch.num_tokens, width_of(self._problem, batch)))
        for tokens, request in parts:
            query = values[tokens], None if scales is None else scales[tokens]
            scores = self._score(index, query, weights[tokens], batch, tokens, request)
            if args.parts is None:
                out[tokens] = scores
            else:
                args.parts.append((tokens, scores))
        return out

    def _parts(self, batch: Batch) -> Iterator[tuple[slice, int | None]]:
        """Runs of tokens: with their one request for the ragged kernel, or with None for the paged one."""
        done, most = 0, min(SCHEDULE_ROWS[-1], MOST_SCORES // (width_of(self._problem, batch) + ROW_PADDING) // 2 * 2)
        if self._api.has_ragged and (batch.host_map is not None or batch.next_n >= RAGGED_TOKENS):
            for request, first, end in batch.spans():
                if end - first >= RAGGED_TOKENS:
                    yield from ((tokens, None) for tokens in pieces(done, first, most))
                    yield slice(first, end), request
                    done = end
        yield from ((tokens, None) for tokens in pieces(done, batch.num_tokens, most))

    def _score(
        self, index: Tensor, query: Query, weights: Tensor, batch: Batch, tokens: slice, request: int | None
    ) -> Tensor:
        if request is not None:
            keys, scales, bounds = self._pager.gather(index, batch, request, tokens)
            return self._api.ragged(query, keys, scales, weights, bounds)
        key = (*self._kind, tokens.start, tokens.stop, self._api.sm_count())
        return self._api.paged(query, index, weights, per_step(batch, index, key, lambda: self._page(batch, tokens)))

    def _page(self, batch: Batch, tokens: slice) -> Paging:
        api = self._api
        per_row = 2 if batch.next_n and batch.next_n % 2 == 0 and api.pairs_tokens else 1
        rows = (tokens.stop - tokens.start) // per_row
        # A scheduler is compiled for each multiple of 32 rows. Where ours can be padded, it is compiled twice.
        padded = SCHEDULE_ROWS[-1] if api.schedules_by_row and rows > SCHEDULE_ROWS[0] else rows
        lengths, table, requests = self._pager.rows(batch, tokens, per_row, padded, api.least_length)
        schedule = api.schedule(lengths, requests if api.wants_requests else None)
        if schedule is not None and padded > rows:
            schedule[:, 0].clamp_(max=rows)  # the end of the work is the first row that we added
        return Paging(lengths[:rows], table, schedule, requests if api.wants_requests else None)
