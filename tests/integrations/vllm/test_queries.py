"""Our kernel for a layer's queries, beside vLLM's."""

import pytest
import torch

from tests.integrations.vllm import cpu_as_cuda  # noqa: F401


@pytest.mark.parametrize(("heads", "index_heads", "interleaved"), [(4, 20, False), (17, 3, True), (2, 0, False)])
def test_the_queries_are_those_of_vllms_kernel(heads, index_heads, interleaved):
    from vllm.models.deepseek_v32.common.kernels import fused_q

    from mla_dispatch.integrations.vllm.queries import prepare_queries

    torch.manual_seed(0)
    rope, turns = torch.randn(2, heads, 96).bfloat16()[..., 32:], torch.randn(2, 9, 64).bfloat16()
    index_q, weights = (
        torch.randn(2, index_heads, 128).bfloat16(),
        torch.randn(2, 128 + index_heads).bfloat16()[:, 128:],
    )
    index_q *= torch.logspace(-7, 3, index_heads)[:, None]
    arguments = torch.tensor([8, 3]), rope, turns[0], index_q, turns[1], rope, torch.ones(1), weights, 0.1, 0.3
    options = {"has_indexer": bool(index_heads), "index_rope_interleave": interleaved, "quantize_mqa": False}
    ours, theirs = prepare_queries(None, *arguments, **options), fused_q(*arguments, **options)
    for mine, stock in zip(ours, theirs, strict=True) if index_heads else [(ours[2], theirs[2])]:
        assert mine.dtype == stock.dtype
        assert torch.equal(mine.float(), stock.float())
