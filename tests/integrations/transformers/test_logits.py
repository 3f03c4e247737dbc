"""A patched model against the stock one.

Our indexer is FP8 and the stock one is not, so a few picks at the edge of the top-k differ. The selections are
therefore compared by overlap, and the logits with stock attending to our selection.
"""

import copy
from contextlib import ExitStack

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations.finegrained_fp8 import FP8Linear

from mla_dispatch.integrations.transformers import patch, unpatch
from tests.integrations.transformers.models import (
    CACHE,
    FAMILIES,
    TOLERANCE,
    attention_layers,
    build,
    decode,
    errors,
    indexers,
    left_padded,
    prompts,
)


def record_picks(model, work):
    """What `work` returns, and the picks of every call of an indexer."""
    picks = []
    with ExitStack() as hooks:
        for indexer in indexers(model):
            hooks.enter_context(indexer.register_forward_hook(lambda _, args, output: picks.append(output)))
        return work(model), picks


def against_stock(stock, tokens, steps, kv_cache_dtype, **options):
    """Our logits, stock's on our picks, and the share of stock's own picks that we made too."""
    model = patch(copy.deepcopy(stock), kv_cache_dtype, deterministic=True, **options)
    hooked, picks = record_picks(model, lambda model: decode(model, tokens, steps))
    shared, total = [], []

    def substitute(indexer, args, theirs):
        ours = picks.pop(0)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert torch.equal((ours >= 0).sum(-1), (theirs >= 0).sum(-1))
        if theirs.shape[-1] and (theirs[:, -1] >= 0).sum(-1).min() >= indexer.index_topk:
            shared.extend(torch.isin(*rows).sum() for rows in zip(theirs[:, -1], ours[:, -1], strict=True))
            total.append(theirs[:, -1].numel())
        return ours

    with ExitStack() as hooks:
        for indexer in indexers(stock):
            hooks.enter_context(indexer.register_forward_hook(substitute))
        expected = decode(stock, tokens, steps)
    assert errors(decode(model, tokens, steps), hooked).median() < TOLERANCE["bf16"] / 10  # as without hooks
    return hooked, expected, sum(shared) / sum(total)


@pytest.mark.parametrize(
    ("family", "kv_cache_dtype"), [*((family, "bf16") for family in FAMILIES), ("glm-flash", "fp8"), ("v4", "fp8")]
)
def test_prefill_and_decode_far_above_topk(family, kv_cache_dtype, device):
    stock, tokens, steps = build(family, device), prompts(1, 150, device), 28
    found, expected, overlap = against_stock(stock, tokens, steps, kv_cache_dtype, max_tokens=50, page_size=16)
    assert overlap > 0.94
    assert errors(found, expected).max() < TOLERANCE[kv_cache_dtype]
    if kv_cache_dtype == "fp8":
        return
    # Each rule must matter, or the comparison above says nothing about it.
    controls = [build(family, device, index_topk=512)]
    if family == "v4":
        controls.append(build(family, device, sliding_window=13))
    if family in ("v4", "hy4"):
        controls.append(copy.deepcopy(stock))
        for module in attention_layers(controls[-1]):
            module.sinks.fill_(-30)
    for control in controls:
        assert errors(control(tokens).logits, expected)[:, -steps:].median() > 3 * TOLERANCE["bf16"]


RELEASED = {
    "deepseek": {"num_attention_heads": 128, "num_key_value_heads": 128, "index_n_heads": 64},
    "glm": {"num_attention_heads": 64, "num_key_value_heads": 64, "index_n_heads": 32},
    "hy4": {"num_attention_heads": 64, "index_n_heads": 16},
    "glm-flash": {"num_attention_heads": 64, "num_key_value_heads": 64, "index_n_heads": 32},
    "v4": {
        "num_attention_heads": 64,
        "index_n_heads": 64,
        "index_topk": 512,
        "sliding_window": 128,
        "compress_rates": None,
    },
}


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_released_head_counts_and_topk(family, device):
    stock = build(family, device, **{"index_topk": 2048, "max_position_embeddings": 8192} | RELEASED[family])
    found, expected, overlap = against_stock(stock, prompts(1, 2700, device), 24, "fp8")
    assert overlap > 0.97
    assert errors(found, expected).max() < TOLERANCE["fp8"]


