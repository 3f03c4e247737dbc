"""Caches whose every page is a known function of the token prefix that ends with it."""

import zlib

import torch

import mla_dispatch as md
from mla_dispatch.offload.host_cache import HostCache

SPEC = md.ModelSpec(num_heads=4, index_heads=4, topk=32, softmax_scale=0.1)
TINY = md.ModelSpec(num_heads=1, index_heads=1, topk=4, softmax_scale=0.1, kv_lora_rank=4, rope_dim=2, index_dim=4)


def make_plan(device, spec=SPEC, dtype="fp8", page_size=16, **options):
    return md.plan(spec, dtype, device=device, page_size=page_size, max_context=1024, **options)


def parts_of(caches):
    return [part.view(torch.uint8) for cache in caches for part in (cache.kv, cache.index) if part is not None]


def scrambled(caches):
    for part in parts_of(caches):
        part.copy_(torch.randint(256, part.shape, dtype=torch.uint8, device=part.device))
    return caches


def random_caches(plan, layers, num_pages):
    return scrambled([plan.allocate_cache(num_pages) for _ in range(layers)])


def snapshot(caches, pages=slice(None)):
    return torch.cat([part[pages].flatten(1) for part in parts_of(caches)], 1)


def host_for(plan, caches, pages, **options):
    """A host cache with room for exactly that many pages."""
    return HostCache(plan, len(caches), pages * snapshot(caches, [0]).numel(), **options)


def contents(tokens, page_size, width):
    """uint8 [whole pages, width]: what a model would have computed for each page."""
    rows = [
        torch.randint(256, (1, width), generator=torch.Generator().manual_seed(zlib.crc32(repr(tokens[:end]).encode())))
        for end in range(page_size, len(tokens) + 1, page_size)
    ]
    return torch.cat([torch.empty(0, width), *rows]).to(torch.uint8)


def fill(caches, pages, rows):
    parts = parts_of(caches)
    for part, column in zip(parts, rows.split([part[0].numel() for part in parts], 1), strict=True):
        part[pages] = column.reshape(-1, *part.shape[1:]).to(part.device)
