import json
import math

import pytest
import torch

import mla_dispatch as md
from mla_dispatch.model_config import PRESETS

V32 = {"model_type": "deepseek_v32", **PRESETS["deepseek-v3.2"]}
YARN_SCALE = 192**-0.5 * (1 + 0.1 * math.log(40)) ** 2
EXPECTED = md.ModelSpec(num_heads=128, index_heads=64, topk=2048, softmax_scale=YARN_SCALE)


def without(key):
    return {name: value for name, value in V32.items() if name != key}


def test_presets():
    assert md.ModelSpec.from_config("DeepSeek-V3.2") == EXPECTED
    assert round(EXPECTED.softmax_scale, 4) == 0.1352
    assert md.ModelSpec.from_config("glm-5", tensor_parallel=8) == md.ModelSpec(8, 32, 2048, 1 / 16)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_file_or_its_folder_in_any_encoding(tmp_path, encoding):
    text = json.dumps({"_name_or_path": "C:/Users/José", **V32}, indent=2, ensure_ascii=False)
    (tmp_path / "config.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert md.ModelSpec.from_config(tmp_path) == md.ModelSpec.from_config(str(tmp_path / "config.json")) == EXPECTED


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "wrapper", "num_attention_heads": 16, "text_config": V32},
        {"llm_config": V32},
        {**V32, "text_config": None},
        {**V32, "num_attention_heads": 128.0, "index_topk": 2.048e3, "index_n_heads": "64"},
        {**V32, "rope_scaling": None, "rope_parameters": {"rope_type": "yarn", "factor": 40.0, "mscale_all_dim": 1}},
    ],
)
def test_forms_of_the_same_model(config):
    assert md.ModelSpec.from_config(config) == EXPECTED


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (without("index_topk"), "has no index_topk; add it"),
        (without("qk_nope_head_dim"), "has no qk_nope_head_dim"),
        ({**V32, "index_topk": 2048.5}, "index_topk must be a whole number"),
        ({**V32, "index_topk": True}, "index_topk must be a number"),
        ({**V32, "index_topk": 10**400}, "index_topk must be a number"),
        ({**V32, "rope_scaling": "yarn"}, "rope_scaling must be an object"),
        ({**V32, "rope_scaling": {"type": "yarn", "mscale_all_dim": 1}}, "has no factor"),
        ({"text_config": [1]}, "text_config must be"),
        ("deepseek-ai/DeepSeek-V3.2", "local config.json, its folder, or a preset"),
        (None, "got NoneType"),
    ],
)
def test_a_bad_config_names_its_cause(config, cause):
    with pytest.raises(md.MLADispatchError, match=cause):
        md.ModelSpec.from_config(config)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"[]", "must hold a JSON object"),
        (b'{"a": 1,}', "not valid JSON.*line 1"),
        (b"// saved by hand\n{}", "near '// saved"),
        (b"\x80\x02\xff", "not valid JSON"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_bad_file_names_its_cause(tmp_path, content, cause):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(md.MLADispatchError, match=cause):
        md.ModelSpec.from_config(tmp_path)


def test_heads_must_divide_among_ranks():
    with pytest.raises(md.MLADispatchError, match=r"128 attention heads do not divide by .* 3; use one of 1, 2, 4"):
        md.ModelSpec.from_config(V32, tensor_parallel=3)


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


@pytest.mark.parametrize("model_type", ["deepseek_v32", "glm_moe_dsa"])
@pytest.mark.parametrize("rope", [{}, {"factor": 40.0, "mscale_all_dim": 1.0}, {"factor": 8.0, "mscale": 1.0}])
def test_agrees_with_the_attention_module_of_transformers(transformers, tmp_path, model_type, rope):
    scaling = {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, **rope}} if rope else {}
    config = transformers.AutoConfig.for_model(model_type, num_hidden_layers=1, **scaling)
    with torch.device("meta"):
        attention = transformers.AutoModel.from_config(config).layers[0].self_attn
    config.save_pretrained(tmp_path)
    spec = md.ModelSpec.from_config(config)
    assert spec == md.ModelSpec.from_config(tmp_path)
    assert spec.softmax_scale == pytest.approx(attention.scaling, rel=1e-12)
    assert (spec.num_heads, spec.head_dim) == (attention.num_heads, attention.kv_a_proj_with_mqa.out_features)
    assert (spec.index_heads, spec.topk) == (attention.indexer.n_heads, attention.indexer.index_topk)


def test_a_nested_model_with_no_rope_and_a_pooled_indexer(transformers):
    with pytest.warns(UserWarning, match="pools its keys"):
        spec = md.ModelSpec.from_config(transformers.AutoConfig.for_model("glm5_next"))
    assert spec == md.ModelSpec(num_heads=64, index_heads=32, topk=2176, softmax_scale=1 / 16, rope_dim=0)


def test_attention_sinks_are_not_dropped_in_silence(transformers):
    with pytest.warns(UserWarning, match="attention sinks"):
        md.ModelSpec.from_config(transformers.AutoConfig.for_model("hy_v4"))


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [("deepseek_v3", "dense MLA"), ("deepseek_v4", "DeepSeek-V4"), ("llama", "not an MLA model")],
)
def test_other_models_are_refused_by_kind(transformers, model_type, cause):
    with pytest.raises(md.MLADispatchError, match=cause):
        md.ModelSpec.from_config(transformers.AutoConfig.for_model(model_type))
