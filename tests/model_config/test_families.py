from dataclasses import replace

import pytest

import mla_dispatch as md
from mla_dispatch.spec import layer_kinds
from tests.model_config.families import FAMILIES, GLM, V4, V32, V41, without

pytestmark = pytest.mark.filterwarnings("error")

read = md.ModelSpec.from_config
PLAIN = md.ModelSpec(8, 32, 2048, 1 / 16)
WINDOW = md.ModelSpec(8, 0, 0, 512**-0.5, 448, 64, value_dim=512, sinks=True, window=128)
RATIO_4 = replace(WINDOW, index_heads=64, topk=512, index_ratio=4)
RATIO_128 = replace(WINDOW, topk=8192, index_ratio=128)
RATIO_2 = replace(RATIO_4, index_heads=32, index_ratio=2)
V4_KINDS = [(WINDOW, range(2), 0, 0), (RATIO_4, range(2, 43, 2), 21, 21), (RATIO_128, range(3, 43, 2), 20, 0)]
LONGCAT = replace(PLAIN, softmax_scale=0.15781170, index_first=16, index_last=1024)
NO_INDEXER = {"index_heads": 0, "topk": 0}

# At tensor_parallel=8: the spec, its layers, and how many own a cache and index keys.
KINDS = {
    "deepseek-v4-flash": V4_KINDS,
    "v4, DeepSeek's own": V4_KINDS,
    "v4, SGLang's": V4_KINDS,
    "deepseek-v4-pro": [
        (replace(RATIO_128, num_heads=16), [0, *range(1, 61, 2)], 31, 0),
        (replace(RATIO_4, num_heads=16, topk=1024), range(2, 61, 2), 30, 30),
    ],
    "deepseek-v4.1-flash": [
        (WINDOW, range(2), 0, 0),
        (RATIO_2, range(2, 20), 3, 3),
        (replace(RATIO_2, index_ratio=1, candidate_blocks=2048, candidate_block_size=8), range(20, 40), 1, 1),
    ],
    "glm-5": [(PLAIN, range(78), 78, 78)],
    "glm-5.2": [(PLAIN, range(78), 78, 21)],
    "glm-5.3-flash": [
        (
            replace(PLAIN, topk=2176, rope_dim=0, index_ratio=4, index_groups="tail", index_budget=2048),
            range(3, 45, 4),
            11,
            11,
        )
    ],
    "hy4": [(replace(PLAIN, sinks=True), range(78), 78, 21)],
    "hy4-flash": [
        (replace(PLAIN, **NO_INDEXER, sinks=True, window=512), [0, 2], 0, 0),
        (replace(PLAIN, num_heads=4, index_heads=16, sinks=True, index_ratio=4, index_groups="own"), [1, 3], 2, 2),
    ],
    "longcat-2": [(LONGCAT, range(76), 76, 38)],
    "longcat": [(LONGCAT, range(76), 76, 38)],
    "dots3": [
        (md.ModelSpec(16, 64, 2048, 192**-0.5), [0], 1, 1),
        (replace(PLAIN, **NO_INDEXER, kv_lora_rank=1024, window=513), [1, 2], 0, 0),
    ],
    "kimi": [(md.ModelSpec(12, 32, 2048, 192**-0.5), [3, 7], 2, 2)],
    "mistral": [(PLAIN, range(3), 1, 2), (replace(PLAIN, rope_dim=0), [3], 1, 1)],
}


@pytest.mark.parametrize("family", KINDS)
def test_each_kind_of_layer(family):
    for kind, (spec, layers, *pools) in zip(layer_kinds(FAMILIES[family], 8), KINDS[family], strict=True):
        assert kind.spec.softmax_scale == pytest.approx(spec.softmax_scale, rel=1e-4)
        assert kind.spec == replace(spec, softmax_scale=kind.spec.softmax_scale)
        assert (kind.layers, kind.kv_pools, kind.index_pools) == (tuple(layers), *pools)
        assert {read(FAMILIES[family], 8, layer=layer) for layer in layers} == {kind.spec}
    if len(KINDS[family]) == 1:
        assert read(FAMILIES[family], 8) == kind.spec


