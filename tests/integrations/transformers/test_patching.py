import copy
import gc
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
import transformers

import mla_dispatch as md
from mla_dispatch.integrations.transformers import patch, unpatch
from tests.integrations.transformers.models import (
    FAMILIES,
    TOLERANCE,
    attention_layers,
    build,
    errors,
    left_padded,
    prompts,
)


@pytest.mark.parametrize("family", FAMILIES)
def test_unpatch_restores_the_model_exactly(family, device):
    model, tokens = build(family, device), prompts(1, 12, device)
    expected, described = model(tokens).logits, repr(model)
    assert patch(patch(model, "bf16"), "fp8") is model
    assert model(tokens).past_key_values.layers[1].kv.dtype == torch.uint8
    assert torch.equal(unpatch(unpatch(model))(tokens).logits, expected)
    assert repr(model) == described


def test_a_patched_model_is_saved_as_a_stock_one(device, tmp_path):
    model, tokens = build("deepseek", device), prompts(1, 12, device)
    expected = model(tokens).logits
    patch(model)(tokens)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    assert errors(loaded(tokens).logits, expected).max() < 1e-5


def test_a_copy_is_patched_on_its_own_and_may_move(device):
    model, tokens = patch(build("glm", "cpu"), "bf16"), prompts(1, 12, "cpu")
    model(tokens)
    twin = copy.deepcopy(model).to(device)
    expected = unpatch(model)(tokens).logits
    assert 0 < errors(twin(tokens.to(device)).logits.cpu(), expected).max() < TOLERANCE["bf16"]
    assert errors(unpatch(twin)(tokens.to(device)).logits.cpu(), expected).max() < 1e-5


def test_a_patched_layer_can_be_pickled(device):
    module = attention_layers(patch(build("v4", device)))[0]
    assert type(pickle.loads(pickle.dumps(module))) is type(module)


@pytest.mark.parametrize("part", ["Model", "Attention", "Indexer"])
def test_a_release_with_other_signatures_is_refused(part, device, monkeypatch):
    model = build("deepseek", device)
    stock = getattr(sys.modules[type(model).__module__], f"DeepseekV32{part}")
    monkeypatch.setattr(stock, "forward", lambda self, hidden_states, memory=None, **kwargs: None)
    with pytest.raises(md.MLADispatchError, match=rf"DeepseekV32{part}.forward takes \(hidden_states, memory\)"):
        patch(model)


def test_releases_outside_the_known_ones(device, monkeypatch):
    model = build("deepseek", device)
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.16.1")
    with pytest.raises(md.MLADispatchError, match=r"5\.16\.1 is older"):
        patch(model)
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.99.0.dev0")
    with pytest.warns(UserWarning, match="compare the logits"):
        patch(model)


def test_deleting_the_model_frees_its_weights_at_once(device):
    model = patch(build("deepseek", device))
    model(prompts(1, 4, device))
    attention = weakref.ref(model.model.layers[0].self_attn)
    gc.collect()
    del model
    assert attention() is None


@pytest.mark.parametrize("family", ["glm", "v4"])
def test_accelerate_offloading(family, device, tmp_path):
    accelerate = pytest.importorskip("accelerate", reason="accelerate is not installed")
    model, batch = build(family, device), left_padded([9, 5 if family == "glm" else 9], device)
    expected = model.generate(**batch, max_new_tokens=3)
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], device.index or "cpu")
    places |= {"model.hc_head": places["lm_head"]} if family == "v4" else {}
    places |= {"model.layers.0": "disk", "model.layers.1": "disk", "model.layers.2": "cpu"}
    accelerate.dispatch_model(model, places, offload_dir=tmp_path)
    for change in (patch, unpatch):
        assert torch.equal(change(model).generate(**batch, max_new_tokens=3), expected)


def test_importing_needs_no_transformers():
    script = "import sys; sys.modules['transformers'] = None\n"
    script += "from mla_dispatch.integrations.transformers import patch; patch(None)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert "ConfigError: patch needs transformers" in result.stderr


@pytest.mark.parametrize("model", [torch.nn.Linear(2, 2), "deepseek-v3.2", None])
def test_other_architectures_are_refused(model):
    with pytest.raises(md.MLADispatchError, match="DeepseekV32 or GlmMoeDsa"):
        patch(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_cache_dtype": "fp8_e5m2"}, "e5m2"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_context": -1}, "max_context"),
        ({"device": "cpu"}, "no option device"),
        ({"pagesize": 16}, "page_size"),
    ],
)
def test_a_bad_option_changes_nothing(options, message, device):
    model = build("deepseek", device)
    with pytest.raises(md.MLADispatchError, match=message):
        patch(model, **options)
    assert model(prompts(1, 4, device)).past_key_values.layers[0].keys is not None


def backward(model, tokens):
    with torch.enable_grad():
        model(tokens, labels=tokens).loss.backward()


def with_stock_cache(model, tokens):
    cache = unpatch(model)(tokens).past_key_values
    patch(model)(tokens, past_key_values=cache)


def with_cache_after(change):
    def call(model, tokens):
        cache = model(tokens).past_key_values
        change(model)(tokens, past_key_values=cache)

    return call


REFUSALS = {
    "training mode": lambda model, tokens: model.train()(tokens),
    "no backward": backward,
    "output_attentions": lambda model, tokens: model(tokens, output_attentions=True),
    "causally": lambda model, tokens: model(tokens, is_causal=False),
    "padding mask of": lambda model, tokens: model(tokens, tokens.new_ones(2, 1, 6, 6)),
    "over cached and new": lambda model, tokens: model(tokens, tokens, None, model(tokens).past_key_values),
    "stored under": lambda model, tokens: model(tokens, tokens.new_zeros(2, 12), None, model(tokens).past_key_values),
    "holds 2 sequences": lambda model, tokens: model(tokens[:1], past_key_values=model(tokens).past_key_values),
    "packs several": lambda model, tokens: model(tokens, position_ids=tokens * 0, use_cache=False),
    "cu_seq_lens_q packs": lambda model, tokens: model(tokens[:1], cu_seq_lens_q=tokens.new_tensor([0, 2, 6])),
    "at least one": lambda model, tokens: model(tokens[:, :0]),
    "got StaticCache": lambda model, tokens: model(tokens, past_key_values=transformers.StaticCache(model.config, 9)),
    "expanded keys": with_stock_cache,
    "this one is not": with_cache_after(unpatch),
    "other options": with_cache_after(lambda model: patch(model, "bf16")),
    "inside its model": lambda model, tokens: model.model.forward(tokens),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_it_cannot_do_is_refused(message, device):
    with pytest.raises(md.MLADispatchError, match=message):
        REFUSALS[message](patch(build("deepseek", device), "fp8"), prompts(2, 6, device))