@pytest.mark.parametrize("family", ["deepseek", "glm"])
def test_padding_anywhere(family, device):
    model, tokens = build(family, device), prompts(5, 24, device)
    mask = torch.ones_like(tokens)
    mask[0, :9] = mask[1] = mask[2, 15:] = mask[3, 4:20:3] = 0
    expected = model(tokens, mask).logits
    found = patch(model, "bf16", max_tokens=16)(tokens, mask).logits
    assert found.isfinite().all()
    assert errors(found, expected)[mask.bool()].max() < TOLERANCE["bf16"]
    assert model(tokens, mask * 0).logits.isfinite().all()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_padded_batch_decodes_as_its_sequences_do_alone(family, device):
    model = patch(build(family, device), "fp8", max_tokens=50, page_size=16, deterministic=True)
    lengths = [90, 41, 62]
    output = model.generate(
        **left_padded(lengths, device), max_new_tokens=14, return_dict_in_generate=True, output_logits=True
    )
    for row, length in enumerate(lengths):
        alone = model(output.sequences[row : row + 1, 90 - length : -1]).logits[0, -14:]
        assert errors(torch.stack(output.logits)[:, row], alone).median() < TOLERANCE["bf16"]


@pytest.mark.parametrize(("family", "dtype"), [("glm", torch.float16), *((name, torch.bfloat16) for name in FAMILIES)])
def test_half_precision_models(family, dtype, device, tmp_path):
    stock, tokens = build(family, device), prompts(2, 24, device)
    expected = stock(tokens).logits
    stock.save_pretrained(tmp_path)
    model = type(stock).from_pretrained(tmp_path, dtype=dtype).to(device)  # which keeps some weights in fp32
    if family == "v4" and CACHE == "past_key_values":  # stock cannot run that mixture there
        model = model.to(dtype)
    stock_error = errors(model(tokens).logits, expected).max()
    found = patch(model, "bf16")(tokens).logits
    assert found.dtype == unpatch(model)(tokens).logits.dtype
    assert errors(found, expected).max() < stock_error + TOLERANCE["bf16"]


@pytest.mark.parametrize("family", ["deepseek", "hy4", "v4"])
def test_autocast(family, device):
    model, tokens = build(family, device), prompts(2, 24, device)
    expected = model(tokens).logits
    with torch.autocast(device.type, torch.bfloat16):
        stock_error = errors(model(tokens).logits, expected).max()
        found = patch(model, "bf16")(tokens).logits
        assert errors(found, expected).max() < stock_error + TOLERANCE["bf16"]
        for module in attention_layers(model):
            (module.kv_proj if family == "v4" else module.kv_b_proj).weight.data.neg_()
    with torch.autocast(device.type, torch.bfloat16):
        found = model(tokens).logits
    assert errors(found, unpatch(model)(tokens).logits).median() < stock_error + TOLERANCE["bf16"]


def test_other_ways_to_call(device):
    model, tokens = build("glm", device, attention_bias=True), prompts(2, 24, device)
    positions = 3 * torch.arange(24, device=device)[None] + 5

    def calls():
        embedded = model.get_input_embeddings()(tokens)
        return [
            model(inputs_embeds=embedded, use_cache=False).logits,
            model.model(tokens, torch.ones_like(tokens), positions, return_dict=False)[0],
            *model(tokens, output_hidden_states=True).hidden_states,
        ]

    expected = calls()
    patch(model, "bf16")
    for found, wanted in zip(calls(), expected, strict=True):
        assert errors(found, wanted).max() < TOLERANCE["bf16"]
    assert model(tokens, use_cache=False).past_key_values is None


def test_past_the_nominal_context(device):
    model, tokens = build("glm", device, max_position_embeddings=8), prompts(1, 30, device)
    expected = model(tokens).logits
    patch(model, "bf16", page_size=4)
    cache = model(tokens[:, :6]).past_key_values
    assert errors(model(tokens[:, 6:], past_key_values=cache).logits, expected[:, 6:]).max() < TOLERANCE["bf16"]


