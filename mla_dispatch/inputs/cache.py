"""One layer's pair of paged caches."""

from typing import Literal

import torch

from mla_dispatch.errors import InputError, require_positive_int
from mla_dispatch.facts import Scales
from mla_dispatch.formats import Fp8DsMla
from mla_dispatch.formats.base import Layout, alignment_of
from mla_dispatch.inputs.arguments import refuse
from mla_dispatch.problem import CacheTraits, Problem

MAX_SLOTS = 2**31 - 1  # slots are int32


class Cache:
    """Made by `Plan.allocate_cache` or `Plan.wrap_cache`.

    `kv` is [pages, page_size, row] and `index` is uint8 [pages, keys, row]. Each page is dense;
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

    def keys(self, problem: Problem) -> torch.Tensor:
        """`index`, for an op that takes it as laid out by this library."""
        index, keys = self.part("index"), problem.index_layout.page_size
        if index.shape[1] != keys:
            raise InputError(
                f"with index_groups, a page of {problem.page_size} tokens has {keys} keys, and this cache's index has "
                f"{index.shape[1]}; wrap an index of shape [pages, {keys}, {index.shape[2]}]"
            )
        return index

    def __repr__(self) -> str:
        return f"Cache({self.num_pages} pages, {self.geometry}, {self.scales} scales)"


def geometry_of(problem: Problem, device: torch.device, page_size: int | None = None) -> str:
    """Equal for two plans exactly when they can share caches."""
    spec, grouped = problem.spec, f" for every {problem.tokens_per_key}" * (problem.tokens_per_key > 1)
    return (
        f"{problem.cache_format} {spec.kv_lora_rank}+{spec.rope_dim}, {problem.index_format} indexer "
        f"{spec.index_dim}{grouped}, pages of {page_size or problem.page_size}, on {device}"
    )


def traits_under(problem: Problem, geometry: str, cache: Cache) -> CacheTraits:
    """For a plan of that geometry. It takes a pool of its own rows with any page size, if the pool has no index."""
    if not isinstance(cache, Cache):
        raise InputError(f"cache must come from allocate_cache or wrap_cache, got {type(cache).__name__}")
    if cache.geometry == geometry:
        return cache.traits
    (rows, *_, place), (our_rows, *_, our_place) = cache.geometry.split(", "), geometry.split(", ")
    if cache.index is not None or (rows, place) != (our_rows, our_place):
        raise InputError(f"cache must be {geometry}, as this plan is, got {cache.geometry}")
    return cache.traits._replace(other_page_size=cache.part("kv").shape[1] != problem.page_size)


@torch.inference_mode(False)
def allocate(
    problem: Problem, device: torch.device, num_pages: int, with_index: bool = True, page_size: int | None = None
) -> Cache:
    require_positive_int("num_pages", num_pages)
    page_size = problem.page_size if page_size is None else page_size
    require_positive_int("page_size", page_size)
    _check_slot_count(num_pages, page_size)
    layout, index = problem.kv_layout, None
    if with_index and problem.spec.index_heads:
        if page_size != problem.page_size:
            raise InputError(f"a cache with an index has the plan's page_size, {problem.page_size}; pass index=False")
        shape = num_pages, problem.index_layout.page_size, problem.index_layout.row_bytes
        index = torch.zeros(shape, dtype=torch.uint8, device=device)
    row, stride = problem.row_bytes // layout.element_bytes, layout.page_stride(page_size, problem.row_bytes)
    if stride == page_size * problem.row_bytes:
        kv = torch.zeros(num_pages, page_size, row, dtype=layout.dtype, device=device)
    else:
        kv = torch.zeros(num_pages, stride // layout.element_bytes, dtype=layout.dtype, device=device)
        kv = kv[:, : page_size * row].unflatten(1, (page_size, row))
    return Cache(kv, index, problem.traits, geometry_of(problem, device, page_size))


def wrap(
    problem: Problem,
    device: torch.device,
    kv: torch.Tensor | None,
    index: torch.Tensor | None,
    scales: Scales,
) -> Cache:
    if not isinstance(scales, str) or scales not in ("pow2", "arbitrary"):
        raise InputError(f"scales must be 'pow2' or 'arbitrary', got {scales!r}")
    if kv is None and index is None:
        raise InputError("kv and index are both None; give at least one")
    layout, page_size, strided = problem.kv_layout, problem.page_size, False
    if kv is not None:
        kv = _kv_pages(problem, device, kv, any_page_size=index is None)
        page_size, row_bytes = kv.shape[1], kv.shape[2] * layout.element_bytes
        _check_alignment("kv", kv, layout.alignment(row_bytes))
        _check_slot_count(len(kv), page_size)
        strided = len(kv) > 1 and kv.stride(0) * layout.element_bytes != layout.page_stride(page_size, row_bytes)
    if index is not None:
        keys = problem.index_layout
        index = _pages("index", index, keys, [keys.page_size, page_size], [keys.row_bytes], device)
        _check_alignment("index", index, alignment_of(keys.page_bytes))
        _check_slot_count(len(index), page_size)
        strided |= not index.is_contiguous()
        if kv is not None and len(kv) != len(index):
            raise InputError(f"index must have as many pages as kv ({len(kv)}), got {len(index)}")
    traits = CacheTraits(
        scales=scales if layout.free_scales and kv is not None else "pow2",
        strided_pages=strided,
        padded_rows=kv is not None and kv.shape[2] * layout.element_bytes != layout.row_bytes,
    )
    return Cache(kv, index, traits, geometry_of(problem, device, page_size))


def _kv_pages(problem: Problem, device: torch.device, kv: torch.Tensor, any_page_size: bool) -> torch.Tensor:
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
    return _pages("kv", kv, layout, [problem.page_size], widths, device, any_page_size)


def _pages(
    name: str,
    given: object,
    layout: Layout,
    page_sizes: list[int],
    widths: list[int],
    device: torch.device,
    any_page_size: bool = False,
) -> torch.Tensor:
    """A [pages, page_size, width] view. Engines may type bytes as e4m3."""
    dtype, expected = layout.dtype, ("pages", page_sizes[0], " or ".join(map(str, widths)))
    if not isinstance(given, torch.Tensor) or given.layout != torch.strided or not given.numel():
        refuse(name, given, expected, [dtype], device)
    tensor = given.view(dtype) if dtype == torch.uint8 and given.dtype == torch.float8_e4m3fn else given
    tensor = _with_three_axes(tensor, layout, page_sizes[0], widths, any_page_size)
    shaped = tensor.dim() == 3 and (any_page_size or tensor.shape[1] in page_sizes) and tensor.shape[2] in widths
    if not shaped or tensor.dtype != dtype or tensor.device != device:
        refuse(name, given, expected, [dtype], device)
    if not tensor[0].is_contiguous() or (len(tensor) > 1 and tensor.stride(0) < tensor[0].numel()):
        raise InputError(
            f"each page of {name} must be dense and apart from the next (only pages may be strided), "
            f"got strides {list(tensor.stride())} for shape {list(tensor.shape)}"
        )
    return tensor


def _with_three_axes(
    tensor: torch.Tensor, layout: Layout, page_size: int, widths: list[int], any_page_size: bool
) -> torch.Tensor:
    """Engines add an axis for the one KV head, or leave out the pages' axis, or that of their rows."""
    if tensor.dim() == 4:
        return tensor.squeeze(2 if tensor.shape[2] == 1 else 1)
    if tensor.dim() < 2:
        return tensor
    width, lists_tokens = tensor.shape[-1], tensor.shape[1:-1].numel() == 1 and len(layout.region_bytes) == 1
    if lists_tokens and width in widths and tensor.is_contiguous() and not len(tensor) % page_size:
        return tensor.view(-1, page_size, width)
    for row in widths if tensor.dim() == 2 else ():
        for rows in (page_size, width // row) if any_page_size else (page_size,):
            if rows and width in (rows * row, layout.page_stride(rows, row)):
                return tensor[:, : rows * row].unflatten(1, (rows, row))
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
