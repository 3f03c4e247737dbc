"""Which form of each kernel a problem gets on a GPU."""

from typing import NamedTuple

from triton import next_power_of_2

from mla_dispatch.formats import INDEX_FP4
from mla_dispatch.inputs.cache import page_alignment
from mla_dispatch.kernels.triton import attend, scores, top_k, write
from mla_dispatch.kernels.triton.launch import Program, program
from mla_dispatch.kernels.triton.numerics import FIRST_SM_WITH_E4M3
from mla_dispatch.problem import Problem


class Hardware(NamedTuple):
    sm: int
    sm_count: int
    shared_memory: int


class Tile(NamedTuple):
    keys: int
    warps: int
    stages: int
    blocks_per_sm: int


# The interpreter pays for each operation, whatever its size.
INTERPRETER = Hardware(sm=0, sm_count=2, shared_memory=0)
INTERPRETER_TILE = Tile(256, 4, 1, 2)

LARGE_SHARED_MEMORY = 200 << 10  # SM90 and SM100 have 227 KiB, SM80 163, and the others 99

# By (large shared memory, the product's columns: tokens x heads).
SCORE_TILES = {
    (True, 64): Tile(64, 4, 5, 4),
    (True, 128): Tile(64, 4, 5, 3),
    (True, 256): Tile(64, 4, 5, 2),
    (False, 64): Tile(64, 4, 5, 2),
    (False, 128): Tile(64, 4, 3, 2),
}
LEAST_DOT_SIZE = 16
MOST_GROUP = 4
QUANTIZE_ROWS = 16

# By (large shared memory, heads in a block).
ATTEND_TILES = {
    (True, 16): Tile(64, 4, 2, 2),
    (True, 32): Tile(64, 8, 2, 1),
    (False, 16): Tile(32, 4, 2, 1),
}
MOST_SPLITS = 32
MERGE_DIMS = 256

MOST_CHUNKS = 32
TOP_K_BLOCK = 2048
TOP_K_BLOCKS_PER_SM = 2


def write_program(problem: Problem) -> Program:
    layout = problem.kv_layout
    return program(
        write.write,
        write.SIGNATURE,
        LATENT=layout.latent_dim,
        ROPE=layout.rope_dim,
        ROPE_OFFSET=layout.rope_offset,
        ROW_BYTES=problem.row_bytes,
        QUANTIZED=layout.quantized,
        DIM=problem.spec.index_dim,
        FP4=problem.index_format == INDEX_FP4,
    )


def quantize_program(problem: Problem) -> Program:
    return program(scores.quantize_query, scores.QUANTIZE_SIGNATURE, DIM=problem.spec.index_dim, ROWS=QUANTIZE_ROWS)


def score_program(problem: Problem, hardware: Hardware, next_n: int, quantize: bool) -> tuple[Program, Tile]:
    """`next_n` is 0 for a ragged batch. `quantize` says that the query is bf16."""
    large = hardware.shared_memory >= LARGE_SHARED_MEMORY and hardware.sm >= FIRST_SM_WITH_E4M3.value
    most_columns = max(columns for size, columns in SCORE_TILES if size == large)
    block_heads = min(max(next_power_of_2(problem.spec.index_heads), LEAST_DOT_SIZE), most_columns)
    group = min(next_power_of_2(next_n or MOST_GROUP), MOST_GROUP, most_columns // block_heads)
    tile = INTERPRETER_TILE if hardware == INTERPRETER else SCORE_TILES[large, max(group * block_heads, 64)]
    alignment = page_alignment(problem.index_layout.page_bytes)
    return program(
        scores.scores,
        scores.SIGNATURE.format(alignment=alignment, query="bf16" if quantize else "u8"),
        warps=tile.warps,
        HEADS=problem.spec.index_heads,
        DIM=problem.spec.index_dim,
        PAGE_SIZE=problem.page_size,
        QUANTIZE=quantize,
        GROUP=group,
        BLOCK_HEADS=block_heads,
        KEYS=tile.keys,
        STAGES=tile.stages,
    ), tile


def top_k_program() -> Program:
    return program(top_k.top_k, top_k.SIGNATURE, warps=8, MAX_CHUNKS=MOST_CHUNKS, BLOCK=TOP_K_BLOCK)


def top_k_chunks(hardware: Hardware, tokens: int, width: int) -> int:
    return max(1, min(TOP_K_BLOCKS_PER_SM * hardware.sm_count // tokens, width // TOP_K_BLOCK, MOST_CHUNKS))


def attend_program(problem: Problem, hardware: Hardware) -> tuple[Program, Tile, int]:
    """Also gives the heads in a block."""
    large, layout = hardware.shared_memory >= LARGE_SHARED_MEMORY, problem.kv_layout
    most_heads = max(heads for size, heads in ATTEND_TILES if size == large)
    block_heads = min(max(next_power_of_2(problem.spec.num_heads), LEAST_DOT_SIZE), most_heads)
    tile = INTERPRETER_TILE if hardware == INTERPRETER else ATTEND_TILES[large, block_heads]
    chosen = program(
        attend.attend,
        attend.SIGNATURE,
        warps=tile.warps,
        ROPE=layout.rope_dim,
        ROPE_OFFSET=layout.rope_offset,
        ROW_BYTES=problem.row_bytes,
        QUANTIZED=layout.quantized,
        PAGE_SIZE=problem.page_size,
        BLOCK_HEADS=block_heads,
        KEYS=tile.keys,
        STAGES=tile.stages,
    )
    return chosen, tile, block_heads


def attend_splits(hardware: Hardware, tile: Tile, blocks: int, topk: int) -> int:
    return max(1, min(tile.blocks_per_sm * hardware.sm_count // blocks, -(-topk // tile.keys), MOST_SPLITS))


def merge_program() -> Program:
    return program(attend.merge, attend.MERGE_SIGNATURE, MAX_SPLITS=MOST_SPLITS, DIMS=MERGE_DIMS)
