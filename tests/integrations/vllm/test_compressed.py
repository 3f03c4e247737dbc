"""DeepSeek-V4's and V4.1's layers, with vLLM's own compressors, indexers' queries and lists of windows.

Two of its kernels cannot run here. We write the window in place of the first, and leave out the output's projection.
"""

import functools
from importlib import import_module
from unittest import mock

import pytest
import torch

import mla_dispatch as md
from mla_dispatch import reference
from tests.integrations.vllm import checks, models
from tests.integrations.vllm.engine import MAX_TOKENS, set_forward_context

WINDOW, TOPK, BLOCKS, BLOCK = 48, 32, 8, 8
SPECULATIVE = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}
FAMILIES = pytest.mark.parametrize("model", [models.V4, models.V41], ids=["V4", "V4.1"])
STEPS = {  # seq_lens, query_lens, tokens with padding
    "decode, padded for a graph": ([256, 1, 291, 0], [1, 1, 1, 0], 4),
    "speculative": ([129, 258], [3, 3], 0),
    "mixed": ([200, 100, 259, 5], [1, 2, 6, 5], 16),
    "so short that vLLM picks everything itself": ([20, 5], [1, 5], 0),
}


@pytest.fixture
def layers(build, monkeypatch):
    queries = import_module("vllm.models.deepseek_v4.common.ops.fused_indexer_q")
    no_card = mock.Mock(wraps=queries.current_platform, **{"is_cpu.return_value": False})
    monkeypatch.setattr(queries, "current_platform", no_card)  # the Triton kernel, as the CPU's is compiled
    scores = import_module("vllm.models.deepseek_v4.compressor").DeepseekV4CompressorKVScoreLinear
    monkeypatch.setattr(scores, "forward", lambda self, states: states.float() @ self.weight.float().T)  # no CPU op

    def layers(model, **options):
        count = model.get("text_config", model)["num_hidden_layers"]
        shared = {"candidate_block_buffer": torch.zeros(MAX_TOKENS, BLOCKS).int()} if model is models.V41 else {}
        make_layer = functools.partial(models.compressed, **shared)
        return build(make_layer, range(count), model=model, num_gpu_blocks_override=1000, **SPECULATIVE | options)

    return layers


def with_history(engine):
    engine.allocate_caches("BLHNC")
    for layer in engine.layers:
        _fill(engine, layer, layer.swa_cache_layer.prefix, 1)
        if layer.compressor is not None:
            _fill(engine, layer, layer.prefix, layer.compress_ratio)
            if layer.indexer is not None:
                _fill(engine, layer, layer.indexer.k_cache.prefix, layer.compress_ratio)
        layer._fused_qnorm_rope_kv_insert = functools.partial(_write_window, layer)
        layer._o_proj = lambda attended, positions: attended
    return engine


def _pool(engine, name):
    return engine.config.compilation_config.static_forward_context[name].kv_cache


