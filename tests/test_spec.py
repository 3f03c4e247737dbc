import json
import pickle
from dataclasses import asdict, replace

import pytest

import mla_dispatch as md
from mla_dispatch.errors import ConfigError

PLAIN = md.ModelSpec(8, 32, 2048, 0.1)


def test_a_value_dim_that_was_left_out_follows_the_latent():
    assert PLAIN.value_dim == 512
    assert replace(pickle.loads(pickle.dumps(PLAIN)), kv_lora_rank=256).value_dim == 256
    assert replace(PLAIN, value_dim=512, kv_lora_rank=448).value_dim == 512
    assert md.ModelSpec(**json.loads(json.dumps(asdict(PLAIN)))) == PLAIN


@pytest.mark.parametrize(
    ("fields", "width"),
    [
        ({"index_ratio": 4, "index_groups": "tail"}, 2176),
        ({"index_ratio": 4, "index_groups": "tail", "topk": 2176, "index_budget": 2048}, 2176),
        ({"index_ratio": 4, "index_groups": "own"}, 2048),
        ({"index_heads": 0, "topk": 0, "window": 128}, 128),
    ],
)
def test_slot_width(fields, width):
    assert replace(PLAIN, **fields).slot_width == width


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"value_dim": 577}, "value_dim is 577"),
        ({"sinks": 1}, "sinks must be True or False"),
        ({"window": -1}, "window must be 0 or"),
        ({"topk": 0, "window": 128}, "topk must be a positive"),
        ({"index_ratio": 0}, "index_ratio must be"),
        ({"index_groups": "all", "index_ratio": 4}, "index_groups must be"),
        ({"index_groups": "tail"}, "index_ratio of at least 2"),
        ({"index_groups": "own", "index_ratio": 3}, "whole groups"),
        ({"index_budget": 1024}, "index_budget goes with"),
        ({"index_first": 2000, "index_last": 49}, "inside topk"),
        ({"index_last": 8, "index_ratio": 4}, "index_ratio of 1"),
        ({"index_first": 8, "index_heads": 0}, "index_heads is 0"),
        ({"candidate_blocks": 8}, "go together"),
        ({"candidate_blocks": 8, "candidate_block_size": 8, "index_last": 4}, "joint rule is undefined"),
    ],
)
def test_a_rule_that_cannot_be_kept_is_refused(fields, message):
    with pytest.raises(ConfigError, match=message):
        replace(PLAIN, **fields)