@pytest.mark.parametrize(("block", "scale_format"), [((128, 128), "float"), ((96, 128), "ue8m0"), (None, "float")])
def test_fp8_kv_b_proj(block, scale_format, device):
    stock, tokens = build("deepseek", device), prompts(1, 24, device)
    model = copy.deepcopy(stock)
    for plain, layer in zip(stock.model.layers, model.model.layers, strict=True):
        weight = plain.self_attn.kv_b_proj.weight
        linear = layer.self_attn.kv_b_proj = FP8Linear(*weight.T.shape, block, scale_fmt=scale_format).to(device)
        scales = 2.0 ** torch.randint(-11, -7, linear.weight_scale_inv.shape, device=device)
        rows, columns = (torch.arange(size, device=device) for size in weight.shape)
        spread = scales if block is None else scales[rows[:, None] // block[0], columns // block[1]]
        linear.weight_scale_inv.copy_(scales)
        linear.weight.copy_((weight / spread).clamp(-448, 448))
        weight.copy_(linear.weight.float() * spread)
    assert errors(patch(model, "bf16")(tokens).logits, stock(tokens).logits).max() < TOLERANCE["bf16"]

    for each in (model, stock):  # a write through .data leaves the weight's version alone
        weight = each.model.layers[-1].self_attn.kv_b_proj.weight
        weight.data.copy_(-weight.float())
    assert errors(model(tokens).logits, stock(tokens).logits).max() < TOLERANCE["bf16"]


class Adapted(torch.nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs + inputs.roll(1, -1) / 2)


def test_attributes_changed_after_patching(device):
    stock, tokens = build("glm", device, index_topk=8), prompts(1, 24, device)
    model = patch(copy.deepcopy(stock), "bf16")
    for each in (stock, model):
        attention_layers(each)[1].scaling *= 2
        for indexer in indexers(each):
            indexer.index_topk = 32
    assert errors(model(tokens).logits, stock(tokens).logits).max() < TOLERANCE["bf16"]


def test_weights_changed_or_adapted_after_patching(device):
    stock, tokens = build("deepseek", device), prompts(1, 24, device)
    model = patch(copy.deepcopy(stock), "bf16")
    model(tokens)
    for each in (stock, model):
        first, second = (layer.self_attn.kv_b_proj for layer in each.model.layers)
        first.weight = torch.nn.Parameter(first.weight.flip(0))
        second.__class__ = Adapted
    assert errors(model(tokens).logits, stock(tokens).logits).max() < TOLERANCE["bf16"]


@pytest.mark.gpu
def test_layers_on_different_devices(device):
    model, batch = build("glm", device), left_padded([20, 11], device)
    options = {"max_new_tokens": 4, "num_beams": 2}
    expected = model.generate(**batch, **options)

    def move(value, target):
        if isinstance(value, tuple):
            return tuple(move(part, target) for part in value)
        return value.to(target) if isinstance(value, torch.Tensor) else value

    middle = model.model.layers[1].cpu()  # it shares the selection of a layer on the GPU
    middle.register_forward_pre_hook(
        lambda _, args, kwargs: (move(args, "cpu"), {name: move(value, "cpu") for name, value in kwargs.items()}),
        with_kwargs=True,
    )
    middle.register_forward_hook(lambda _, args, output: move(output, device))
    output = patch(model, "bf16").generate(**batch, **options, return_dict_in_generate=True)
    assert torch.equal(output.sequences, expected)
    assert [layer.kv.device.type for layer in output.past_key_values.layers] == ["cuda", "cpu", "cuda"]


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.seen.add(getattr(result, "shape", ()))
        return result


def test_nothing_quadratic_is_built(device):
    model, length = patch(build("deepseek", device, num_hidden_layers=1), max_tokens=64), 600
    with Shapes() as shapes:
        model(**left_padded([length], device))
    assert any(length in shape for shape in shapes.seen)
    assert not [shape for shape in shapes.seen if sum(length <= size < 2 * length for size in shape) > 1]
