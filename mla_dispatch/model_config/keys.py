"""Finds the keys that seem to change selection or attention, and that no reader here takes."""

import re
from collections.abc import Collection

from mla_dispatch.model_config.values import Config

MOST_NAMED = 8
LONGEST_KEY = 200


def _words(*patterns: str) -> re.Pattern[str]:
    return re.compile(f"(?:^|_)(?:{'|'.join(patterns)})(?:_|$)")


ATTENTION = _words(
    "^index|indexer|kpool|dsa|nsa|moba|sinks?|windows?|sliding|swa|compress(?:ed|or|ion)?|candidates?|alibi|causal",
    "bidirectional|softmax_(?:scale|type|offset)|sm_scale|query_pre_attn_scalar|scale_attn|clip_qkv|kv_shar(?:ed|ing)",
    "sparse_(?:attn|attention|mla|topk|block|config)|(?:init|local|global|recent|forced)_(?:tokens|blocks)",
    "^(?:logits?_)?soft_?cap(?:ping)?|^logit_cap|qk_scale",
    "(?:attn|attention)_(?:logits?_)?(?:soft_?cap(?:ping)?|cap|scale|scaling|multiplier|temperature|chunk|topk)",
)
# These shape the tensors that the caller gives us, or belong to another part of the model.
CALLERS = _words(
    "(?:layer|rms)?norm|rope|rotary|rotate|hadamard|gate|dtype|fp32|bf16|(?:un)?quant[a-z]*|pooling|ssmax|nope|eps",
    "loss|mtp|dspark|dflash|draft|vision|audio|image|video|engram|experts?|moe|router|q_lora_rank|resolutions",
)
# Other values of these change the rule.
NEUTRAL = {
    "is_causal": True,
    "use_dsa": True,
    "index_k_heads": 1,
    "indexer_kv_heads": 1,
    "softmax_type": "vanilla",
    "compressed_indexer_skip_fine_select": True,
    "compressed_indexer_select_tail": True,
}


def note_unknown_keys(config: Config, known: Collection[str]) -> None:
    unknown = [key for key, value in config.values.items() if key not in known and _changes_attention(key, value)]
    why = "which mla-dispatch does not apply (if your own code does, remove the key)"
    config.unhonoured += [str(config.refusal(key, why)) for key in unknown[:MOST_NAMED]]


def _changes_attention(key: str, value: object) -> bool:
    plain = isinstance(value, int | float | str | list | tuple | dict)
    if key in NEUTRAL:
        return not plain or value != NEUTRAL[key]
    name = key[:LONGEST_KEY].lower()
    return bool(ATTENTION.search(name)) and not CALLERS.search(name) and (not plain or bool(value))
