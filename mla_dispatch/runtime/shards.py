"""Selection and attention across the ranks of a group. Every exchange has a fixed shape, and none waits for the GPU."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mla_dispatch.arithmetic import ceil_div, round_up
from mla_dispatch.formats.base import VECTOR_BYTES
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.ops.addressing import SlotArgs
from mla_dispatch.ops.attend import AttendArgs
from mla_dispatch.ops.picker import Picks
from mla_dispatch.ops.select import SelectArgs
from mla_dispatch.ops.tensors import deliver
from mla_dispatch.ops.top_k import TopKArgs
from mla_dispatch.picking import EVERY_TOKEN
from mla_dispatch.runtime.executor import Executor

LEAST_TOKENS_TO_SPLIT = 16  # below this, selecting costs about what an exchange does


class Exchange:
    """The two collectives, on bytes, since not every backend knows every dtype."""

    def __init__(self, group: Any) -> None:
        self.group, self.rank, self.world = group, dist.get_rank(group), dist.get_world_size(group)

    def gather(self, mine: Tensor) -> Tensor:
        """[world, ...], from a contiguous tensor."""
        return self._run(dist.all_gather_into_tensor, mine, (self.world, *mine.shape))

    def trade(self, parts: Tensor) -> Tensor:
        """Sends `parts[r]` to rank r, and gives what each rank sent here."""
        return self._run(dist.all_to_all_single, parts, tuple(parts.shape))

    def _run(self, collective: Callable[..., Any], sent: Tensor, shape: tuple[int, ...]) -> Tensor:
        with torch.inference_mode(False):  # gloo fills its buffers from another thread
            received = torch.empty(shape, dtype=sent.dtype, device=sent.device)
            collective(received.view(-1).view(torch.uint8), sent.view(-1).view(torch.uint8), group=self.group)
        return received


class IndexerShards(Executor):
    """Every rank holds the whole cache, and selects for some tokens. Tables may differ, so positions travel."""

    exchange: Exchange

    def select(self, args: SelectArgs) -> None:
        problem, scoring, picks = self.problem, args.scoring, args.picks
        scoring.batch = batch = self.mapped(scoring.batch)
        rank, world, tokens, step = self.exchange.rank, self.exchange.world, batch.num_tokens, batch.next_n or 1
        # The answer may depend only on what is equal on all ranks.
        if tokens < max(LEAST_TOKENS_TO_SPLIT, 2 * step):
            self.selector(args)
            return
        rows = ceil_div(tokens // step, world) * step
        mine = slice(min(rank * rows, tokens), min((rank + 1) * rows, tokens))
        widths = [problem.spec.slot_width, *([] if picks.blocks is None else [problem.spec.candidate_blocks])]
        sent = [scoring.weights.new_empty((rows, width), dtype=torch.int32) for width in widths]
        if count := mine.stop - mine.start:
            share = Picks(None, *(part[:count] for part in sent))
            self.selector(SelectArgs(scoring.piece(mine, batch.piece(mine)), share))
        positions, *blocks = (self.exchange.gather(part).flatten(0, 1)[:tokens] for part in sent)
        if picks.slots is not None:
            self.slots_at(
                SlotArgs(batch, problem.tokens_per_row, EVERY_TOKEN, problem.page_size, picks.slots, positions)
            )
        deliver(positions, picks.positions)
        if blocks:
            deliver(blocks[0], picks.blocks)


class ContextShards(Executor):
    """Every rank holds a share of each context, and attends to it with all the ranks' heads."""

    exchange: Exchange

    def select(self, args: SelectArgs) -> None:
        keys = args.scoring.weights.new_empty((len(args.scoring.q), self.problem.spec.topk), dtype=torch.int64)
        super().select(SelectArgs(args.scoring, Picks(None, keys=keys)))
        self._keep_best(keys, args.scoring.batch, args.picks)

    def top_k(self, args: TopKArgs) -> None:
        keys = torch.empty_like(args.out, dtype=torch.int64)
        self._pick_from(args.scores, args.batch, Picks(None, keys=keys))
        self._keep_best(keys, args.batch, Picks(args.out, args.positions))

    def attend(self, args: AttendArgs) -> tuple[Tensor, Tensor | None]:
        world, (tokens, heads, _) = self.exchange.world, args.q.shape
        if not tokens:
            return self.no_attention(args)
        q = args.q if args.q_rope is None else torch.cat([args.q, args.q_rope], 2)
        every_head = self.exchange.gather(q).transpose(0, 1).reshape(tokens, world * heads, -1).contiguous()
        out, lse = super().attend(replace(args, q=every_head, q_rope=None, out=None, want_lse=True, sink=None))
        assert lse is not None
        # One message for each rank: its heads' LSEs, then their outputs, each aligned as kernels want.
        count, width = tokens * heads, out.shape[2]
        start = round_up(4 * count, VECTOR_BYTES)

        def parts(messages: Tensor) -> tuple[Tensor, Tensor]:
            outs = messages[:, start : start + 2 * count * width].view(out.dtype).unflatten(1, (tokens, heads, width))
            return outs, messages[:, : 4 * count].view(torch.float32).unflatten(1, (tokens, heads))

        sent = out.new_empty((world, start + round_up(2 * count * width, VECTOR_BYTES)), dtype=torch.uint8)
        for part, whole in zip(parts(sent), (out, lse), strict=True):
            part.copy_(whole.unflatten(1, (world, heads)).transpose(0, 1))
        outs, lses = parts(self.exchange.trade(sent))
        return self.glue.merge(outs.unbind(), lses.unbind(), args.sink)

    def _keep_best(self, keys: Tensor, batch: Batch, picks: Picks) -> None:
        assert picks.slots is not None
        if batch.num_tokens:
            positions = picks.slots if picks.positions is None else picks.positions
            self.glue.keep_best(self.exchange.gather(keys), self.exchange.rank, positions)
            self.slots_at(SlotArgs(batch, 1, self.problem.share, self.problem.page_size, picks.slots, positions))


def sharded_executor(kind: str, exchange: Exchange, *arguments: Any) -> Executor:
    executor = (ContextShards if kind == "context" else IndexerShards)(*arguments)
    executor.exchange = exchange
    return executor