def _fill(engine, layer, name, ratio):
    plan, pool = layer.plan, _pool(engine, name)
    used = torch.cat([engine.locate(name, request, torch.arange(300 // ratio), ratio)[0] for request in range(4)])
    for slots in used.split(plan.max_tokens):
        latent, rope, key = torch.randn(len(slots), 640).bfloat16().split([448, 64, 128], 1)
        if "indexer" in name:
            plan.write(plan.wrap_cache(None, pool), None, None, key, slots)
        else:
            plan.write(plan.wrap_cache(pool, None), latent, rope, None, slots)


def _write_window(layer, q, kv, positions, metadata):
    if metadata:
        window = layer.plan.wrap_cache(layer.swa_cache_layer.kv_cache, None)
        layer.plan.write(window, *kv.split([448, 64], 1), None, metadata[layer.swa_cache_layer.prefix].slot_mapping)
    return q


def _entries(engine, name, request, count, ratio):
    """A request's first rows, dequantized."""
    pool, slots = _pool(engine, name), engine.locate(name, request, torch.arange(count), ratio)[0]
    if "indexer" not in name:
        return reference.read_kv(pool, slots)
    pages, page_of = (slots // pool.shape[1]).unique(return_inverse=True)
    return reference.read_index(pool, pages)[page_of * pool.shape[1] + slots % pool.shape[1]]


def check_step(engine, seq_lens, query_lens, padded_tokens, **options):
    rows, picks, candidates = reference.visible_lengths(seq_lens, query_lens), {}, {}
    with engine.step(seq_lens, query_lens, padded_tokens, **options) as positions:
        hidden = torch.randn(len(positions), engine.model.hidden_size).bfloat16()
        for number, layer in enumerate(engine.layers):
            ratio, owned = layer.compress_ratio, [layer.prefix] if layer.compressor else []
            owned += [layer.indexer.k_cache.prefix] if owned and layer.indexer else []
            before = {name: _entries(engine, name, 0, 300 // ratio, ratio) for name in owned}
            with mock.patch.object(layer, "_sparse_indexer_and_attn", wraps=layer._sparse_indexer_and_attn) as inner:
                output = engine.forward(number, positions, hidden)
            for name, old in before.items():  # vLLM's writers stored the first request's new entries, and no others
                changed = (_entries(engine, name, 0, len(old), ratio) != old).any(1).nonzero().flatten().tolist()
                assert changed == list(range((seq_lens[0] - query_lens[0]) // ratio, seq_lens[0] // ratio))
            _, index_q, _, weights, q, *_ = inner.call_args.args
            for token, (request, seen) in enumerate(rows):
                keys = _entries(engine, layer.swa_cache_layer.prefix, request, seen, 1)[-WINDOW:]
                if layer._entries_name and (visible := seen // ratio):
                    if ratio == 128 or (layer.indexer is not None and index_q is None):
                        picks[token] = torch.arange(visible)
                    elif layer.indexer is not None:
                        index = _entries(engine, layer.indexer.k_cache.prefix, request, visible, ratio)
                        scores = checks.score(index, index_q[token], weights[token])
                        picks[token] = _pick(engine.model, number, scores, candidates, token)
                    keys = torch.cat(
                        [keys, _entries(engine, layer._entries_name, request, visible, ratio)[picks[token]]]
                    )
                logits = torch.cat([q[token].double() @ keys.T * 512**-0.5, layer.attn_sink.double()[:, None]], 1)
                assert reference.relative_error(output[token], logits.softmax(1)[:, :-1] @ keys) < 1e-2


def _pick(model, layer, scores, candidates, token):
    """V4.1's candidates are the best blocks by their best entry, and always the newest."""
    source, blocks = getattr(model, "candidate_source_layer_id", None), torch.arange(len(scores)) // BLOCK
    if layer == source:
        peaks = torch.stack([block.max() for block in scores.split(BLOCK)])
        peaks[-1] = torch.inf
        candidates[token] = checks.best(peaks, BLOCKS)
    elif source is not None and layer > source:
        scores = scores.where(torch.isin(blocks, candidates[token]), -torch.inf)
    return checks.best(scores, TOPK)


@FAMILIES
def test_each_kind_of_layer_matches_the_reference(layers, model):
    engine = with_history(layers(model))
    for step in STEPS.values():
        check_step(engine, *step)


@FAMILIES
def test_adaptive_verification(layers, model):
    engine = layers(model)
    engine.config.speculative_config.enable_adaptive_verification = True
    check_step(with_history(engine), [257, 140, 133], [3, 1, 6], 0, host_lens=[2, 2, 6])


@FAMILIES
def test_the_plans_have_the_configs_rules_and_one_workspace(layers, model):
    engine = layers(model)
    for number, layer in enumerate(engine.layers):
        spec, expected = layer.plan.spec, md.ModelSpec.from_config(model, layer=number)
        for field in ("num_heads", "softmax_scale", "value_dim", "window", "index_ratio", "sinks"):
            assert getattr(spec, field) == getattr(expected, field), (number, field)
        assert layer.indexer is None or spec == expected
        assert layer.plan._workspace is engine.layers[0].plan._workspace


@FAMILIES
def test_on_sm120_without_deepgemm_it_starts_and_makes_the_profile_run(layers, as_card, model):
    with as_card(120):
        engine = layers(model)
    for number, layer in enumerate(engine.layers):
        layer._o_proj = lambda attended, positions: attended
        with set_forward_context(None, engine.config, 2), torch.inference_mode():
            assert not engine.forward(number, torch.arange(2), torch.randn(2, 128).bfloat16()).any()


def test_on_sm100_v4s_writer_stores_the_key_scales_that_we_read(layers, monkeypatch):
    writer = "vllm.models.deepseek_v4.common.ops.fused_compress_quant_cache"
    monkeypatch.setattr(f"{writer}.mqa_logits_use_mx_scales", lambda: True)
    engine = with_history(layers(models.V4))
    check_step(engine, [200], [1], 0)
    newest = _entries(engine, engine.layers[1].indexer.k_cache.prefix, 0, 50, 4)[-1]
    assert 0.8 < newest.square().mean().sqrt() < 1.2  # it was normed


def test_v41s_other_rows_are_refused(layers, as_card):
    with as_card(100), pytest.raises(md.MLADispatchError, match="528-byte"):
        layers(models.V41)


def test_another_backend_keeps_vllms_layer(layers):
    engine = layers(models.V4, attention_backend="FLASHMLA_SPARSE_DSV4")
    assert {type(layer).__name__ for layer in engine.layers} == {"DeepseekV4FlashMLAAttention"}
