"""Discovery, backend selection, cache shapes and graph support, in the real vLLM."""

import os
import subprocess
import sys

import pytest
import torch

import mla_dispatch as md
from mla_dispatch.integrations import vllm as plugin
from tests.integrations.vllm import engine as vllm_engine


def test_the_installed_vllm_is_the_known_one():
    assert plugin.status().startswith("the mla-dispatch plugin fits vLLM 0.35.0. It is on")


def test_vllm_finds_the_plugin_and_it_changes_nothing_until_turned_on(tmp_path):
    script = """
import sys
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum
load_general_plugins()
ours = [name for name in sys.modules if name.startswith("mla_dispatch.")]
assert "mla_dispatch.integrations.vllm" in ours
assert not [name for name in ours if name.endswith(("_ops", "_kernel", ".hooks")) or ".kernels." in name], ours
assert not AttentionBackendEnum.CUSTOM.is_overridden()
assert "vllm.model_executor.layers.sparse_attn_indexer" not in sys.modules
"""
    environment = os.environ | {"MLA_DISPATCH_VLLM": "0"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, cwd=tmp_path, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "generic"])
def test_both_caches_get_our_backend_and_all_layers_one_plan(build, fused, monkeypatch):
    plugin.register()  # vLLM has done so once already
    engine = build(fused).allocate_caches()
    first, second = engine.attention
    assert type(first.indexer.indexer_op).__name__ == "DispatchIndexer"
    assert [group.backend.__name__ for group in engine.groups[0]] == ["DispatchBackend"] * 2
    assert first.impl.plan is second.impl.plan
    assert first.impl.plan.spec == md.ModelSpec.from_config(vllm_engine.MODEL)


@pytest.mark.parametrize(
    ("requested", "sm", "dtype", "row"),
    [
        ("fp8", 90, torch.uint8, 656),
        ("fp8_e4m3", 90, torch.uint8, 656),
        ("fp8_ds_mla", 90, torch.uint8, 656),
        ("auto", 120, torch.uint8, 656),
        ("auto", 90, torch.bfloat16, 576),
        ("bfloat16", 90, torch.bfloat16, 576),
    ],
)
def test_vllm_allocates_our_layouts_and_they_are_wrapped_in_place(build, monkeypatch, requested, sm, dtype, row):
    monkeypatch.setattr(vllm_engine.Platform, "capability", vllm_engine.DeviceCapability(*divmod(sm, 10)))
    engine = build(layers=[0], kv_cache_dtype=requested).allocate_caches()
    with engine.step([1], [1]) as positions:
        engine.forward(0, positions, torch.randn(1, 128).bfloat16())
    (attention,) = engine.attention
    kv, index = (getattr(attention.impl._kv_view_cache[part][1], part) for part in ("kv", "index"))
    assert (kv.shape, kv.dtype, index.shape) == ((vllm_engine.PAGES, 64, row), dtype, (vllm_engine.PAGES, 64, 132))
    assert kv.data_ptr() == engine.tensors[attention.layer_name].data_ptr()
    assert index.data_ptr() == engine.tensors[attention.indexer.k_cache.prefix].data_ptr()


@pytest.mark.parametrize(("capturable", "support"), [(False, "NEVER"), (True, "UNIFORM_BATCH")])
def test_graph_support_is_the_plans(build, monkeypatch, capturable, support):
    monkeypatch.setattr(md.Plan, "cudagraph", capturable)
    assert build().allocate_caches().graph_support.min_cg_support.name == support


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype not supported"),
        ({"block_size": 128}, "block_size not supported"),
        ({"dtype": "float16"}, "dtype not supported"),
        ({"attention_config": {"indexer_kv_dtype": "mxfp4"}}, "fp8 indexer cache"),
    ],
)
def test_what_we_cannot_serve_is_refused_at_start_up(build, options, message):
    with pytest.raises(ValueError, match=message):
        build(**options)


def test_another_backend_keeps_vllms_own_indexer_and_cache_dtype(tmp_path):
    from vllm.model_executor.layers.attention import mla_attention
    from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
    from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
    from vllm.v1.attention.backends.mla.flashmla_sparse import FlashMLASparseBackend

    config = vllm_engine.make_config(tmp_path, attention_backend="FLASHMLA_SPARSE")
    slots = torch.zeros(4, 32, dtype=torch.int32)
    with vllm_engine.set_current_vllm_config(config):
        cache = DeepseekV32IndexerCache(132, torch.uint8, "cache", config.cache_config)
        op = SparseAttnIndexer(cache, 128, "ue8m0", 32, 128, 300, 300, slots)
    assert cache.get_attn_backend().get_name() == "DEEPSEEK_V32_INDEXER"
    with vllm_engine.set_forward_context(None, config):
        assert op(slots, slots, None, slots) is slots
    canonicalize = mla_attention._canonicalize_sparse_mla_kv_cache_dtype
    assert canonicalize(FlashMLASparseBackend, "nvfp4_ds_mla") == "nvfp4_ds_mla"
    assert canonicalize(mla_attention.MLACommonBackend, "fp8") == "fp8"


def test_a_custom_backend_of_another_plugin_is_not_displaced(tmp_path, monkeypatch):
    from vllm.v1.attention.backends import registry

    monkeypatch.setitem(registry._ATTN_OVERRIDES, registry.AttentionBackendEnum.CUSTOM, "other.Backend")
    with pytest.raises(md.MLADispatchError, match=r"taken by other\.Backend"):
        plugin.register()
