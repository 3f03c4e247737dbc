import json
import math

import pytest

import mla_dispatch as md
from mla_dispatch.model_config import PRESETS

pytestmark = pytest.mark.filterwarnings("error")

V32 = {"model_type": "deepseek_v32", **PRESETS["deepseek-v3.2"]}
YARN_SCALE = 192**-0.5 * (1 + 0.1 * math.log(40)) ** 2
EXPECTED = md.ModelSpec(num_heads=128, index_heads=64, topk=2048, softmax_scale=YARN_SCALE)
DEEPSEEKS_OWN = {
    **{key: V32[key] for key in V32 if key.startswith(("index", "kv", "qk"))},
    "dim": 7168,
    "n_layers": 61,
    "n_heads": 128,
    "scale_fmt": "ue8m0",
}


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
        {**V32, "sliding_window": None, "image_token_index": 7, "index_k_norm_type": "rms", "is_causal": True},
        {**V32, "sliding_window": 4096, "use_sliding_window": False, "learnable_sink": "false", "index_init_tokens": 0},
        DEEPSEEKS_OWN,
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
        ({**V32, "rope_scaling": {"type": "yarn", "factor": 40, "mscale_all_dim": 1e200}}, "mscale_all_dim"),
        ({**V32, "num_attention_heads": 1e300}, "num_attention_heads must be a whole number of at most"),
        ({**V32, "index_topk": 10**5000}, "index_topk must be a number, got a huge int"),
        ({"model_type": "llama"}, "not an MLA model"),
        ({"model_type": "deepseek_v3", "kv_lora_rank": 512}, "dense MLA"),
        ("deepseek-ai/DeepSeek-V3.2", "local config.json, its folder, or a preset"),
        (None, "got NoneType"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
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
