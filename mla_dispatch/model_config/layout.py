"""Which layers of a V3.2-style model are sparse, and which of them share a cache or a selection."""

from mla_dispatch.errors import ConfigError
from mla_dispatch.model_config.layers import layer_count
from mla_dispatch.model_config.values import MOST_LAYERS, Config

SPARSE, WINDOW, LINEAR, DENSE = "sparse", "window", "linear", "dense"
TYPES = {
    **dict.fromkeys(("indexed_attention", "deepseek_sparse_attention", "sparse_attention", "sparse"), SPARSE),
    "full_attention": DENSE,
    "sliding_attention": WINDOW,
    "linear_attention": LINEAR,
}
SHARING = {"full": "F", "shared": "S", "F": "F", "S": "S"}
KEYS = (
    *("sliding_window", "use_sliding_window", "dsa_layers", "kv_sharing_config"),
    *("indexer_types", "index_topk_pattern", "index_topk_freq", "index_skip_topk_offset"),
)


class Layout:
    """A layer past the end of a list is a draft layer: it is sparse, and has caches of its own."""

    def __init__(self, config: Config) -> None:
        count = layer_count(config)
        self._kinds = _kinds(config, count)
        self.count = count = count or len(self._kinds)
        self._sharing = _sharing(config, count)
        self._kv_sources = _kv_sources(config, count)
        self._unrotated = {n for n, rotates in enumerate(config.wholes("no_rope_layers", count)) if not rotates}
        self._unrotated |= {n for n, nope in enumerate(config.wholes("nope_layer_flags", count)) if nope}

    def kind(self, number: int) -> str:
        return self._kinds[number] if number < len(self._kinds) else SPARSE

    def selects(self, number: int) -> bool:
        return self._sharing[number : number + 1] != ["S"]

    def owns_kv(self, number: int) -> bool:
        return self._kv_sources[number : number + 1] in ([], [number])

    def has_rope(self, number: int) -> bool:
        return number not in self._unrotated


def _kinds(config: Config, count: int) -> list[str]:
    kinds = config.choices("layer_types", TYPES, count)
    if SPARSE not in kinds:  # some checkpoints call their sparse layers full
        kinds = [SPARSE if kind == DENSE else kind for kind in kinds]
    if kinds:
        return kinds
    if config.whole("sliding_window", 0, least=0) and config.flag("use_sliding_window", True):
        raise config.refusal("sliding_window", "and no layer_types says which layers it limits")
    linear = config.section("linear_attn_config")
    if not linear.values and "dsa_layers" not in config:
        return []
    first = int(config.family.startswith("kimi") or "dsa_config" in config)  # Kimi numbers its layers from 1
    full = set(linear.wholes("full_attn_layers"))
    sparse = set(config.wholes("dsa_layers")) or full
    if not sparse or not count:
        raise ConfigError("the config has no layer_types, nor num_hidden_layers and full_attn_layers, for its layers")
    other = LINEAR if linear.values else DENSE
    return [SPARSE if n in sparse else DENSE if n in full else other for n in range(first, count + first)]


def _sharing(config: Config, count: int) -> list[str]:
    if "indexer_types" in config:
        return config.choices("indexer_types", SHARING, count)
    if "index_topk_pattern" in config:
        pattern = config.values["index_topk_pattern"]
        letters = list(pattern[: MOST_LAYERS + 1]) if isinstance(pattern, str) else pattern
        return Config({"index_topk_pattern": letters}).choices("index_topk_pattern", SHARING)
    period, offset = config.whole("cli_factor", 1), 1
    if period == 1:
        period = config.whole("index_topk_freq", 1, least=0) or 1
        offset = config.whole("index_skip_topk_offset", 2, least=0)
    return ["S" if max(number - offset + 1, 0) % period else "F" for number in range(count)]


def _kv_sources(config: Config, count: int) -> list[int]:
    if "kv_sharing_config" not in config:
        return config.wholes("kv_source_layers", count)
    listed = config.section("kv_sharing_config").values.get("source_layers_str")
    if not isinstance(listed, str):
        raise config.refusal("kv_sharing_config", "which has no source_layers_str")
    return Config({"kv_sharing_config": listed.split(",", MOST_LAYERS)}).wholes("kv_sharing_config", count)
