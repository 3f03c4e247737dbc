import pytest
import torch

from mla_dispatch import reference
from mla_dispatch.kernels.triton import attend
from mla_dispatch.ops.attend import AttendArgs
from mla_dispatch.problem import CacheTraits


def check(binding, tokens, key_size=1.0):
    """Strided pages, arbitrary scales, NaN in every unselected row, and slots outside the cache."""
    problem, device = binding.problem, binding.device
    spec, layout, page_size = problem.spec, problem.kv_layout, problem.page_size
    pages = 1200 // page_size
    values = (torch.randn(pages * page_size, 576, device=device) * key_size).bfloat16()
    rows = layout.encode(values[:, :512], values[:, 512 : 512 + spec.rope_dim])[0].view(torch.uint8)
    if layout.name == "fp8_ds_mla":
        tiles = values[:, :512].float().view(-1, 4, 128)
        scales = tiles.abs().amax(-1) / 447
        rows[:, :512] = (tiles / scales[..., None]).to(torch.float8_e4m3fn).view(torch.uint8).flatten(1)
        rows[:, 512:528] = scales.view(torch.uint8)
    rows[::2] = 0xFF
    kv = torch.full((2 * pages, page_size, problem.row_bytes), 0xFF, dtype=torch.uint8, device=device)[::2]
    kv[..., : layout.row_bytes] = rows.view(pages, page_size, -1)
    kv = kv.view(layout.dtype)
    slots = 2 * torch.randint(len(rows) // 2, (tokens, spec.topk), dtype=torch.int32, device=device) + 1
    slots[0, : spec.topk * 5 // 8] = -1
    slots[:, 1::7], slots[:, 2::9], slots[1:2] = len(rows), -(2**31), -1
    q = (torch.randn(tokens, spec.num_heads, spec.head_dim, device=device) / key_size).bfloat16()

    run = attend.bind(binding)
    out, lse = run(AttendArgs(kv, q, slots, want_lse=True))
    expected, expected_lse = reference.attend(kv, q, slots, spec.softmax_scale)
    assert reference.relative_error(out, expected) < 3e-3
    assert not out[1:2].any()
    torch.testing.assert_close(lse.double(), expected_lse, rtol=0, atol=1e-3)
    assert torch.equal(run(AttendArgs(kv, q, slots, want_lse=False))[0], out)


@pytest.mark.parametrize("cache_format", ["fp8_ds_mla", "bf16"])
@pytest.mark.parametrize("heads", [5, 40])
def test_whole_and_split_rows(bind, device, cache_format, heads):
    check(bind(cache_format, heads, topk=600), 2 if heads < 16 else 1)
    check(bind(cache_format, heads, topk=20), 2)  # the loop runs once
    if device.type == "cuda":
        for tokens in (1, 8, 300):
            check(bind(cache_format, heads, topk=2176), tokens)


@pytest.mark.parametrize("padded_rows", [False, True])
def test_no_rope(bind, padded_rows):
    check(bind(rope_dim=0, topk=300, page_size=3, traits=CacheTraits(padded_rows=padded_rows)), 2)


@pytest.mark.parametrize("key_size", [1e-12, 1e12])
def test_extreme_scales_and_queries(bind, key_size):
    check(bind(topk=100), 2, key_size)
