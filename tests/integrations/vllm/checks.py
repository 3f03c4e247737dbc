"""Runs a step through vLLM's layers, and holds what passed through the plugin against the reference."""

from unittest import mock

import torch

from mla_dispatch import reference
from tests.integrations.vllm.engine import MODEL, PAGE, PAGES


def fill_caches(engine):
    """Random history in every page, and shuffled pages for every request. Page 0 is vLLM's spare."""
    engine.table[:4, :5] = (torch.randperm(PAGES - 1)[:20] + 1).view(4, 5)
    slots = torch.arange(PAGES * PAGE)
    for attention in engine.attention:
        plan, index = attention.impl.plan, attention.indexer.k_cache.kv_cache if attention.indexer else None
        cache = plan.wrap_cache(attention.kv_cache, index)
        for piece in slots.split(plan.max_tokens):
            latent, rope, key = torch.randn(len(piece), 704).bfloat16().split([512, 64, 128], 1)
            plan.write(cache, latent, rope, None if index is None else key, piece)
    return engine


def check_step(engine, seq_lens, query_lens, padded_tokens=0):
    rows = reference.visible_lengths(seq_lens, query_lens)
    with engine.step(seq_lens, query_lens, padded_tokens) as positions:
        hidden = torch.randn(len(positions), MODEL["hidden_size"]).bfloat16()
        for number, attention in enumerate(engine.attention):
            impl = attention.impl
            with (
                mock.patch.object(impl, "select", wraps=impl.select) as select,
                mock.patch.object(impl, "forward_mqa", wraps=impl.forward_mqa) as attend,
            ):
                output = engine.forward(number, positions, hidden)
            slots = engine.selected[: len(positions)]
            assert (slots[len(rows) :] == -1).all()
            _check_writes(engine, number, rows, hidden[: len(rows)])
            if attention.indexer is not None:
                _, q, _, weights, _ = select.call_args.args
                for token, (request, visible) in enumerate(rows):
                    pages, index = engine.table[request], attention.indexer.k_cache.kv_cache
                    scores = reference.score_row(index, pages, visible, q[token], weights[token])
                    assert reference.is_exact_top_k(scores, pages, PAGE, slots[token])
            latent, _ = reference.attend(attention.kv_cache, torch.cat(attend.call_args.args[0], -1), slots, impl.scale)
            heads = torch.einsum("thl,hlv->thv", latent, attention.W_UV.double())
            expected = heads.flatten(1) @ engine.layers[number].o_proj.weight.double().T
            assert reference.relative_error(output, expected) < 1e-2


def _check_writes(engine, number, rows, hidden):
    """Whoever wrote the new tokens, vLLM or we, they read back in our layouts. The rotated parts are left out."""
    layer, attention = engine.layers[number], engine.attention[number]
    slots = torch.stack([reference.slots_of(engine.table[r], torch.tensor(seen - 1), PAGE) for r, seen in rows])
    latent = layer.fused_qkv_a_proj(hidden)[0][:, MODEL["q_lora_rank"] :][:, :512].double()
    latent = torch.nn.functional.rms_norm(latent, [512])
    assert _close_in_e4m3(reference.read_kv(attention.kv_cache, slots)[:, :512], latent)
    if attention.kv_cache.dtype == torch.uint8:
        scales = attention.kv_cache[slots // PAGE, slots % PAGE, 512:528].view(torch.float32)
        assert (torch.frexp(scales).mantissa == 0.5).all()
    if attention.indexer is not None:
        key = torch.nn.functional.layer_norm(attention.indexer.wk_weights_proj(hidden)[0][:, :128].double(), [128])
        stored = reference.read_index(attention.indexer.k_cache.kv_cache, torch.arange(PAGES))[slots]
        assert _close_in_e4m3(stored[:, 64:], key[:, 64:])


def _close_in_e4m3(stored, exact):
    """By each row's median: Triton's interpreter loses the carry when it rounds up to a power of two."""
    return ((stored - exact) / exact).abs().median(1).values.max() < 2**-4
