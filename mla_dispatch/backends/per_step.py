"""Shares what depends only on the batch, such as a vendor's schedule, between the layers of one step."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch

from mla_dispatch.inputs.batch import Batch
from mla_dispatch.streams import capture_id, raw_stream

Value = TypeVar("Value")

EAGER = -1  # in place of a capture id


class _Memo(NamedTuple):
    stamp: Hashable
    layers: set[int]  # the addresses of the caches that it has served
    value: Any


def per_step(batch: Batch, index_tensor: torch.Tensor, key: Hashable, build: Callable[[], Value]) -> Value:
    """`build()`, called once a step. `key` names the value and everything but the batch that it depends on.

    Engines edit one Batch in place for many steps. A new step has begun when a layer's cache comes round
    again, when torch has seen an edit, or when the stream or the capture is another one.
    """
    stamp, layer = _stamp(batch), index_tensor.data_ptr()
    if stamp is None:
        return build()
    memo = batch.derived.get(key)
    if memo is None or memo.stamp != stamp or layer in memo.layers:
        memo = batch.derived[key] = _Memo(stamp, set(), build())
    memo.layers.add(layer)
    return memo.value


def _stamp(batch: Batch) -> Hashable | None:
    """Equal only while a value that was built earlier still holds. None if there is no telling."""
    table, lengths = batch.block_table, batch.seq_lens
    if table.is_inference() or lengths.is_inference():  # torch does not count their edits
        return None
    contents = table._version, lengths._version, table.data_ptr(), lengths.data_ptr()
    if not lengths.is_cuda:
        return contents
    stream = raw_stream(lengths.device.index)
    capture = capture_id(stream) if torch.cuda.is_current_stream_capturing() else EAGER
    return None if capture is None else (contents, stream, capture)
