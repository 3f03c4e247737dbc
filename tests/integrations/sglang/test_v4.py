"""DeepSeek-V4's three kinds of layer, through SGLang's backend, pools and metadata."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from mla_dispatch import reference
from tests.integrations.sglang import installed, steps
from tests.integrations.sglang.installed import DEVICE

# isort: split
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.test.kits.attention_unittest.attention_methods import dsv4_attention as kit

RATIOS = [0, 4, 128]
CONTEXT, TOPK, WINDOW = 2560, 512, 128
SLOTS = 2 * CONTEXT + 256
PREFIXES = (2300, 1)  # past top-k, and before the first entry


def case_of(kind, prefixes):
    mode, counts = steps.KINDS[kind]
    return kit.DSV4AttentionCase(kind, "dsv4", mode, steps.HEADS, 256, prefixes, counts)


@pytest.fixture(autouse=True)
def _on_sm90(monkeypatch):
    installed.as_on_gpu(monkeypatch, 90)
    stock = kit.DeepSeekV4TokenToKVPool
    monkeypatch.setattr(kit, "DeepSeekV4TokenToKVPool", lambda **sizes: stock(**sizes | {"c4_size": SLOTS // 4}))
    # The compressors are SGLang's own, and their plans are CUDA kernels.
    monkeypatch.setattr(
        "sglang.srt.layers.attention.deepseek_v4_backend.create_paged_compressor_data", lambda *_, **__: None
    )


def build(case):
    model = kit.TinyDSV4ModelConfig(num_heads=steps.HEADS, context_len=CONTEXT, compression_ratios=RATIOS)
    model.hf_config.index_n_heads = steps.INDEX_HEADS
    sizes = {"max_context_len": CONTEXT, "swa_size": SLOTS, "compression_ratios": RATIOS}
    runner = kit.MockDSV4ModelRunner(case=case, model_config=model, dtype=torch.bfloat16, device=DEVICE, **sizes)
    runner.token_to_kv_pool.register_mapping(
        torch.tensor([*range(SLOTS), -1], device=DEVICE)
    )  # as SGLang's allocator ends it
    runner.model.attention = torch.nn.Module()
    runner.model.attention._kernel_num_heads = lambda tokens: 64
    return runner, ATTENTION_BACKENDS["dsv4"](runner)


def check_layers(case, runner, backend, batch):
    pool, seen, tokens = runner.token_to_kv_pool, steps.seen_slots(case, runner), case.num_input_tokens
    for number, ratio in enumerate(RATIOS):
        fill = partial(steps.fill, backend.pools[ratio].plan)
        near = far = fill(pool.get_swa_key_buffer_radix(number))
        entries = [slots[ratio - 1 :: ratio] // ratio if ratio else slots[:0] for slots in seen]
        if ratio:
            far = fill(pool.get_extra_key_buffer(number))
        if ratio == 4:
            index, (q, weights) = fill(index=pool.get_index_k_with_scale_buffer(number)), steps.index_query(tokens)
            best = [keys[steps.best_keys(index, keys, q[t], weights[t], TOPK)] for t, keys in enumerate(entries)]
            indexer = SimpleNamespace(layer_id=number, compute_weights=lambda x, skip_scale: None)
            indexer.compute_q = lambda *_, query=(q, weights): query
            backend.forward_c4_indexer(
                torch.empty(tokens, 1), torch.empty(tokens, 1), indexer, batch, skip_compressor=True
            )
            entries = [row[row >= 0] for row in backend.forward_metadata.core_metadata.c4_sparse_page_indices]
            for picked, wanted in zip(entries, best, strict=True):
                assert len(picked) == len(wanted)
                assert len(set(picked.tolist()) ^ set(wanted.tolist())) <= 2  # FP8 sums may swap the last pick
        q, sink = steps.normal(tokens, steps.HEADS, 512), steps.normal(steps.HEADS).float() + 3
        layer = RadixAttention(steps.HEADS, 512, 512**-0.5, 1, number)
        with forward_context(ForwardContext(attn_backend=backend)):
            out = backend.forward(q, q, q, layer, batch, compress_ratio=ratio, save_kv_cache=False, attn_sink=sink)
        window = near, steps.padded([slots[-WINDOW:] for slots in seen])
        expected, _ = reference.attend(
            far, q, steps.padded(entries), 512**-0.5, 448, value_dim=512, sink=sink, window=window
        )
        assert reference.relative_error(out, expected) < 5e-3, f"ratio {ratio}"


@pytest.mark.parametrize("kind", ["decode", "verify", "mixed", "prefill"])
def test_each_kind_of_layer_attends_as_the_reference_does(kind):
    case = case_of(kind, PREFIXES)
    runner, backend = build(case)
    batch = steps.forward_batch(case, runner)
    backend.init_forward_metadata(batch)
    assert runner.model.attention._kernel_num_heads(1) == steps.HEADS
    check_layers(case, runner, backend, batch)


@pytest.mark.parametrize("kind", ["decode", "verify"])
def test_a_graphs_metadata_serves_the_next_step(kind):
    first, second = case_of(kind, PREFIXES), case_of(kind, (200, 2400))
    runner, backend = build(first)
    backend.init_cuda_graph_state(2, first.num_input_tokens)
    backend.init_forward_metadata_out_graph(steps.forward_batch(first, runner), in_capture=True)
    batch = steps.forward_batch(second, runner, seed=1)
    backend.init_forward_metadata_out_graph(batch)
    backend.init_forward_metadata_in_graph(batch)
    check_layers(second, runner, backend, batch)
