"""Rotates a V3.2 or GLM-5 layer's queries, and quantizes the indexer's, to the values that vLLM's kernel gives.

That one launches three programs for each token and head, and a prompt waits for the launches.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.platforms import current_platform
from vllm.triton_utils import tl, triton

from mla_dispatch.arithmetic import ceil_div

HEADS_IN_A_TILE = 16
FAST_ALREADY = 100  # from this SM version on, vLLM has another kernel


def prepare_queries(stock: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """In the place of `fused_q`."""
    if options["quantize_mqa"] or current_platform.has_device_capability(FAST_ALREADY):
        return stock(*arguments, **options)
    positions, rope, turns, index_q, index_turns, _, _, weights, softmax_scale, head_scale = arguments
    rotated, quantized, scaled = rope.new_empty(rope.shape), None, None
    index: tuple[Any, ...] = (None,) * 5 + (0,) * 4
    index_heads = index_dim = index_rope = 0
    if options["has_indexer"]:
        (_, index_heads, index_dim), index_rope = index_q.shape, index_turns.shape[1]
        quantized = index_q.new_empty(index_q.shape, dtype=torch.float8_e4m3fn)
        scaled = weights.new_empty(weights.shape, dtype=torch.float32)
        index = index_q, index_turns, weights, quantized, scaled, *_strides(index_q, index_turns), weights.stride(0)
    overlap = current_platform.is_arch_support_pdl()
    tiles = ceil_div(rope.shape[1], HEADS_IN_A_TILE) + ceil_div(index_heads, HEADS_IN_A_TILE)
    _prepare[len(positions), tiles](
        *(positions, rope, turns, rotated, *_strides(rope, turns), *index, softmax_scale, head_scale),
        *(*rope.shape[1:], index_heads, index_dim, index_rope, options["index_rope_interleave"]),
        *(HEADS_IN_A_TILE, overlap),
        **({"launch_pdl": True} if overlap else {}),
    )
    return quantized, scaled, rotated


def _strides(q: Tensor, turns: Tensor) -> tuple[int, int, int]:
    return q.stride(0), q.stride(1), turns.stride(0)


@triton.jit
def _rotated(
    rows: tl.tensor,
    present: tl.tensor,
    turn: tl.tensor,
    WIDTH: tl.constexpr,
    ROPE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """The first ROPE columns turn. `turn` points at the position's cosines, which its sines follow."""
    columns = tl.arange(0, WIDTH)[None, :]
    values = tl.load(rows + columns, present, 0.0).to(tl.float32)
    if INTERLEAVED:
        pairs = tl.arange(0, WIDTH // 2)[None, :]
        cos, sin = _cos_sin(turn + pairs, pairs < ROPE // 2, ROPE)
        even, odd = tl.split(values.reshape(rows.shape[0], WIDTH // 2, 2))
        values = tl.join(even * cos - odd * sin, odd * cos + even * sin).reshape(rows.shape[0], WIDTH)
    else:
        cos, sin = _cos_sin(turn + columns % (ROPE // 2), columns < ROPE, ROPE)
        partners = tl.load(rows + (columns + ROPE // 2) % ROPE, present, 0.0).to(tl.float32)
        values = values * cos + partners * tl.where(columns < ROPE // 2, -sin, sin)
    return values


@triton.jit
def _cos_sin(places: tl.tensor, turning: tl.tensor, ROPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(places, turning, 1.0).to(tl.float32), tl.load(places + ROPE // 2, turning, 0.0).to(tl.float32)


@triton.jit
def _prepare(
    positions: tl.tensor,
    rope: tl.tensor,
    turns: tl.tensor,
    rotated: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    turn_stride: tl.tensor,
    index_q: tl.tensor,
    index_turns: tl.tensor,
    weights: tl.tensor,
    quantized: tl.tensor,
    scaled: tl.tensor,
    index_token_stride: tl.tensor,
    index_head_stride: tl.tensor,
    index_turn_stride: tl.tensor,
    weight_stride: tl.tensor,
    softmax_scale: tl.tensor,
    head_scale: tl.tensor,
    HEADS: tl.constexpr,
    ROPE: tl.constexpr,
    INDEX_HEADS: tl.constexpr,
    INDEX_DIM: tl.constexpr,
    INDEX_ROPE: tl.constexpr,
    INDEX_INTERLEAVED: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE
    position = tl.load(positions + token)
    if first < HEADS:
        heads = first + tl.arange(0, TILE)[:, None]
        rows = rope + token * token_stride + heads * head_stride
        values = _rotated(rows, heads < HEADS, turns + position * turn_stride, ROPE, ROPE, True)
        tl.store(rotated + (token * HEADS + heads) * ROPE + tl.arange(0, ROPE)[None, :], values, heads < HEADS)
    elif INDEX_HEADS > 0:
        index_heads = first - (HEADS + TILE - 1) // TILE * TILE + tl.arange(0, TILE)[:, None]
        present, places = index_heads < INDEX_HEADS, token * INDEX_HEADS + index_heads
        index_rows = index_q + token * index_token_stride + index_heads * index_head_stride
        turn = index_turns + position * index_turn_stride
        exact = _rotated(index_rows, present, turn, INDEX_DIM, INDEX_ROPE, INDEX_INTERLEAVED)
        largest = tl.maximum(tl.max(tl.abs(exact), 1, keep_dims=True), 1e-4)
        exponent = tl.ceil(tl.log2(tl.div_rn(largest, 448.0)))
        codes = (exact * tl.exp2(-exponent)).to(tl.float8e4nv)
        tl.store(quantized + places * INDEX_DIM + tl.arange(0, INDEX_DIM)[None, :], codes, present)
        weight = tl.load(weights + token * weight_stride + index_heads, present, 0.0).to(tl.float32)
        tl.store(scaled + places, weight * tl.exp2(exponent) * softmax_scale * head_scale, present)
