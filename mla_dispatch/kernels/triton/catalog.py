"""The forms of the Triton kernels that a GPU can select, for cross-compiling.

Every tile choice is here, with each branch on a constant taken at least once. Head counts and page sizes are
constants too, so these stand for the others.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from mla_dispatch.formats import BF16, FP8_DS_MLA, INDEX_FP4
from mla_dispatch.kernels.triton import slots, tiles
from mla_dispatch.kernels.triton.launch import Program, compile_program
from mla_dispatch.kernels.variant import Variant
from mla_dispatch.problem import CacheTraits, Problem
from mla_dispatch.spec import ModelSpec


def _problem(cache_format: str = FP8_DS_MLA, heads: int = 16, index_heads: int = 64, page_size: int = 64) -> Problem:
    return Problem(ModelSpec(heads, index_heads, 2048, 1.0), cache_format, page_size=page_size)


def _programs(hardware: tiles.Hardware) -> Iterator[tuple[str, Program]]:
    usual = _problem()
    no_rope = replace(usual, spec=replace(usual.spec, rope_dim=0), traits=CacheTraits(padded_rows=True))
    for problem in (usual, _problem(BF16), replace(no_rope, index_format=INDEX_FP4)):
        yield "write", tiles.write_program(problem)

    yield "scores", tiles.quantize_program(usual)
    for problem, next_n, quantize in (
        (usual, 1, True),
        (usual, 1, False),
        (usual, 2, True),
        (usual, 0, True),
        (_problem(index_heads=32), 1, True),
        (_problem(index_heads=32, page_size=16), 0, True),
        (_problem(index_heads=300, page_size=1), 1, True),
    ):
        yield "scores", tiles.score_program(problem, hardware, next_n, quantize)[0]

    yield "top_k", tiles.top_k_program()

    yield "attend", tiles.merge_program()
    for problem in (usual, no_rope, _problem(BF16), _problem(heads=128), _problem(BF16, heads=128)):
        yield "attend", tiles.attend_program(problem, hardware)[0]

    # The glue around the vendors' attention kernels.
    yield "attend", slots.clean_program(2048, 2048)
    for guard in (True, False):
        yield "attend", slots.pack_program(2048, 2048, guard)
        yield "attend", slots.finish_program(guard)


def _compile(program: Program, sm: int) -> int:
    return int(compile_program(program, sm).metadata.shared)


def variants(sm: int, shared_memory: int) -> list[Variant]:
    distinct = dict.fromkeys(_programs(tiles.Hardware(sm, 1, shared_memory)))
    return [Variant(f"triton.{op}", program.name, partial(_compile, program, sm)) for op, program in distinct]
