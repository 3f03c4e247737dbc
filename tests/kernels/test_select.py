"""Selecting on CUDA for a batch whose scores do not fit the buffer at once."""

import pytest
import torch

import mla_dispatch as md

pytestmark = pytest.mark.gpu

PAGES = 1024
RULES = {"plain": {}, "any order": {}, "groups": {"index_ratio": 4, "index_groups": "own", "index_heads": 16}}


def plan_for(device, rule, score_bytes):
    spec = md.ModelSpec(**{"num_heads": 16, "index_heads": 64, "topk": 2048, "softmax_scale": 0.1, **RULES[rule]})
    options = {"max_tokens": 4096, "max_context": 64 * PAGES, "score_bytes": score_bytes}
    options["deterministic"] = rule != "any order"
    return md.plan(spec, "fp8", device=device, backends={"scores": "cuda", "top_k": "cuda"}, **options)


def batches(table):
    def ints(*values):
        return torch.tensor(values, dtype=torch.int32, device=table.device)

    yield md.Batch.ragged(table[:1], ints(3000), [3000])
    yield md.Batch.ragged(table[:1], ints(20001), [1999])
    yield md.Batch.ragged(table, ints(1700, 65536, 9, 30000, 65540), [1700, 3, 0, 301, 7])
    yield md.Batch.ragged(table, ints(9000, 100, 0, 50000, 2049), ints(5, 100, 0, 66, 3), num_tokens=200)
    yield md.Batch.decode(table, ints(65536, 0, 40000, 2500, 65535), 3)
    capped = md.Batch.decode(table, ints(65536, 0, 40000, 2500, 65535))
    capped.most_seen = ints(12000)
    yield capped


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("score_bytes", [1, 1 << 20, 32 << 20])
def test_any_buffer_gives_the_picks_of_the_whole_scores(device, rule, score_bytes):
    torch.manual_seed(0)
    plan = plan_for(device, rule, score_bytes)
    cache, heads = plan.allocate_cache(PAGES), plan.spec.index_heads
    keys, scales = plan._decision.problem.index_layout.regions(cache.index)
    keys.copy_(torch.randn(keys.shape, device=device).to(torch.float8_e4m3fn).view(torch.uint8))
    scales.view(torch.float32).fill_(1)
    for batch in batches(torch.rand(5, PAGES, device=device).argsort(1).int()):
        q = torch.randn(batch.num_tokens, heads, 128, device=device).bfloat16()
        weights = torch.randn(batch.num_tokens, heads, device=device)
        slots, positions = plan.select(cache, q, weights, batch, return_positions=True)
        assert torch.equal(slots, plan.slots_at(positions, batch))
        expected = plan.top_k(plan.scores(cache, q, weights, batch), batch)
        if rule == "any order":
            slots, expected = slots.sort().values, expected.sort().values
        assert torch.equal(slots, expected), batch.seq_lens
