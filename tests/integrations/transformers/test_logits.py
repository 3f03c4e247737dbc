"""A patched model against the stock one.

Our indexer is FP8 and the stock one is not, so a few picks at the edge of the top-k differ. The selections are
therefore compared by overlap, and the logits with stock attending to our selection.
"""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations.finegrained_fp8 import FP8Linear

import mla_dispatch as md
from mla_dispatch.integrations.transformers import patch, unpatch
from tests.integrations.transformers.models import FAMILIES, TOLERANCE, build, errors, left_padded, prompts


def run_on_our_selection(model, tokens, monkeypatch, kv_cache_dtype, **options):
    """Our logits, stock's on our selection, and the share of stock's own picks that we made too. One sequence."""
    picks, select, length = {}, md.Plan.select, tokens.shape[1]

    def recording(plan, cache, *arguments, **keywords):
        slots = select(plan, cache, *arguments, **keywords)
        picks.setdefault(id(cache), []).append(slots.clone())
        return slots

    monkeypatch.setattr(md.Plan, "select", recording)
    found = patch(model, kv_cache_dtype, **options)(tokens).logits
    unpatch(model)
    layers, overlaps = iter(picks.values()), []

    def substitute(indexer, inputs, theirs):
        ours = torch.cat(next(layers)).long()
        topk = ours.shape[1]
        assert (ours >= 0).sum(1).tolist() == [min(topk, seen + 1) for seen in range(length)]
        chosen = torch.zeros(length, length, dtype=torch.bool, device=ours.device).scatter_(1, ours.clamp(min=0), True)
        overlaps.append(chosen.gather(1, theirs[0].long())[2 * topk :].float().mean().item())
        return ours.clamp(min=0)[None]  # a row with -1 is short, so it holds position 0 anyway

    for layer in model.model.layers:
        if layer.self_attn.indexer is not None:
            layer.self_attn.indexer.register_forward_hook(substitute)
    return found, model(tokens).logits, min(overlaps)


@pytest.mark.parametrize("kv_cache_dtype", ["bf16", "fp8"])
@pytest.mark.parametrize("family", FAMILIES)
def test_context_far_above_topk(family, kv_cache_dtype, device, monkeypatch):
    model, tokens = build(family, device), prompts(1, 260, device)
    found, expected, overlap = run_on_our_selection(model, tokens, monkeypatch, kv_cache_dtype, max_tokens=100)
    assert overlap > 0.94
    assert errors(found, expected).max() < TOLERANCE[kv_cache_dtype]
    # The selection must matter, or the comparison above says nothing about it.
    dense = build(family, device, index_topk=512)(tokens).logits
    assert errors(dense, expected)[:, 64:].median() > 3 * TOLERANCE["fp8"]


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "heads", "index_heads"), [("deepseek", 128, 64), ("glm", 64, 32)])
def test_released_head_counts_and_topk(family, heads, index_heads, device, monkeypatch):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": heads, "index_n_heads": index_heads}
    model = build(family, device, index_topk=2048, max_position_embeddings=8192, **sizes)
    found, expected, overlap = run_on_our_selection(model, prompts(1, 4400, device), monkeypatch, "fp8")
    assert overlap > 0.97
    assert errors(found, expected).max() < TOLERANCE["fp8"]


@pytest.mark.parametrize("family", FAMILIES)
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


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_models(dtype, device):
    tokens = prompts(2, 24, device)
    expected = build("glm", device)(tokens).logits
    model = build("glm", device, dtype)
    stock_error = errors(model(tokens).logits, expected).max()
    found = patch(model, "bf16")(tokens).logits
    assert found.dtype == dtype
    assert errors(found, expected).max() < stock_error + TOLERANCE["bf16"]


def test_autocast(device):
    model, tokens = build("deepseek", device), prompts(2, 24, device)
    expected = model(tokens).logits
    with torch.autocast(device.type, torch.bfloat16):
        stock_error = errors(model(tokens).logits, expected).max()
        found = patch(model, "bf16")(tokens).logits
    assert errors(found, expected).max() < stock_error + TOLERANCE["bf16"]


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


class Adapted(torch.nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs + inputs.roll(1, -1) / 2)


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
