"""DeepSeek-V4 and V4.1: a window in every layer, and in most a list of compressed entries."""

from mla_dispatch.errors import ConfigError
from mla_dispatch.model_config.keys import note_unknown_keys
from mla_dispatch.model_config.layers import Fields, Layer, Model, indexer_fields, layer_count
from mla_dispatch.model_config.values import Config

WINDOW_ONLY, PICKED, ALL = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
TYPE_OF_RATIO = {0: WINDOW_ONLY, 1: PICKED, 2: PICKED, 4: PICKED, 128: ALL}
USUAL_CONTEXT = 1 << 20
KEYS = (
    *("index_n_heads", "index_head_dim", "index_topk", "sliding_window", "learnable_sink"),
    *("compress_ratios", "compress_rates", "compress_rate_csa", "compress_rate_hca", "index_source_layer_ids"),
    *("candidate_source_layer_id", "candidate_topk_blocks", "candidate_block_size"),
)


def describes(config: Config) -> bool:
    listed = any(config.values.get(key) for key in ("compress_ratios", "compress_rates"))
    return listed or config.family.startswith("deepseek_v4")


def read(config: Config) -> Model:
    count = layer_count(config)
    types = _types_and_ratios(config, count)
    note_unknown_keys(config, KEYS)
    window = _window_fields(config)
    kv_key = "kv_source_layers" if "kv_source_layers" in config else "kv_source_layer_ids"
    sources = _sources(config, kv_key, types[: count or None])
    _sources(config, "index_source_layer_ids", types[: count or None])
    first_with_candidates = _candidate_source(config, types[: count or None])

    def layer(number: int) -> Layer:
        kind, ratio = types[number] if number < len(types) else (WINDOW_ONLY, 0)  # as the draft layers are
        owns = number in sources
        if kind == WINDOW_ONLY:
            return Layer(window)
        if kind == ALL:
            entries = max(1, config.whole("max_position_embeddings", USUAL_CONTEXT, least=0) // ratio)
            return Layer(window | {"topk": entries, "index_ratio": ratio}, owns)
        fields = window | indexer_fields(config) | {"index_ratio": ratio}
        if 0 <= first_with_candidates <= number:
            fields["candidate_blocks"] = config.whole("candidate_topk_blocks")
            fields["candidate_block_size"] = config.whole("candidate_block_size")
        return Layer(fields, owns, owns)

    return Model(layer, count or len(types))


def _types_and_ratios(config: Config, count: int) -> list[tuple[str, int]]:
    if config.values.get("compress_ratios"):
        ratios = config.wholes("compress_ratios", count, least=-128)
        if unknown := [ratio for ratio in ratios if ratio not in TYPE_OF_RATIO]:
            raise ConfigError(
                f"the config's compress_ratios holds {unknown[0]}, a kind of layer whose rule mla-dispatch does not "
                f"know; it knows {', '.join(map(str, TYPE_OF_RATIO))}"
            )
        return [(TYPE_OF_RATIO[ratio], ratio) for ratio in ratios]
    types = config.choices("layer_types", {name: name for name in (WINDOW_ONLY, PICKED, ALL)}, count)
    if not types:
        raise ConfigError("the config has no compress_ratios or layer_types, which say what each layer attends to")
    rates = config.section("compress_rates")
    ratio_of = {
        WINDOW_ONLY: 0,
        PICKED: config.whole("compress_rate_csa", rates.whole(PICKED, 4)),
        ALL: config.whole("compress_rate_hca", rates.whole(ALL, 128)),
    }
    return [(name, ratio_of[name]) for name in types]


def _window_fields(config: Config) -> Fields:
    if config.whole("num_key_value_heads", 1) != 1:
        raise config.refusal("num_key_value_heads", "and in MLA all heads share one row")
    width = config.whole("head_dim", None if "v_head_dim" not in config else config.whole("v_head_dim"))
    if "qk_rope_head_dim" not in config and "partial_rotary_factor" in config:
        rope_dim = int(width * min(1, config.number("partial_rotary_factor")))
    else:
        rope_dim = config.whole("qk_rope_head_dim", least=0, most=width - 1)
    return {
        "num_heads": config.whole("num_attention_heads"),
        "index_heads": 0,
        "topk": 0,
        "softmax_scale": width**-0.5,  # YaRN does not scale it
        "kv_lora_rank": width - rope_dim,
        "rope_dim": rope_dim,
        "value_dim": width,
        "sinks": True,
        "window": config.whole("sliding_window"),
    }


def _sources(config: Config, key: str, types: list[tuple[str, int]]) -> set[int]:
    """The layers that make what the layers above them share. Without the key, each makes its own."""
    sources, latest = set(config.wholes(key) or range(len(types))), None
    for number, kind in enumerate(types):
        if number in sources:
            latest = kind
        if kind[0] != WINDOW_ONLY and kind != latest:
            raise config.refusal(key, f"which gives layer {number} no source of its own ratio")
    return sources


def _candidate_source(config: Config, types: list[tuple[str, int]]) -> int:
    """The layer that picks the blocks inside which the later ones select, or -1."""
    key = "candidate_source_layer_id"
    if key not in config and config.whole("candidate_topk_blocks", 0, least=0):
        raise config.refusal("candidate_topk_blocks", f"and no {key} says which layer picks them")
    source = config.whole(key, -1, least=-1)
    if source >= 0:
        later = types[source:]
        if not later or {kind for kind in later if kind[0] == PICKED} != {later[0]}:
            raise config.refusal(key, "which is not a selecting layer with the ratio of those after it")
    return source