def test_a_model_of_several_kinds_asks_for_the_layer():
    with pytest.raises(md.MLADispatchError, match=r"window only \(layer 0, 1\); top-k, ratio 4 .*ratio 128.*layer="):
        read("deepseek-v4-flash")
    with pytest.warns(UserWarning, match="layer_types and sliding_window.*window only"):
        assert read(FAMILIES["dots3"]) == read(FAMILIES["dots3"], layer=0)


def test_draft_layers_follow_the_last():
    assert read({**V4, "num_nextn_predict_layers": 1}, 8, layer=43) == WINDOW
    assert read({**GLM, "num_nextn_predict_layers": 1}, 8, layer=78) == PLAIN
    assert read(without(GLM, "num_hidden_layers"), 8, layer=100) == PLAIN


@pytest.mark.parametrize("layer", [-1, 43, True, 2.0, "2"])
def test_a_layer_that_the_model_lacks(layer):
    with pytest.raises(md.MLADispatchError, match="layer must be an integer from 0 to 42"):
        read(V4, layer=layer)


def test_a_linear_layer_has_no_spec():
    with pytest.raises(md.MLADispatchError, match="layer 0 has linear attention; MLA has 3, 7"):
        read("glm-5.3-flash", layer=0)


def test_keys_beside_the_text_config_count():
    assert read({"index_init_tokens": 16, "text_config": GLM}).index_first == 16


def test_yarn_may_leave_the_scale_alone():
    scaling = {**V32["rope_scaling"], "apply_yarn_scaling": False}
    assert read({**V32, "rope_scaling": scaling}).softmax_scale == 192**-0.5


UNHONOURED = [
    {"attn_logit_softcapping": 50.0},
    {"attention_chunk_size": 8192},
    {"softmax_scale": 0.3},
    {"query_pre_attn_scalar": 144},
    {"is_causal": False},
    {"use_dsa": False},
    {"use_alibi": True},
    {"add_full_attention_sink_bias": True},
    {"index_block_size": 64},
    {"index_k_heads": 4},
    {"indexer_activation": "gelu"},
]


@pytest.mark.parametrize(
    "keys",
    [
        *UNHONOURED,
        {"sliding_window": 512},
        {"logits_soft_cap": 30},
        {"dsa_config": "sparse"},
        {"candidate_topk_blocks": 2048},
        {"learnable_sink": "perhaps"},
        {"index_local_tokens": 4096},
        {"index_init_tokens": 16, "index_kpool": 4},
        {"index_kpool_always_select_tail": False, "index_kpool": 4},
        {"index_kpool_compress": False, "index_kpool": 4},
        {"index_kpool": 3},
        {"compressed_indexer_skip_fine_select": False},
        {"compressed_indexer_group_topk": 100, "use_compressed_indexer": True},
        {"layer_types": ["chunked_attention"] * 78},
        {"layer_types": ["full_attention"] + ["indexed_attention"] * 77},
        {"per_layer_config": {"0": {"index_topk": 64}}},
        {"num_hidden_layers": 10**12},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_a_key_that_cannot_be_honoured_is_named(keys):
    key, config = next(iter(keys)), GLM | keys
    with pytest.raises(md.MLADispatchError, match=key):
        read(config, layer=0)
    with pytest.warns(UserWarning, match=key):  # 0.1.0 read it
        assert read(config, 8).num_heads == 8


@pytest.mark.parametrize(
    "keys",
    [
        *UNHONOURED,
        {"compress_ratios": [-2, 128] * 20},
        {"compress_ratios": [0, 4]},
        {"index_local_tokens": 64},
        {"index_kpool": 4},
        {"num_key_value_heads": 8},
        {"kv_source_layer_ids": [2]},
        {"index_source_layer_ids": [8, 20]},
        {"candidate_source_layer_id": 2},
        {"candidate_source_layer_id": None},
        {"candidate_block_size": 0},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_a_compressed_model_refuses_it(keys):
    for call in (layer_kinds, lambda config: read(config, layer=20)):
        with pytest.raises(md.MLADispatchError, match=next(iter(keys))):
            call(V41 | keys)
