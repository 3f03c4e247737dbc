import pytest
import torch

from mla_dispatch.backends import torch_ops
from mla_dispatch.inputs.cache import allocate
from mla_dispatch.kernels.triton import write
from mla_dispatch.ops.write import WriteArgs
from mla_dispatch.problem import CacheTraits


def awkward_rows(count, width, device):
    """Rows of many magnitudes, with zeros, exact powers of two over 448, and ties between e4m3 values."""
    values = torch.randn(count, width + 3) * 10.0 ** torch.linspace(-9, 9, count)[:, None]
    values[0] = 0
    values[1] = torch.arange(width + 3) * 2.0**-10
    values[2] = -(torch.arange(width + 3) % 25) / 4
    values[1, 1::32], values[3, 1::32] = 448, 3e38
    return values.bfloat16().to(device)[:, 1 : width + 1]


@pytest.mark.parametrize(
    ("slot_type", "options"),
    [
        (torch.int32, {}),
        (torch.int32, {"cache_format": "fp8_v4", "kv_lora_rank": 448, "page_size": 6}),
        (torch.int64, {"cache_format": "bf16", "page_size": 3}),
        (torch.int64, {"index_format": "fp4", "rope_dim": 0, "page_size": 5}),
        (torch.int32, {"rope_dim": 0, "traits": CacheTraits(padded_rows=True)}),
    ],
)
def test_bytes_equal_the_codecs(bind, device, slot_type, options):
    binding = bind(**options)
    problem, pages = binding.problem, 6
    slots = torch.randperm(pages * problem.page_size)[:16]
    slots[5], slots[6], slots[7] = -1, pages * problem.page_size, 2**31 - 1 if slot_type == torch.int32 else 2**32
    latent, rope, key = (awkward_rows(16, width, device) for width in (problem.spec.kv_lora_rank, 64, 128))
    pools = []
    for make in (write.bind, torch_ops.write):
        pool = allocate(problem, device, 2 * pages + 2)
        pool.kv.fill_(7), pool.index.fill_(7)
        run, kv, index = make(binding), pool.kv[1:-1:2], pool.index[1:-1:2]
        targets, tail = slots.to(device, slot_type), rope if problem.spec.rope_dim else None
        run(WriteArgs(kv, index, latent, tail, key, targets))
        run(WriteArgs(kv, None, latent[8:], None if tail is None else tail[8:], None, targets[:8]))
        run(WriteArgs(None, index, None, None, key[:4], targets[12:]))
        pools.append(pool)
    assert torch.equal(pools[0].kv.view(torch.uint8), pools[1].kv.view(torch.uint8))
    assert torch.equal(pools[0].index, pools[1].index)
