"""The same values give the same cache bytes as they did in the release."""

import hashlib
from dataclasses import replace

import numpy as np
import pytest
import torch

import mla_dispatch as md
from tests.release.frozen import FILES, SPEC, cpu_plan, read

TOKENS, PAGES = 150, 3
SLOTS = torch.arange(TOKENS) * 37 % (PAGES * 64)


def values(name, width):
    """bf16 from a hash, so that no generator's version matters. Rows run from all zeros to about 2**20."""
    noise = np.frombuffer(hashlib.shake_128(name.encode()).digest(2 * TOKENS * width), "<i2")
    rows = np.ldexp(noise.reshape(TOKENS, width).astype(np.float32), np.arange(TOKENS)[:, None] % 45 - 39)
    rows[0] = 0
    return torch.from_numpy(rows).bfloat16()


def digest(tensor):
    assert tensor.is_contiguous()
    return f"{tensor.dtype} {list(tensor.shape)} {hashlib.sha256(tensor.view(torch.uint8).numpy()).hexdigest()}"


def written_kv(cache_format, rope_dim, padded=False):
    plan = cpu_plan(cache_format, replace(SPEC, rope_dim=rope_dim))
    cache = plan.allocate_cache(PAGES)
    if padded:
        cache = plan.wrap_cache(cpu_plan(cache_format).allocate_cache(PAGES).kv.fill_(1), None, scales="pow2")
    plan.write(cache, values("latent", 512), values("rope", rope_dim) if rope_dim else None, None, SLOTS)
    return cache.kv


def written_index(index_format, rope_dim):
    # The release has no reader of FP4 keys on a CPU. This matrix lets the plan be made, and only its writer runs.
    matrix = FILES / "any-index-matrix.yaml"
    plan = cpu_plan(spec=replace(SPEC, rope_dim=rope_dim), index_cache_dtype=index_format, matrix=matrix)
    cache = plan.allocate_cache(PAGES)
    plan.write(cache, None, None, values("index", 128), SLOTS)
    return cache.index


def converted(width, scale=None):
    source = values("source", width)
    return md.to_fp8_ds_mla(source if scale is None else source.clamp(-448, 448).to(torch.float8_e4m3fn), scale)


CASES = {
    "fp8_ds_mla": lambda: written_kv("fp8_ds_mla", 64),
    "fp8_ds_mla, no RoPE": lambda: written_kv("fp8_ds_mla", 0),
    "fp8_ds_mla, no RoPE, full rows": lambda: written_kv("fp8_ds_mla", 0, padded=True),
    "bf16": lambda: written_kv("bf16", 64),
    "bf16, no RoPE": lambda: written_kv("bf16", 0),
    "bf16, no RoPE, full rows": lambda: written_kv("bf16", 0, padded=True),
    "fp8 index": lambda: written_index("fp8", 64),
    "fp8 index, no RoPE": lambda: written_index("fp8", 0),
    "fp4 index": lambda: written_index("fp4", 64),
    "fp4 index, no RoPE": lambda: written_index("fp4", 0),
    "converted from bf16": lambda: converted(576),
    "converted from bf16, no RoPE": lambda: converted(512),
    "converted from per-tensor fp8": lambda: converted(576, scale=0.3),
}


@pytest.mark.parametrize("case", CASES)
def test_the_bytes_are_the_releases(case):
    assert digest(CASES[case]()) == read("cache-digests.json")[case]
