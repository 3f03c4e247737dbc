"""Whatever a config holds, it gives specs or a short MLADispatchError, at once."""

import json
import time
import warnings
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mla_dispatch as md
from mla_dispatch.model_config import compressed, latent, source
from mla_dispatch.spec import layer_kinds
from tests.model_config.families import FAMILIES, GLM, V41

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=150)
KEYS = {key for config in FAMILIES.values() for key in config} | {*latent.KEYS, *compressed.KEYS, *source.SYNONYMS}
KEYS |= {*source.DEEPSEEK_YARN, "per_layer_config", "rope_parameters", "partial_rotary_factor", "kv_source_layers"}
keys = st.sampled_from(sorted(KEYS))
extremes = st.sampled_from([1e200, -1e308, 10**400, 2**31, "nan", "\x1b[2J", "sliding_attention", "F"])
scalars = st.none() | st.booleans() | st.integers(-3, 130) | st.floats() | extremes
values = scalars | st.lists(scalars, max_size=4) | st.dictionaries(keys | st.just("0"), scalars, max_size=2)


def read(config, layer=None):
    """The spec, or None after a proper error."""
    with warnings.catch_warnings(action="ignore"):
        try:
            return md.ModelSpec.from_config(config, layer=layer)
        except md.MLADispatchError as error:
            message = str(error)
    assert len(message) < 2000
    assert "\x1b" not in message
    return None


@SEEDED
@given(st.sampled_from(list(FAMILIES)), st.dictionaries(keys, values, max_size=3), st.integers(0, 3))
def test_changed_keys(family, changes, layer):
    config = FAMILIES[family] | changes
    read(config)
    spec = read(config, layer)
    with suppress(md.MLADispatchError), warnings.catch_warnings(action="ignore"):
        assert all(kind.spec == spec for kind in layer_kinds(config) if spec and layer in kind.layers)


@SEEDED
@given(st.dictionaries(keys.filter(lambda key: key not in GLM), values, max_size=3))
def test_added_keys_never_stop_a_config_that_was_read_before(added):
    older = {"compress_ratios", "compress_rates", "rope_scaling", "rope_parameters", "text_config", "index_kpool"}
    assert read(GLM | {key: value for key, value in added.items() if key not in older}).num_heads == 64


@settings(SEEDED, max_examples=50)
@given(st.integers(0, 600), st.integers(0, 8), st.binary(max_size=4))
def test_damaged_files(tmp_path_factory, start, length, inserted):
    text, path = json.dumps(V41).encode(), tmp_path_factory.getbasetemp() / "damaged.json"
    path.write_bytes(text[:start] + inserted + text[start + length :])
    spec = read(path, 20)
    assert spec is None or spec.window


def nested(depth):
    return [nested(depth - 1)] * 10 if depth else 1


@pytest.mark.parametrize("base", [GLM, V41], ids=["latent", "compressed"])
@pytest.mark.parametrize(
    "changes",
    [
        lambda: {"index_topk": nested(12), "sliding_window": nested(12)},
        lambda: {"index_" + "a_" * 10**6: 1, "model_type": "x" * 10**6},
        lambda: {f"index_{number}": 1 for number in range(20_000)},
        lambda: {"compress_ratios": [4] * 10**6},
        lambda: {"num_hidden_layers": 2**31, "index_topk_pattern": "F" * 10**6},
        lambda: {"num_hidden_layers": 4096, "per_layer_config": {str(n): {"kv_lora_rank": n} for n in range(10**4)}},
    ],
)
def test_huge_values(base, changes):
    config, began = base | changes(), time.process_time()
    read(config)
    assert read(config, 0) is None
    assert time.process_time() - began < 2


@pytest.mark.parametrize(
    "text", ["```" + "a" * 200_000, "[" * 200_000, '{"index_topk": ' + "9" * 200_000 + "}"], ids=len
)
def test_long_files(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    began = time.process_time()
    assert read(tmp_path) is None
    assert time.process_time() - began < 1
