"""The shapes that each suite measures."""

import itertools
from collections.abc import Mapping, Sequence

from mla_dispatch.bench.results import Cell
from mla_dispatch.errors import ConfigError

Grid = Mapping[str, Sequence[int | str]]

K = 1024
M = K * K
UNITS = {"k": K, "m": M}
TABLE_WIDTH = 160 * K  # an engine's block tables span the model's longest context
WIDE: Grid = {"width": (TABLE_WIDTH,)}
BATCHES: Grid = {"requests": (1, 8, 64), "context": (8 * K, 32 * K, 128 * K), **WIDE}
MIXED: Grid = {"lengths": ("mixed",), "requests": (8, 64), "context": (128 * K,), **WIDE}
PROMPT: Grid = {"tokens": (4 * K,), "context": (32 * K,)}
V4_TOKENS = (1, 8, 32, 128, 256)
E4M3: Grid = {"query": ("e4m3",)}

GRIDS: dict[str, list[Grid]] = {
    "attend": [{"cache": ("fp8", "bf16"), "heads": (8, 16, 32, 64, 128), "tokens": (1, 8, 32, 64, 128)}],
    "drafts": [{"cache": ("fp8",), "heads": (16,), "next_n": (4,), "shared": (80,), "requests": (8, 32)}],
    "scores": [
        {**E4M3, "index_heads": (64, 32), "next_n": (1,), **BATCHES},
        {**E4M3, "index_heads": (64,), "next_n": (3, 4), **BATCHES},
    ],
    "top_k": [{"scores": ("normal", "offset"), "lengths": ("equal",), **BATCHES}, {"scores": ("normal",), **MIXED}],
    "select": [{**E4M3, "index_heads": (64,), "next_n": (1,), "lengths": ("equal",), **BATCHES}],
    "write": [{"cache": ("fp8",), "tokens": (1, 256, 4096)}],
    "step": [
        {"cache": ("fp8",), **E4M3, "heads": (8, 16, 128), "lengths": ("equal",), **BATCHES},
        {"cache": ("fp8",), **E4M3, "heads": (16,), **MIXED},
    ],
    "prefill": [
        {"op": ("attend",), "cache": ("fp8", "bf16"), "heads": (16, 128), **PROMPT},
        {"op": ("select",), **E4M3, "index_heads": (64,), **PROMPT, "context": (4 * K, 32 * K, 128 * K), **WIDE},
        {"op": ("scores",), **E4M3, "index_heads": (64,), **PROMPT},
        {"op": ("top_k",), **PROMPT},
    ],
    "lengths": [
        {"op": ("select",), **E4M3, "requests": (256,), "context": (4 * K,), "width": (M,)},
        {"op": ("select",), **E4M3, "tokens": (4 * K,), "context": (4 * K,), "width": (M,)},
        {"op": ("top_k",), "lengths": ("one-long",), "requests": (256,), "context": (M,)},
    ],
    "v4_attend": [
        {"topk": (512, 1024), "heads": (8, 16, 64), "tokens": V4_TOKENS},
        {"topk": (1024,), "heads": (128,), "tokens": V4_TOKENS},
    ],
    "v4_step": [{**E4M3, "topk": (512,), "heads": (8, 16), **BATCHES}],
    "dispatch": [{"op": ("write", "scores", "top_k", "attend"), "requests": (1,), "context": (8 * K,)}],
    "host": [{"op": ("store", "load"), "layers": (61,), "context": (8 * K, 32 * K)}],
}
SUITES = tuple(GRIDS)

# A CPU only shows that the harness works.
TINY: Grid = {
    "heads": (16,),
    "tokens": (1, 8),
    "requests": (1, 2),
    "context": (256,),
    "layers": (2,),
    "width": (512,),
    "topk": (64,),
}
WORDS = {
    "cache": ("fp8", "bf16"),
    "query": ("e4m3", "bf16"),
    "scores": ("normal", "offset"),
    "lengths": ("equal", "mixed", "one-long"),
    "op": ("write", "scores", "top_k", "select", "attend", "store", "load"),
}
AXES = tuple(dict.fromkeys(axis for grids in GRIDS.values() for grid in grids for axis in grid))


def parse_axes(settings: Sequence[str]) -> Grid:
    """["heads=8,16", "context=32K"] -> {"heads": [8, 16], "context": [32768]}."""
    axes = {}
    for setting in settings:
        axis, _, values = setting.partition("=")
        if axis not in AXES:
            raise ConfigError(f"--cells takes AXIS=VALUE[,VALUE], got {setting!r}; the axes are {', '.join(AXES)}")
        axes[axis] = [_parse_value(axis, value) for value in values.lower().split(",")]
    return axes


def _parse_value(axis: str, text: str) -> int | str:
    if axis in WORDS:
        if text not in WORDS[axis]:
            raise ConfigError(f"{axis} must be one of {', '.join(WORDS[axis])}, got {text!r}")
        return text
    unit = UNITS.get(text[-1:], 1)
    digits = text[:-1] if unit > 1 else text
    if not digits.isdecimal() or not int(digits):
        raise ConfigError(f"{axis} must be a positive integer such as 8 or 32K, got {text!r}")
    return int(digits) * unit


def cells_of(suites: Sequence[str], axes: Grid, tiny: bool) -> list[Cell]:
    """`axes` replace a grid's own values, on or off the grid. `op` only picks among them."""
    values = {**(TINY if tiny else {}), **axes}
    ops = values.pop("op", None)
    cells = {}
    for suite in suites:
        for grid in GRIDS[suite]:
            for point in itertools.product(*(values.get(axis, own) for axis, own in grid.items())):
                cell = Cell(suite=suite, shape=dict(zip(grid, point, strict=True)))
                if ops is None or cell.op in ops:
                    cells[str(cell)] = _checked(cell)
    if not cells:
        raise ConfigError(f"no cell of {', '.join(suites)} has such an op; drop op= or name other suites")
    return list(cells.values())


def _checked(cell: Cell) -> Cell:
    if cell.size("shared") > 100:
        raise ConfigError(f"shared is a percentage, so it cannot be above 100: {cell}")
    if cell.size("context", cell.new_tokens) < cell.new_tokens:
        raise ConfigError(f"the context counts the new tokens too, so it cannot be shorter than they are: {cell}")
    return cell
