"""Discovery, backend selection, cache shapes and graph support, in the real vLLM."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

import mla_dispatch as md
from mla_dispatch.integrations import vllm as plugin
from tests.integrations.vllm import cpu_as_cuda, models
from tests.integrations.vllm import engine as vllm_engine
from tests.integrations.vllm.checks import check_step, fill_caches
from tests.tools.test_comparison import tool

SPLIT_CONTEXT = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2, "distributed_executor_backend": "mp"}
LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16"}


def test_the_installed_vllm_is_the_known_one():
    assert plugin.status().startswith("the mla-dispatch plugin fits vLLM 0.35.0. Serve with")


def test_vllm_finds_the_plugin_and_it_changes_nothing_until_turned_on(tmp_path):
    script = """
import sys
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum
load_general_plugins()
ours = [name for name in sys.modules if name.startswith("mla_dispatch.")]
assert "mla_dispatch.integrations.vllm" in ours
assert not [name for name in ours if name.endswith(("_ops", "_kernel", ".hooks")) or ".kernels.cuda" in name], ours
assert not AttentionBackendEnum.CUSTOM.is_overridden()
assert "vllm.model_executor.layers.sparse_attn_indexer" not in sys.modules
try:
    AttentionBackendEnum.CUSTOM.get_class()
except ValueError as error:
    print(error)
assert AttentionBackendEnum.TRITON_MLA.get_path().endswith("TritonMLABackend")
"""
    environment = os.environ | {"MLA_DISPATCH_VLLM": "0"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, cwd=tmp_path, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    assert "set MLA_DISPATCH_VLLM=1 on every node" in result.stdout.decode()


@pytest.mark.parametrize("backend", [None, "CUSTOM"])
@pytest.mark.parametrize("layer", [models.fused, models.generic])
def test_both_caches_get_our_backend_and_all_layers_one_plan(build, layer, backend):
    plugin.register()  # vLLM has done so once already
    engine = build(layer, attention_backend=backend).allocate_caches()
    first, second = engine.attention
    assert type(first.indexer.indexer_op).__name__ == "DispatchIndexer"
    assert [group.backend.__name__ for group in engine.groups[0]] == ["DispatchBackend"] * 2
    assert first.impl.plan is second.impl.plan
    assert first.impl.plan.spec == md.ModelSpec.from_config(models.V32)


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
    monkeypatch.setattr(cpu_as_cuda.Platform, "capability", cpu_as_cuda.DeviceCapability(*divmod(sm, 10)))
    engine = build(layers=[0], kv_cache_dtype=requested).allocate_caches()
    with engine.step([1], [1]) as positions:
        engine.forward(0, positions, torch.randn(1, 128).bfloat16())
    (attention,) = engine.attention
    pools = {"kv": attention.kv_cache, "index": attention.indexer.k_cache.kv_cache}
    kv, index = (pool.dispatch_caches[attention.impl.plan].part(name) for name, pool in pools.items())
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
        ({"kv_cache_dtype": "fp8_e5m2"}, "pass --kv-cache-dtype fp8 in place of fp8_e5m2"),
        ({"block_size": 128}, "drop --block-size 128 or make it 64"),
        ({"dtype": "float16", "block_size": 16}, "make it 64; pass --dtype bfloat16. To serve without the plugin"),
        ({"attention_config": {"indexer_kv_dtype": "mxfp4"}}, "drop indexer_kv_dtype=mxfp4"),
        ({"model": models.HY4, **SPLIT_CONTEXT}, "to serve Hy4 .* drop --decode-context-parallel-size"),
        ({"model": models.FLASH, "block_size": 384}, "drop --block-size 384 or make it 256"),
        ({"model": models.V41, "additional_config": {"decode_backend": "latency_specialized"}}, "drop --monokernel"),
        ({"model": models.FLASH | {"index_kpool": 16}, "attention_backend": "CUSTOM"}, "does not serve Glm5Next"),
        ({"model": LLAMA, "attention_backend": "CUSTOM"}, "does not serve LlamaForCausalLM .* drop --attention-b"),
    ],
)
def test_what_we_cannot_serve_is_refused_with_the_fix_before_any_worker_starts(tmp_path, options, message):
    with pytest.raises(md.MLADispatchError, match=message):
        vllm_engine.make_config(tmp_path, **options)


def test_v4s_vision_model_is_refused(tmp_path):
    from mla_dispatch.integrations.vllm.options import choose_backend

    config = vllm_engine.make_config(tmp_path, models.V4)
    config.model_config.hf_text_config.vision_n_layers = 2  # vLLM's CPU build has no such model to configure
    with pytest.raises(md.MLADispatchError, match="does not serve DeepseekV4"):
        choose_backend(config)


def test_the_switch_alone_leaves_another_model_to_vllm(tmp_path):
    assert vllm_engine.make_config(tmp_path, LLAMA, block_size=16).attention_config.backend is None


def test_a_dense_draft_models_layers_get_vllms_own_choice(tmp_path):
    from vllm.v1.attention.selector import get_attn_backend

    with (
        vllm_engine.set_current_vllm_config(vllm_engine.make_config(tmp_path)),
        mock.patch.object(cpu_as_cuda.Platform, "get_attn_backend_cls", return_value="builtins.int") as choose,
    ):
        get_attn_backend(96, torch.bfloat16, "auto")
    assert choose.call_args.args == (None,)


@pytest.mark.parametrize("sm", [80, 86, 89, 120, 121])
@pytest.mark.parametrize(("layer", "model"), [(models.fused, models.V32), (models.hy4, models.HY4)])
def test_vllms_start_up_checks_accept_a_card_without_deepgemm_or_flashmla(build, as_card, sm, layer, model):
    with as_card(sm):
        engine = build(layer, layers=[0], model=model, kv_cache_dtype="fp8")
    assert engine.attention[0].prefill_backend is None
    check_step(fill_caches(engine.allocate_caches()), [150], [2])


def test_on_sm100_a_draft_on_vllms_indexer_cannot_share_our_writers(build, monkeypatch):
    monkeypatch.setattr("vllm.utils.deep_gemm.mqa_logits_use_mx_scales", lambda: True)
    target = build(layers=[0])
    target.config.attention_config.backend = None
    with pytest.raises(md.MLADispatchError, match='needs "attention_backend": "CUSTOM" in its speculative config'):
        vllm_engine.Engine(target.config, layers=[1])


@pytest.mark.parametrize("name", ["deepseek-v3.2", "glm-5", "hy4"])  # the others need CUDA to be built
def test_vllm_builds_the_models_that_the_comparison_offers(tmp_path, build, name):
    from vllm.model_executor.model_loader.utils import initialize_model

    config = vllm_engine.make_config(tmp_path, tool.preset_config(name, 8, 1))
    with vllm_engine.set_default_torch_dtype(torch.bfloat16):
        initialize_model(config)
    (attention,) = (
        layer for layer in config.compilation_config.static_forward_context.values() if hasattr(layer, "impl")
    )
    assert attention.impl.plan.spec.topk == 2048


def test_stock_vllm_refuses_such_a_card(build, as_card):
    with as_card(80), pytest.raises(RuntimeError, match="requires DeepGEMM"):
        build(attention_backend="FLASHMLA_SPARSE")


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
