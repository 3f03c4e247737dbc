"""A hook on a patched model fires as in stock, or the call raises."""

from functools import partial

import pytest
import torch

import mla_dispatch as md
from mla_dispatch.integrations.transformers import patch
from tests.integrations.transformers.models import (
    FAMILIES,
    TOLERANCE,
    attention_layers,
    build,
    errors,
    indexers,
    left_padded,
    prompts,
    stock_and_patched,
)

pair = partial(stock_and_patched, max_tokens=16)


def visible(picks, mask):
    """For each token that is not padding, the set of its picks that the mask lets it see."""
    return [
        {pick for pick in picks[row, column].tolist() if 0 <= pick <= column and mask[row, pick]}
        for row, column in mask.nonzero().tolist()
    ]


@pytest.mark.parametrize("family", ["deepseek", "glm-flash"])
def test_an_indexers_hook_sees_the_columns_of_a_padded_batch(family, device):
    batch, seen = left_padded([22, 9], device), []
    for model in pair(family, device):
        indexers(model)[0].register_forward_hook(lambda _, args, kwargs, picks: seen.append(picks), with_kwargs=True)
        model(**batch)
    theirs, ours = (visible(picks.cpu(), batch["attention_mask"].cpu()) for picks in seen)
    assert ours == theirs


@pytest.mark.parametrize("family", FAMILIES)
def test_picks_that_a_hook_returns_are_attended_to(family, device):
    stock, model = pair(family, device)
    tokens = prompts(2, 24, device)
    before = stock(tokens).logits
    for indexer in indexers(stock) + indexers(model):
        indexer.register_forward_hook(lambda _, args, picks: picks.sort().values // 2)  # with repeats
    expected = stock(tokens).logits
    assert errors(model(tokens).logits, expected).max() < TOLERANCE["bf16"]
    assert errors(before, expected)[:, 16:].median() > 3 * TOLERANCE["bf16"]


def test_picks_handed_between_layers_can_be_read_and_changed(device):
    stock, model = pair("glm", device)
    tokens = prompts(2, 24, device)
    for each in (stock, model):
        each.model.layers[0].register_forward_hook(lambda _, args, output: (output[0], output[1] // 2))
    assert errors(model(tokens).logits, stock(tokens).logits).max() < TOLERANCE["bf16"]


@pytest.mark.parametrize("family", ["hy4", "v4"])
def test_hooks_on_the_parts_fire_once_with_stocks_shapes(family, device):
    def calls(model):
        shapes = {}
        for name, part in attention_layers(model)[1].named_children():
            if name not in ("kv_b_proj", "compressor"):
                part.register_forward_hook(lambda _, args, out, n=name: shapes.setdefault(n, []).append(out.shape))
        return model(prompts(2, 24, device)).logits, shapes

    (expected, theirs), (found, ours) = map(calls, pair(family, device))
    assert ours == theirs
    assert errors(found, expected).max() < TOLERANCE["bf16"]


def test_a_hook_on_all_modules_sees_the_indexers(device):
    model, called = patch(build("glm", device)), []
    with torch.nn.modules.module.register_module_forward_hook(lambda module, args, output: called.append(module)):
        model(prompts(1, 4, device))
    assert {*indexers(model), attention_layers(model)[0].q_a_layernorm} <= set(called)


def ignore(*arguments):
    return None


def subclass(module):
    module.__class__ = type("Mine", (type(module),), {})


@pytest.mark.parametrize(
    ("family", "path", "change"),
    [
        ("deepseek", "kv_b_proj", lambda module: module.register_forward_hook(ignore)),
        ("deepseek", "indexer", lambda module: module.register_forward_pre_hook(ignore)),
        ("deepseek", "indexer", lambda module: setattr(module, "forward", ignore)),
        ("deepseek", "indexer", subclass),
        ("v4", "compressor.indexer.rotary_emb", lambda module: module.register_forward_hook(ignore)),
        ("v4", "compressor", lambda module: module.register_forward_hook(ignore)),
        ("v4", "compressor.indexer.scorer", lambda module: module.register_forward_hook(ignore)),
    ],
)
def test_what_would_be_skipped_is_refused(family, path, change, device):
    model = patch(build(family, device))
    change(attention_layers(model)[1].get_submodule(path))
    for call in (patch, lambda model: model(prompts(1, 4, device))):
        with pytest.raises(md.MLADispatchError, match=f"layers.1.self_attn.{path}"):
            call(model)


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        (lambda picks: picks[0], "must leave the picks as"),
        (lambda picks: torch.cat([picks, picks + 1], 2), "more picks"),
    ],
)
def test_picks_that_do_not_fit_are_refused(changed, cause, device):
    model = patch(build("deepseek", device, index_topk=4))
    indexers(model)[0].register_forward_hook(lambda _, args, picks: changed(picks))
    with pytest.raises(md.MLADispatchError, match=cause):
        model(prompts(1, 24, device))
