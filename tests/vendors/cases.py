"""Random problems, and their comparison with the reference, for real vendor kernels and for stand-ins alike."""

import pytest
import torch

import mla_dispatch as md
from mla_dispatch import reference
from mla_dispatch.formats.index import quantize_index_fp4

NAN_BYTE = 0xFF
GARBAGE_PAGES = (2**31 - 1, -7)
V4 = {"kv_lora_rank": 448, "value_dim": 512, "sinks": True, "window": 128, "index_heads": 0}


def spec_of(num_heads=16, index_heads=64, topk=2048, **more):
    return md.ModelSpec(num_heads=num_heads, index_heads=index_heads, topk=topk, softmax_scale=0.1352, **more)


def plan_or_skip(spec, backends, **options):
    try:
        return md.plan(spec, backends=backends, **options)
    except md.errors.NoKernelError as error:
        pytest.skip(" ".join(str(error).split()))


def randn(plan, *shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=plan.device).to(dtype)


def poisoned_cache(plan, pages, **options):
    cache = plan.allocate_cache(pages, **options)
    cache.kv.view(torch.uint8).fill_(NAN_BYTE)
    if cache.index is not None:
        cache.index.fill_(NAN_BYTE)
    return cache


def write_random(plan, cache, slots):
    spec = plan.spec
    for part in slots.split(plan.max_tokens):
        gain = 2 ** torch.randint(-2, 1, (len(part), 1), device=plan.device).bfloat16()  # so that scales differ
        latent, rope, key = (
            randn(plan, len(part), width) * gain for width in (spec.kv_lora_rank, spec.rope_dim, spec.index_dim)
        )
        plan.write(cache, latent, rope if spec.rope_dim else None, None if cache.index is None else key, part)


def pool_case(plan, tokens, context, width, page_size=None):
    """(cache, slots). Page 0 is NaN. Rows are full, short, holed, empty and partly outside the cache, in turn."""
    options, device = {"page_size": page_size, "index": False} if page_size else {}, plan.device
    page_size = page_size or plan.page_size
    cache = poisoned_cache(plan, context // page_size + 3, **options)
    written = torch.arange(page_size, page_size + context, dtype=torch.int32, device=device)
    write_random(plan, cache, written)
    slots = torch.full((tokens, width), -1, dtype=torch.int32, device=device)
    count = min(width, context)
    for token in range(tokens):
        slots[token, :count] = written[torch.randperm(context, device=device)[:count]]
    slots[1::6, count // 3 + 1 :] = -1
    slots[2::6, : min(64, count - 1)] = -1
    slots[2::6, 1::3] = -1
    slots[3::6] = -1
    slots[4::6, 0], slots[4::6, 1], slots[4::6, 2] = -5, cache.num_pages * page_size, 2**31 - 1
    return cache, slots


def attention_case(plan, tokens, context=3000):
    torch.manual_seed(tokens + context)
    cache, slots = pool_case(plan, tokens, context, plan.spec.slot_width)
    return cache, randn(plan, tokens, plan.spec.num_heads, plan.spec.head_dim), slots


def sink_of(plan):
    sink = 3 + 2 * randn(plan, plan.spec.num_heads, dtype=torch.float32)
    sink[0] = -torch.inf
    return sink


def with_gaps(plan, cache, gap):
    """The same pages, `gap` bytes further apart."""
    pages, page_size, row = cache.kv.shape
    stride = cache.kv.stride(0) + gap
    kv = cache.kv.new_full((pages * stride,), NAN_BYTE).as_strided((pages, page_size, row), (stride, row, 1))
    return plan.wrap_cache(kv.copy_(cache.kv), None)


def assert_attends(plan, cache, q, slots, result=None, sink=None, window=None):
    spec, near = plan.spec, window and (window[0].kv, window[1])
    options = {"value_dim": spec.value_dim, "sink": sink, "window": near}
    expected, expected_lse = reference.attend(cache.kv, q, slots, spec.softmax_scale, spec.kv_lora_rank, **options)
    out, lse = result or plan.attend(cache, q, slots, sink=sink, window=window, return_lse=True)
    if result is None and (sink is not None or window is not None):
        halves = q.split([spec.kv_lora_rank, spec.rope_dim], 2)
        assert reference.relative_error(plan.attend(cache, halves, slots, sink=sink, window=window), expected) < 5e-3
    assert out.is_contiguous()
    assert reference.relative_error(out, expected) < 5e-3
    torch.testing.assert_close(lse.double(), expected_lse, atol=5e-3, rtol=0)
    assert not out[expected_lse.isinf()].any()


def paged_keys(plan, lengths):
    """(cache, table, seq_lens): shuffled pages, NaN in every unused byte, garbage in every unused table entry."""
    torch.manual_seed(len(lengths))
    page_size, device = plan.page_size, plan.device
    counts = [-(-max(length, 0) // page_size) for length in lengths]
    cache = poisoned_cache(plan, sum(counts) + 1)
    pages = (torch.randperm(sum(counts), device=device) + 1).int().split(counts)
    table = torch.empty(len(lengths), max(*counts, 1) + 1, dtype=torch.int32, device=device)
    table[0::2], table[1::2] = GARBAGE_PAGES
    slots = []
    for row, owned, length in zip(table, pages, lengths, strict=True):
        row[: len(owned)] = owned
        slots.append(reference.slots_of(row, torch.arange(max(length, 0), device=device), page_size))
    write_random(plan, cache, torch.cat(slots))
    return cache, table, torch.tensor(lengths, dtype=torch.int32, device=device)


def index_query(plan, tokens):
    spec = plan.spec
    q = randn(plan, tokens, spec.index_heads, spec.index_dim)
    if plan.index_format == "fp4":  # values that e2m1 and e4m3 both hold, so that the reference sees the same query
        packed, exponents = quantize_index_fp4(q)
        codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2).long()
        values = torch.tensor(reference.E2M1_VALUES, device=plan.device)[codes]
        q = (values * 2.0 ** (exponents.float() - 127).repeat_interleave(32, -1)).bfloat16()
    return q, randn(plan, tokens, spec.index_heads, dtype=torch.float32)


def assert_scores(cache, q, weights, batch, scores, every=1, ratio=1):
    query_lens = batch.query_lens or [batch.next_n] * len(batch.seq_lens)
    rows = list(enumerate(reference.visible_lengths(batch.seq_lens.tolist(), query_lens)))
    assert scores.shape == (len(rows), batch.block_table.shape[1] * cache.index.shape[1])
    for token, (request, visible) in rows[::every] + rows[-1:]:
        if visible := visible // ratio:
            expected = reference.score_row(cache.index, batch.block_table[request], visible, q[token], weights[token])
            assert reference.relative_error(scores[token, :visible], expected) < 2e-3, f"token {token}"


def assert_selects_in_place(plan, cache, batch):
    """For a batch that a vendor scores in several calls. The plan's own buffer for scores stays as it was."""
    q, weights = index_query(plan, batch.num_tokens)
    expected = plan.top_k(plan.scores(cache, q, weights, batch), batch)
    assert torch.equal(plan.select(cache, q, weights, batch).sort().values, expected.sort().values)
    assert not plan._workspace.hold("scores", 1 << 12).any()
