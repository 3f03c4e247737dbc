"""`from_config` against the attention modules that transformers builds from the same config."""

import pytest
import torch
import transformers

import mla_dispatch as md
from mla_dispatch.spec import layer_kinds

pytestmark = pytest.mark.filterwarnings("error:the spec leaves")

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "original_max_position_embeddings": 4096}
CONFIGS = [
    *[(name, {}) for name in ("deepseek_v32", "glm_moe_dsa", "deepseek_v4", "glm5_next_text", "hy_v4", "axk2")],
    *[(name, {}) for name in ("dots3_note_text", "mistral_large4_text", "hy_v4_vl_text")],
    ("deepseek_v32", {"rope_parameters": {**YARN, "mscale_all_dim": 1.0}}),
    ("glm_moe_dsa", {"rope_parameters": {**YARN, "mscale": 1.0}, "index_topk_freq": 4, "index_skip_topk_offset": 3}),
    ("deepseek_v4", {"compress_ratios": [0, 4, 128, 0, 4, 4], "rope_parameters": {**YARN, "mscale_all_dim": 1.0}}),
]


@pytest.mark.parametrize(("model_type", "options"), CONFIGS)
def test_specs_agree_with_the_modules(model_type, options, tmp_path):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    config = transformers.AutoConfig.for_model(model_type, num_hidden_layers=6, **options)
    with torch.device("meta"):
        modules = [layer.self_attn for layer in transformers.AutoModel.from_config(config).layers]
    config.save_pretrained(tmp_path)
    kinds = layer_kinds(config)
    assert kinds == layer_kinds(tmp_path)
    assert sum(len(kind.layers) for kind in kinds) == sum(hasattr(module, "scaling") for module in modules)
    for spec, _, layers, _, index_pools in kinds:
        indexers = [part for n in layers for name, part in modules[n].named_modules() if name.endswith("indexer")]
        assert len(indexers) == index_pools
        assert {indexer.index_topk for indexer in indexers} <= {spec.index_budget or spec.topk}
        for number in layers:
            module = modules[number]
            assert md.ModelSpec.from_config(config, layer=number) == spec
            assert spec.softmax_scale == pytest.approx(module.scaling, rel=1e-12)
            row = module.kv_proj if model_type == "deepseek_v4" else module.kv_a_proj_with_mqa
            assert (spec.num_heads, spec.head_dim) == (module.num_heads, row.out_features)
            assert (spec.sinks, spec.window) == (hasattr(module, "sinks"), getattr(module, "sliding_window", 0) or 0)


def test_a_wrapper_is_read_as_its_text_model():
    spec = md.ModelSpec.from_config(transformers.AutoConfig.for_model("glm5_next"))
    assert (spec.topk, spec.slot_width, spec.rope_dim, spec.index_groups) == (2176, 2176, 0, "tail")


@pytest.mark.parametrize(("model_type", "cause"), [("deepseek_v3", "dense MLA"), ("llama", "not an MLA model")])
def test_other_models_are_refused_by_kind(model_type, cause):
    with pytest.raises(md.MLADispatchError, match=cause):
        md.ModelSpec.from_config(transformers.AutoConfig.for_model(model_type))
