import dataclasses
import random

import numpy as np
import pytest
import torch

import mla_dispatch as md
from mla_dispatch.offload.host_cache import HostCache
from mla_dispatch.offload.packing import TritonPacker
from tests.offload.support import SPEC, TINY, host_for, make_plan, random_caches, scrambled, snapshot


@pytest.mark.parametrize("dtype", ["fp8", "bf16"])
def test_attention_after_a_restore_under_new_page_numbers_is_bit_identical(device, dtype):
    torch.manual_seed(0)
    plan, length = make_plan(device, dtype=dtype, deterministic=True), 96
    old, new = [7, 2, 9, 0, 4, 11], [3, 8, 1, 10, 6, 5]

    def normal(*shape):
        return torch.randn(shape, device=device).bfloat16()

    def attention(cache, pages):
        table = torch.tensor([pages], dtype=torch.int32, device=device)
        batch = md.Batch.decode(table, table.new_tensor([length]), next_n=2)
        return plan.attend(cache, q, plan.select(cache, index_q, weights, batch))

    q, index_q, weights = normal(2, 4, 576), normal(2, 4, 128), normal(2, 4)
    source, target = [plan.allocate_cache(12) for _ in range(3)], random_caches(plan, 3, 12)
    slots = torch.tensor([page * 16 + offset for page in old for offset in range(16)], device=device)
    for cache in source:
        plan.write(cache, normal(length, 512), normal(length, 64), normal(length, 128), slots)

    host = HostCache(plan, 3, 1 << 20, chunk_tokens=64)
    assert host.store(range(length), source, old) == length
    assert host.load(range(length), target, new) == length
    for before, after in zip(source, target, strict=True):
        assert attention(before, old).abs().sum() > 0
        assert torch.equal(attention(before, old), attention(after, new))


def interleaved(plan, layers, num_pages, gap=16):
    """Every layer's pages side by side in one allocation, with unused bytes between them."""
    spare = plan.allocate_cache(1)
    sizes = [spare.kv.nbytes, gap, spare.index.nbytes, gap]
    block = torch.randint(256, (num_pages, layers, sum(sizes)), dtype=torch.uint8, device=plan.device)
    caches = []
    for layer in block.unbind(1):
        kv, _, index, _ = layer.split(sizes, 1)
        rows = (plan.page_size, -1)
        caches.append(plan.wrap_cache(kv.view(spare.kv.dtype).unflatten(1, rows), index.unflatten(1, rows)))
    return caches


def some_parts_missing(plan, layers, num_pages):
    first, _, last = random_caches(plan, layers, num_pages)
    return scrambled([first, plan.allocate_cache(num_pages, index=False), plan.wrap_cache(None, last.index)])


def padded_rows(plan, layers, num_pages):
    kv = torch.empty((layers, num_pages, plan.page_size, 656), dtype=torch.uint8, device=plan.device)
    return scrambled([plan.wrap_cache(layer, plan.allocate_cache(num_pages).index) for layer in kv])


LAYOUTS = {
    "dense": ({}, random_caches),
    "bf16": ({"dtype": "bf16"}, random_caches),
    "strided": ({}, interleaved),
    "missing parts": ({}, some_parts_missing),
    "padded rows": ({"spec": dataclasses.replace(SPEC, rope_dim=0)}, padded_rows),
    "4-byte words": ({"page_size": 1}, random_caches),
    "2-byte words": (
        {"spec": dataclasses.replace(TINY, kv_lora_rank=5), "dtype": "bf16", "page_size": 1},
        random_caches,
    ),
}


@pytest.mark.parametrize("packer", ["torch", "triton"])
@pytest.mark.parametrize("staging_bytes", [1, 100_000, 1 << 20])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_the_named_pages_change_and_they_get_the_stored_bytes(device, layout, staging_bytes, packer):
    options, make = LAYOUTS[layout]
    plan = make_plan(device, disable=["triton"], **options)
    source, target = make(plan, 3, 9), make(plan, 3, 7)
    host = host_for(plan, source, 8, staging_bytes=staging_bytes)
    if packer == "triton":
        pytest.importorskip("triton")
        host._transfer._packer_class = TritonPacker
    old, new = random.Random(1).sample(range(9), 5), random.Random(2).sample(range(7), 5)
    tokens = list(range(5 * plan.page_size))
    expected = snapshot(target)
    expected[new] = snapshot(source, old)

    host.store(tokens, source, old)
    scrambled(source)
    assert host.load(tokens, target, new) == len(tokens)
    assert torch.equal(snapshot(target), expected)


def test_a_dense_cache_restores_into_a_strided_one(device):
    plan = make_plan(device)
    source, target = random_caches(plan, 2, 4), interleaved(plan, 2, 4)
    host = host_for(plan, source, 4)
    host.store(range(32), source, [3, 1])
    assert host.load(range(32), target, [0, 2]) == 32
    assert torch.equal(snapshot(target, [0, 2]), snapshot(source, [3, 1]))


def test_lists_arrays_and_tensors_are_the_same_tokens_and_table_padding_is_ignored(device):
    plan = make_plan(device)
    caches = random_caches(plan, 1, 4)
    host = host_for(plan, caches, 4)
    with torch.inference_mode():
        host.store(torch.arange(40, dtype=torch.int32), caches, torch.tensor([1, 0, -1, -1], device=device))
    assert host.lookup(list(range(40))) == host.lookup(np.arange(80).repeat(2)[::2]) == 32
    assert host.load(tuple(range(40)), caches, np.array([2, 3])) == 32
    assert torch.equal(snapshot(caches, [2, 3]), snapshot(caches, [1, 0]))


@pytest.mark.gpu
def test_pages_past_4_gib_of_a_cache_and_of_the_pool(device):
    plan = make_plan(device, page_size=64)
    caches = [plan.allocate_cache(106_000)]
    pages = list(range(105_999, 15_999, -1))
    caches[0].kv.view(torch.int32).random_()
    expected = snapshot(caches, [pages[0], pages[-1]])
    host = host_for(plan, caches, len(pages))
    tokens = np.arange(len(pages) * 64)
    host.store(tokens, caches, pages)
    caches[0].kv.zero_()
    assert host.load(tokens, caches, pages[::-1]) == len(tokens)
    assert torch.equal(snapshot(caches, [pages[-1], pages[0]]), expected)
