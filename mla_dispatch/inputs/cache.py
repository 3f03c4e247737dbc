"""One layer's pair of paged caches."""

from typing import Literal

import torch

from mla_dispatch.errors import InputError, require_positive_int
from mla_dispatch.facts import Scales
from mla_dispatch.formats import Fp8DsMla
from mla_dispatch.formats.base import VECTOR_BYTES
from mla_dispatch.inputs.arguments import refuse
from mla_dispatch.problem import CacheTraits, Problem

MAX_SLOTS = 2**31 - 1  # slots are int32


class Cache:
    """Made by `Plan.allocate_cache` or `Plan.wrap_cache`.

    `kv` is [pages, page_size, row] and `index` is uint8 [pages, page_size, row]. Each page is dense;
    pages may be any distance apart. A layer that has no use for one of the two holds None for it.
    """

    __slots__ = ("__weakref__", "geometry", "index", "kv", "num_pages", "traits")

    def __init__(self, kv: torch.Tensor | None, index: torch.Tensor | None, traits: CacheTraits, geometry: str) -> None:
        self.kv = kv
        self.index = index
        self.traits = traits
        self.geometry = geometry
        self.num_pages = next(tensor.shape[0] for tensor in (kv, index) if tensor is not None)

    @property
    def scales(self) -> Scales:
        return self.traits.scales

    def part(self, name: Literal["kv", "index"]) -> torch.Tensor:
        tensor = self.kv if name == "kv" else self.index
        if tensor is None:
            raise InputError(f"cache has no {name} part; allocate or wrap it with one")
        return tensor

    def __repr__(self) -> str:
        return f"Cache({self.num_pages} pages, {self.geometry}, {self.scales} scales)"


def geometry_of(problem: Problem, device: torch.device) -> str:
    """Equal for two plans exactly when they can share caches."""
    spec = problem.spec
    return (
        f"{problem.cache_format} {spec.kv_lora_rank}+{spec.rope_dim}, {problem.index_format} indexer "
        f"{spec.index_dim}, pages of {problem.page_size}, on {device}"
    )


@torch.inference_mode(False)
def allocate(problem: Problem, device: torch.device, num_pages: int, with_index: bool = True) -> Cache:
    require_positive_int("num_pages", num_pages)
    _check_slot_count(num_pages, problem.page_size)
    layout, rows = problem.kv_layout, (num_pages, problem.page_size)
    kv = torch.zeros((*rows, problem.row_bytes // layout.element_bytes), dtype=layout.dtype, device=device)
    index = None
    if with_index:
        index = torch.zeros((*rows, problem.index_layout.row_bytes), dtype=torch.uint8, device=device)
    return Cache(kv, index, problem.traits, geometry_of(problem, device))


def wrap(
    problem: Problem,
    device: torch.device,
    kv: torch.Tensor | None,
    index: torch.Tensor | None,
    scales: Scales,
) -> Cache:
    if scales not in ("pow2", "arbitrary"):
        raise InputError(f"scales must be 'pow2' or 'arbitrary', got {scales!r}")
    layout = problem.kv_layout
    if kv is not None:
        kv = _kv_pages(problem, device, kv)
    if index is not None:
        index_layout = problem.index_layout
        index = _pages("index", index, problem.page_size, [index_layout.row_bytes], torch.uint8, device)
        _check_alignment("index", index, page_alignment(index_layout.page_bytes))
    present = [tensor for tensor in (kv, index) if tensor is not None]
    if not present:
        raise InputError("kv and index are both None; give at least one")
    if len(present[0]) != len(present[-1]):
        raise InputError(f"index must have as many pages as kv ({len(present[0])}), got {len(present[-1])}")
    _check_slot_count(len(present[0]), problem.page_size)
    traits = CacheTraits(
        scales=scales if layout.free_scales and kv is not None else "pow2",
        strided_pages=not all(tensor.is_contiguous() for tensor in present),
        padded_rows=kv is not None and kv.shape[2] * layout.element_bytes != layout.row_bytes,
    )
    return Cache(kv, index, traits, geometry_of(problem, device))


def page_alignment(size: int) -> int:
    """What kernels may assume of a page's address, when pages or rows are `size` bytes."""
    return min(size & -size, VECTOR_BYTES)


def _kv_pages(problem: Problem, device: torch.device, kv: torch.Tensor) -> torch.Tensor:
    layout = problem.kv_layout
    if (
        isinstance(layout, Fp8DsMla)
        and isinstance(kv, torch.Tensor)
        and kv.shape[-1:] == (problem.spec.head_dim,)
        and kv.element_size() <= 2
    ):
        raise InputError(
            f"kv has rows of {kv.shape[-1]} {kv.dtype} values, which is a bf16 or per-tensor fp8 cache, and this "
            f"plan reads fp8_ds_mla rows of {layout.row_bytes} bytes; convert it once with md.to_fp8_ds_mla"
        )
    widths = [size // layout.element_bytes for size in layout.accepted_row_bytes]
    kv = _pages("kv", kv, problem.page_size, widths, layout.dtype, device)
    _check_alignment("kv", kv, page_alignment(kv.shape[2] * layout.element_bytes))
    return kv


def _pages(
    name: str, given: object, page_size: int, widths: list[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """A [pages, page_size, width] view. Engines add an axis for the one KV head, and may type bytes as e4m3."""
    expected = ("pages", page_size, " or ".join(map(str, widths)))
    if not isinstance(given, torch.Tensor):
        refuse(name, given, expected, [dtype], device)
    tensor = given
    if dtype == torch.uint8 and tensor.dtype == torch.float8_e4m3fn:
        tensor = tensor.view(dtype)
    if tensor.dim() == 4:
        tensor = tensor.squeeze(2 if tensor.shape[2] == 1 else 1)
    shaped = tensor.dim() == 3 and len(tensor) > 0 and tensor.shape[1] == page_size and tensor.shape[2] in widths
    if not shaped or tensor.dtype != dtype or tensor.device != device:
        refuse(name, given, expected, [dtype], device)
    if not tensor[0].is_contiguous() or (len(tensor) > 1 and tensor.stride(0) < tensor[0].numel()):
        raise InputError(
            f"each page of {name} must be dense and apart from the next (only pages may be strided), "
            f"got strides {list(tensor.stride())} for shape {list(tensor.shape)}"
        )
    return tensor


def _check_alignment(name: str, tensor: torch.Tensor, alignment: int) -> None:
    stride = tensor.stride(0) * tensor.element_size() if len(tensor) > 1 else 0
    if tensor.data_ptr() % alignment or stride % alignment:
        raise InputError(
            f"every page of {name} must start at a multiple of {alignment} bytes, got a first page at "
            f"{tensor.data_ptr() % alignment} past one and a page stride of {stride}; pad the pages"
        )


def _check_slot_count(num_pages: int, page_size: int) -> None:
    if num_pages * page_size > MAX_SLOTS:
        raise InputError(f"num_pages x page_size is {num_pages * page_size:,}, above the limit of {MAX_SLOTS:,} slots")
