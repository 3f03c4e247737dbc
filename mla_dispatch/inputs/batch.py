"""Which cached positions each new token may see."""

import copy
import operator
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch

from mla_dispatch.arithmetic import pieces
from mla_dispatch.errors import InputError
from mla_dispatch.inputs.arguments import expect, refuse, within_plan
from mla_dispatch.inputs.token_map import map_on_device, token_map_of, token_maps
from mla_dispatch.picking import EVERY_TOKEN, Visibility
from mla_dispatch.problem import LIMITS, Problem

INT32 = (torch.int32,)


class Batch:
    """One step's requests. Make it with `decode` or `ragged`; it keeps the tensors and copies nothing.

    Token t belongs to `request[t]` and sees `seq_lens[request[t]] - later[t]` positions, where `later[t]`
    counts that request's new tokens after it. A decode batch implies both from `next_n`. A ragged one
    (`next_n` is 0) holds them as the two rows of `token_map`, and on the host as `host_map`.
    If its query lengths are on the device, each call makes the map from `device_query_lens`, and the host has none.

    `most_seen`, int32 [1], caps what a token sees. A graph has it, since its table is wider than the caller's.
    """

    def __init__(
        self,
        block_table: torch.Tensor,
        seq_lens: torch.Tensor,
        num_tokens: int,
        next_n: int = 0,
        query_lens: tuple[int, ...] = (),
        host_map: np.ndarray | None = None,
        token_map: torch.Tensor | None = None,
        *,
        device_query_lens: torch.Tensor | None = None,
        most_seen: torch.Tensor | None = None,
    ) -> None:
        self.block_table = block_table
        self.seq_lens = seq_lens
        self.num_tokens = num_tokens
        self.next_n = next_n
        self.query_lens = query_lens
        self.host_map = host_map
        self.token_map = token_map
        self.device_query_lens = device_query_lens
        self.most_seen = most_seen
        self.kind = "ragged" if next_n == 0 else "decode" if next_n == 1 else "speculative"
        self.derived: dict[Any, Any] = {}  # what was built from this batch, for its other layers

    @classmethod
    def decode(cls, block_table: torch.Tensor, seq_lens: torch.Tensor, next_n: int = 1) -> Self:
        """`next_n` new tokens for every request."""
        requests = _check_tables(block_table, seq_lens)
        if isinstance(next_n, bool) or not isinstance(next_n, int) or next_n < 1:
            raise InputError(f"next_n must be a positive integer, got {next_n!r}")
        return cls(block_table, seq_lens, requests * next_n, next_n)

    @classmethod
    def ragged(
        cls,
        block_table: torch.Tensor,
        seq_lens: torch.Tensor,
        query_lens: Sequence[int] | torch.Tensor,
        *,
        num_tokens: int | None = None,
    ) -> Self:
        """`query_lens[r]` new tokens for request r: prefill, chunked prefill, or a mix with decode.

        With `num_tokens`, `query_lens` is a tensor that each call reads on the device, and later rows are padding.
        """
        requests = _check_tables(block_table, seq_lens)
        if num_tokens is None:
            counts = _check_query_lens(query_lens, requests)
            return cls(block_table, seq_lens, sum(counts), 0, counts, *token_maps(counts, seq_lens))
        lens = expect("query_lens", query_lens, (requests,), (torch.int32, torch.int64), seq_lens.device)
        most = LIMITS["max_tokens"] if requests else 0
        if isinstance(num_tokens, bool) or not isinstance(num_tokens, int) or not 0 <= num_tokens <= most:
            raise InputError(f"num_tokens must be an integer from 0 to {most:,}, got {num_tokens!r}")
        return cls(block_table, seq_lens, num_tokens, device_query_lens=lens)

    def changed(self, **attributes: Any) -> "Batch":
        other = copy.copy(self)
        vars(other).update(attributes, derived={})
        return other

    def requests(self) -> torch.Tensor:
        """int32 [T]: each token's request."""
        if self.device_query_lens is not None:
            return map_on_device(self.device_query_lens, self.num_tokens)[0]
        if self.token_map is not None:
            return self.token_map[0]
        return self._token_numbers() // self.next_n

    def later(self) -> torch.Tensor:
        """int32 [T]: how many of its request's new tokens follow each token."""
        if self.device_query_lens is not None:
            return map_on_device(self.device_query_lens, self.num_tokens)[1]
        if self.token_map is not None:
            return self.token_map[1]
        return self.next_n - 1 - self._token_numbers() % self.next_n

    def tokens_seen(self) -> torch.Tensor:
        """int32 [T]: each token's position plus one, and 0 for padding."""
        return (self.seq_lens.clamp(min=0)[self.requests()] - self.later()).clamp(min=0)

    def capped(self, tokens: torch.Tensor) -> torch.Tensor:
        return tokens if self.most_seen is None else torch.minimum(tokens, self.most_seen)

    def visible(self, width: int, visibility: Visibility = EVERY_TOKEN) -> torch.Tensor:
        """int32 [T]: how many rows each token sees, from 0 to `width`."""
        return visibility.count(self.capped(self.tokens_seen())).clamp(max=width)

    def one_for_each_token(self) -> "Batch":
        """A decode batch that gives the same answers, with a copy of its request's pages for every token."""
        return Batch.decode(self.block_table[self.requests()], self.capped(self.tokens_seen()))

    def spans(self) -> list[tuple[int, int, int]]:
        """(request, first token, end token) for each request that has tokens."""
        if self.host_map is None:
            return [(r, r * self.next_n, (r + 1) * self.next_n) for r in range(len(self.seq_lens))]
        requests, firsts, counts = np.unique(self.host_map[0], return_index=True, return_counts=True)
        return list(zip(requests.tolist(), firsts.tolist(), (firsts + counts).tolist(), strict=True))

    def chunks(self, max_tokens: int) -> list[tuple[slice, "Batch"]]:
        """The batch in pieces of at most `max_tokens`, each with the tokens that it covers."""
        if self.next_n > max_tokens:  # these pieces own device maps, which a graph must make for itself
            return list(self._cut(max_tokens))
        key = ("chunks", max_tokens)
        if key not in self.derived:
            self.derived[key] = list(self._cut(max_tokens))
        return self.derived[key]

    def piece(self, tokens: slice) -> "Batch":
        """The batch of those tokens alone."""
        count, next_n = tokens.stop - tokens.start, self.next_n
        if next_n and not tokens.start % next_n and not count % next_n:
            requests = slice(tokens.start // next_n, tokens.stop // next_n)
            return self.changed(
                block_table=self.block_table[requests], seq_lens=self.seq_lens[requests], num_tokens=count
            )
        host_map, token_map = self.host_map, self.token_map
        if token_map is None:
            host_map = token_map_of((next_n,) * len(self.seq_lens))
            token_map = torch.stack([self.requests(), self.later()])
        maps = None if host_map is None else host_map[:, tokens], token_map[:, tokens]
        return Batch(self.block_table, self.seq_lens, count, 0, (), *maps, most_seen=self.most_seen)

    def _cut(self, max_tokens: int) -> Iterator[tuple[slice, "Batch"]]:
        step = max_tokens - max_tokens % self.next_n if 0 < self.next_n <= max_tokens else max_tokens
        return ((tokens, self.piece(tokens)) for tokens in pieces(0, self.num_tokens, step))

    def _token_numbers(self) -> torch.Tensor:
        return torch.arange(self.num_tokens, dtype=torch.int32, device=self.seq_lens.device)


def expect_batch(problem: Problem, batch: Batch, device: torch.device, own_pages: bool = True) -> int:
    """Checks that a plan can take `batch`, and gives its tokens. Another pool's table may be of any width."""
    if not isinstance(batch, Batch):
        raise InputError(f"batch must come from Batch.decode or Batch.ragged, got {type(batch).__name__}")
    table = batch.block_table
    if table.device != device:
        raise InputError(f"batch's block_table and seq_lens must be on {device}, got {table.device}")
    if own_pages and table.shape[1] > problem.max_pages:
        raise InputError(
            f"batch's block_table spans {table.shape[1] * problem.page_size} positions, and the plan was made for "
            f"max_context={problem.max_context}; pass block_table[:, :{problem.max_pages}], or plan for more"
        )
    return within_plan(problem, "batch", batch.num_tokens)


def _check_tables(block_table: torch.Tensor, seq_lens: torch.Tensor) -> int:
    if not isinstance(block_table, torch.Tensor) or block_table.dim() != 2 or block_table.dtype != torch.int32:
        refuse("block_table", block_table, ("requests", "pages"), INT32, "the plan's device")
    requests = expect("block_table", block_table, block_table.shape, INT32, block_table.device).shape[0]
    expect("seq_lens", seq_lens, (requests,), INT32, block_table.device)
    return requests


def _check_query_lens(query_lens: Sequence[int] | torch.Tensor, requests: int) -> tuple[int, ...]:
    expected = f"query_lens must be a list of {requests} non-negative ints, one for each row of block_table"
    if isinstance(query_lens, torch.Tensor) and query_lens.is_cuda:
        raise InputError(f"{expected}, got a device tensor, which cannot be read without a sync; give num_tokens= too")
    try:
        counts = tuple([count if isinstance(count, int) else operator.index(count) for count in query_lens])
    except TypeError:
        raise InputError(f"{expected}, got {query_lens!r}") from None
    if len(counts) != requests or any(count < 0 for count in counts):
        raise InputError(f"{expected}, got {list(counts)}")
    if sum(counts) > LIMITS["max_tokens"]:
        raise InputError(f"query_lens sum to {sum(counts):,}, above the limit of {LIMITS['max_tokens']:,} tokens")
    return counts
