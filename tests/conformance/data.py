"""Random caches and batches. The bytes are laid out here, by no code of the library's."""

from dataclasses import dataclass

import torch

import mla_dispatch as md
from mla_dispatch import reference
from tests.conformance.rules import DEVICE

E4M3 = torch.float8_e4m3fn
POISON = 0xFF  # NaN as e4m3, bf16 and fp32
GARBAGE_PAGES = (-1, 2**31 - 1, -(2**31), 10**7)


def randn(*size, dtype=torch.bfloat16):
    return torch.randn(size, device=DEVICE).to(dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def as_bytes(tensor):
    return tensor.contiguous().view(torch.uint8)


def kv_row_bytes(shape):
    if shape.latent == 448:
        return 584 if shape.dtype == "fp8" else 1024
    return (528 if shape.dtype == "fp8" else 1024) + (128 if shape.rope or shape.padded else 0)


def poisoned_pool(plan, shape, pages, page_size):
    """As `poisoned_cache`, with no index. V4's pages are padded to whole data rows, as the engines pad them."""
    row = kv_row_bytes(shape)
    stride = -(-page_size * row // 576) * 576 if row == 584 else page_size * row
    flat = torch.full((pages, stride + 1152 * shape.strided), POISON, dtype=torch.uint8, device=DEVICE)
    kv = flat[:, : page_size * row].unflatten(1, (page_size, row))
    return plan.wrap_cache(kv if shape.dtype == "fp8" else kv.view(torch.bfloat16), None, scales=shape.scales)


def poisoned_cache(plan, shape, pages):
    """A wrapped cache full of NaN. Strided pages lie in one pool, as an engine's would, with gaps between."""
    rows, counts = (
        (kv_row_bytes(shape), 132 if shape.index_dtype == "fp8" else 68),
        (shape.page, shape.page // shape.group),
    )
    sizes = [count * row for count, row in zip(counts, rows, strict=True)]
    if shape.strided:
        pool = torch.full((pages, -(-sum(sizes) // 16) * 16 + 48), POISON, dtype=torch.uint8, device=DEVICE)
        flat = pool[:, 16 : 16 + sizes[0]], pool[:, 16 + sizes[0] : 16 + sum(sizes)]
    else:
        flat = [torch.full((pages, size), POISON, dtype=torch.uint8, device=DEVICE) for size in sizes]
    kv, index = (part.unflatten(1, (-1, row)) for part, row in zip(flat, rows, strict=True))
    if rows[0] == 584:
        kv = poisoned_pool(plan, shape, pages, shape.page).kv
    return plan.wrap_cache(kv if shape.dtype == "fp8" else kv.view(torch.bfloat16), index, scales=shape.scales)


def v4_regions(kv):
    data, scales = kv.flatten(1).tensor_split([kv.shape[1] * 576], 1)
    return data.unflatten(1, (-1, 576)), scales.unflatten(1, (-1, 8))


def fill_kv(cache, shape, slots):
    """Random rows at `slots`, in which one tile in 16 is all zeros."""
    count, page, slots = len(slots), cache.kv.shape[1], slots.long()
    if kv_row_bytes(shape) == 584:
        data, scales = v4_regions(cache.kv)
        latent = (randn(count, 7, 64) * 80 * (torch.rand(count, 7, 1, device=DEVICE) > 1 / 16)).clamp(-448, 448)
        rows = torch.cat([as_bytes(latent.to(E4M3).flatten(1)), as_bytes(randn(count, 64) * 0.5)], 1)
        data[slots // page, slots % page] = rows
        scales[slots // page, slots % page, :7] = torch.randint(118, 121, (count, 7), device=DEVICE).byte()
        return
    tiles = randn(count, 4, 128, dtype=torch.float32) * (torch.rand(count, 4, 1, device=DEVICE) > 1 / 16)
    if shape.dtype == "fp8":
        scales = 2.0 ** torch.randint(-9, -6, (count, 4), device=DEVICE)
        if shape.scales == "arbitrary":
            scales *= 0.6 + 0.4 * torch.rand_like(scales)
        parts = [(tiles * 80).clamp(-448, 448).to(E4M3).flatten(1), scales]
    else:
        parts = [(tiles * 0.4).bfloat16().flatten(1)]
    if shape.rope and shape.latent == 512:
        parts.append(randn(count, shape.rope) * 0.5)
    rows = torch.cat([as_bytes(part) for part in parts], 1)
    cache.kv.view(torch.uint8)[slots // page, slots % page, : rows.shape[1]] = rows


def fill_index(cache, shape, slots):
    flat, page = cache.index.flatten(1), cache.index.shape[1]
    slots = slots[slots % shape.group == shape.group - 1].long() // shape.group
    keys = flat[:, : page * 128].unflatten(1, (page, 128))
    scales = flat[:, page * 128 :].unflatten(1, (page, 4))
    where = slots // page, slots % page
    keys[where] = as_bytes((randn(len(slots), 128) * 64).clamp(-448, 448).to(E4M3))
    scales[where] = as_bytes((0.5 + torch.rand(len(slots), 1, device=DEVICE)) / 64)


def queries(shape, tokens):
    return randn(tokens, shape.heads, shape.latent + shape.rope)


def index_queries(shape, tokens):
    """A query whose heads differ in size, and signed weights."""
    sizes = 0.25 + 2 * torch.rand(tokens, shape.index_heads, 1, device=DEVICE)
    q = (randn(tokens, shape.index_heads, 128) * sizes).bfloat16()
    return q, randn(tokens, shape.index_heads, dtype=torch.float32)


def new_tokens(shape, tokens):
    """latent, rope and index_key, for `write`."""
    return (
        randn(tokens, shape.latent) * 0.5,
        randn(tokens, shape.rope) * 0.5 if shape.rope else None,
        randn(tokens, 128),
    )


@dataclass
class Requests:
    """Requests on shuffled pages. Table entries that a request does not use hold garbage."""

    batch: md.Batch
    table: torch.Tensor
    rows: list  # (request, tokens seen) for each token
    slots: torch.Tensor  # every slot in use
    pages: int  # that the cache needs

    def pages_of(self, token):
        return self.table[self.rows[token][0]]


def requests(shape, lengths, new=1, *, first_page=1, strided=False, spare_columns=1):
    """`new` is next_n, or a list of query lengths. Page 0 stays unused, and so poisoned."""
    needed = [-(-shape.slots_held(length) // shape.page) for length in lengths]
    free = (torch.randperm(sum(needed) + 2) + first_page).split([*needed, 2])
    width = max(needed, default=0) + spare_columns
    table = torch.tensor(GARBAGE_PAGES)[torch.randint(len(GARBAGE_PAGES), (len(lengths), width))]
    slots = [torch.zeros(0, dtype=torch.int64)]
    for row, pages, length in zip(table, free, lengths, strict=False):
        row[: len(pages)] = pages
        slots.append(reference.slots_of(pages, torch.arange(shape.slots_held(length)), shape.page))
    table, seq_lens = table.int().to(DEVICE), ints(lengths)
    if strided:
        table = torch.stack([table, table * 0 - 1], 2).repeat(1, 2, 1)[:, :width, 0]
        seq_lens = torch.stack([seq_lens * 0 + 1, seq_lens], 1)[:, 1]
    if isinstance(new, int):
        batch, new = md.Batch.decode(table, seq_lens, new), [new] * len(lengths)
    else:
        batch = md.Batch.ragged(table, seq_lens, new)
    rows = reference.visible_lengths(lengths, new)
    return Requests(batch, table, rows, torch.cat(slots).to(DEVICE), first_page + sum(needed) + 2)


def cache_for(plan, shape, scene):
    cache = poisoned_cache(plan, shape, scene.pages)
    fill_kv(cache, shape, scene.slots)
    fill_index(cache, shape, scene.slots)
    return cache
