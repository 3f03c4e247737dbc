"""The map from a ragged batch's tokens to its requests: each token's request, then how many follow it there."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mla_dispatch.inputs.staging import upload

NOT_A_TOKEN = 1 << 30  # as the count of later tokens, for a row past the query lengths' sum


def token_map_of(query_lens: Sequence[int]) -> np.ndarray:
    counts = np.asarray(query_lens, dtype=np.int64)
    request = np.repeat(np.arange(len(counts)), counts)
    later = np.cumsum(counts)[request] - 1 - np.arange(len(request))
    return np.stack([request, later]).astype(np.int32)


def map_on_device(query_lens: Tensor, tokens: int) -> Tensor:
    ends = query_lens.clamp(0, tokens).cumsum(0)
    numbers = torch.arange(tokens, device=ends.device)
    request = torch.searchsorted(ends, numbers, right=True).clamp(max=len(ends) - 1)
    later = ends[request] - 1 - numbers
    return torch.stack([request, later.where(later >= 0, NOT_A_TOKEN)]).int()


def token_maps(query_lens: Sequence[int], seq_lens: Tensor) -> tuple[np.ndarray, Tensor]:
    """The map on the host, and on the device of `seq_lens`."""
    if torch.compiler.is_dynamo_compiling():
        return _traced_map(seq_lens, query_lens, True).numpy(), _traced_map(seq_lens, query_lens, False)
    host_map = token_map_of(query_lens)
    return host_map, upload(host_map, seq_lens.device)


@torch.library.custom_op("mla_dispatch::token_map", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _traced_map(seq_lens: Tensor, query_lens: Sequence[int], on_host: bool) -> Tensor:
    return upload(token_map_of(query_lens), torch.device("cpu") if on_host else seq_lens.device)


@_traced_map.register_fake
def _(seq_lens: Tensor, query_lens: Sequence[int], on_host: bool) -> Tensor:
    return seq_lens.new_empty((2, sum(query_lens)), device="cpu" if on_host else seq_lens.device)
