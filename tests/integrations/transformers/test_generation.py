"""`generate` and the cache. Contexts stay within topk, where both sides attend to everything and tokens must match."""

import copy
import pickle
from functools import partial

import pytest
import torch
from transformers import DynamicCache

import mla_dispatch as md
from mla_dispatch.integrations.transformers import patch
from tests.integrations.transformers.models import (
    CACHE,
    TOLERANCE,
    build,
    continuation,
    errors,
    left_padded,
    prompts,
    stock_and_patched,
)

pair = partial(stock_and_patched, page_size=4)  # small, so that the cache grows several times


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 3},
        {"use_cache": False},
        {"prefill_chunk_size": 4},
    ],
    ids=["greedy", "beams", "no-cache", "chunked"],
)
@pytest.mark.parametrize("family", ["deepseek", "glm"])
def test_generate(family, options, device):
    batch = left_padded([11, 3], device)
    assert torch.equal(*(model.generate(**batch, max_new_tokens=6, **options) for model in pair(family, device)))


@pytest.mark.parametrize("family", ["hy4", "glm-flash", "v4"])
def test_beams_follow_their_own_tokens(family, device):
    """Stock's DeepSeek-V4 does not reorder its compressors' state before 5.26, so it scores the finished beams."""
    stock, model = pair(family, device)
    options = {"num_beams": 3, "num_return_sequences": 3, "length_penalty": 0, "suppress_tokens": [0]}
    output = model.generate(
        prompts(1, 13, device), max_new_tokens=8, return_dict_in_generate=True, output_scores=True, **options
    )
    tokens = output.sequences
    expected = stock(tokens[:, :-1]).logits[:, 12:].log_softmax(-1).gather(2, tokens[:, 13:, None]).sum((1, 2))
    assert torch.allclose(output.sequences_scores, expected, atol=0.1)


def test_a_window_takes_back_a_few_tokens_and_refuses_many(device):
    model, tokens = (
        patch(build("v4", device, index_topk=64), "fp8", max_tokens=32, page_size=8),
        prompts(2, 200, device),
    )
    output = model(tokens)
    cache = output[CACHE]
    assert cache.layers[0].window.kv.shape[1] == 10
    cache.crop(-64)
    cache.batch_select_indices([1])
    assert errors(continuation(model, cache, tokens[1:, 136:139]), output.logits[1, 136:139]).max() < TOLERANCE["bf16"]
    cache.crop(-4)
    with pytest.raises(md.MLADispatchError, match="more than 64 tokens were cropped"):
        continuation(model, cache, tokens[1:, 135:136])
    cache = model(tokens[:, :8])[CACHE]
    with pytest.raises(md.MLADispatchError, match="other options"):
        continuation(patch(model, "fp8", page_size=8), cache, tokens[:, 8:9])


@pytest.mark.parametrize("family", ["deepseek", "glm"])
def test_sampling_draws_from_the_stock_distribution(family, device):
    stock, model = pair(family, device)
    options = {"do_sample": True, "num_return_sequences": 2, "return_dict_in_generate": True, "output_logits": True}
    output = model.generate(**left_padded([11, 3], device), max_new_tokens=6, suppress_tokens=[0], **options)
    tokens = output.sequences[:, :-1]
    expected = stock(tokens, tokens != 0).logits[:, -6:]
    assert errors(torch.stack(output.logits, dim=1), expected).max() < TOLERANCE["bf16"]
    assert not torch.equal(tokens[0], tokens[1])


def test_drafts_are_rolled_back(device):
    stock, model = pair("deepseek", device)
    tokens = prompts(1, 6, device).repeat(1, 2)
    expected = stock.generate(tokens, max_new_tokens=8)
    assert torch.equal(model.generate(tokens, max_new_tokens=8, prompt_lookup_num_tokens=3), expected)
    assert torch.equal(model.generate(tokens, max_new_tokens=8, assistant_model=pair("glm", device)[1]), expected)


def test_a_second_turn_continues_the_callers_cache(device):
    def converse(model):
        cache, batch = DynamicCache(config=model.config), left_padded([9, 4], device)
        with torch.inference_mode():
            first = model.generate(**batch, past_key_values=cache, max_new_tokens=3)
        reply = left_padded([2, 5], device)
        tokens = torch.cat([first, reply["input_ids"]], dim=1)
        mask = torch.cat([batch["attention_mask"], torch.ones_like(first[:, 9:]), reply["attention_mask"]], dim=1)
        return model.generate(tokens, attention_mask=mask, past_key_values=cache, max_new_tokens=3), cache

    (expected, stock_cache), (found, cache) = map(converse, pair("glm", device))
    assert torch.equal(found, expected)
    assert cache.get_seq_length() == stock_cache.get_seq_length() == 19


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_copies_of_a_cache_are_independent(duplicate, device):
    stock, model = pair("glm", device)
    prefix, endings = prompts(1, 10, device), prompts(2, 4, device, seed=1).split(1)
    original = model(prefix).past_key_values
    caches = [duplicate(original), original]
    for part in (slice(0, 1), slice(1, 4)):
        for cache, ending in zip(caches, endings, strict=True):
            expected = stock(torch.cat([prefix, ending], dim=1)).logits[:, 10:][:, part]
            assert errors(continuation(model, cache, ending[:, part]), expected).max() < TOLERANCE["bf16"]


def test_cache_edits(device):
    def edit(model):
        batch = left_padded([12, 7, 9], device)
        cache = model(**batch).past_key_values
        cache.crop(-3)
        cache.batch_repeat_interleave(2)
        cache.batch_select_indices(torch.tensor([5, 2, 3]))
        cache.reorder_cache(torch.tensor([1, 0, 0], device=device))
        mask = batch["attention_mask"][[1, 2, 2]]
        return continuation(model, cache, prompts(3, 3, device, seed=1), attention_mask=mask), cache

    stock, model = pair("glm", device)
    found, cache = edit(model)
    assert errors(found, edit(stock)[0]).max() < TOLERANCE["bf16"]
    cache.reset()
    tokens = prompts(1, 5, device)
    assert errors(continuation(model, cache, tokens), stock(tokens).logits).max() < TOLERANCE["bf16"]


def test_a_failed_pass_leaves_the_cache_usable(device):
    stock, model = pair("glm", device)
    tokens = prompts(2, 25, device)
    cache = model(tokens[:, :6]).past_key_values

    def fail(*arguments):
        raise torch.OutOfMemoryError

    with model.model.layers[1].register_forward_hook(fail), pytest.raises(torch.OutOfMemoryError):
        continuation(model, cache, tokens[:, 6:].flip(1))
    found = continuation(model, cache, tokens[:, 6:8])
    assert errors(found, stock(tokens).logits[:, 6:8]).max() < TOLERANCE["bf16"]


def test_cache_holds_latents_only_and_growth_needs_no_new_plan(device, monkeypatch):
    model = patch(build("glm", device), "fp8")
    monkeypatch.delattr(md, "plan")
    output = model.generate(prompts(1, 63, device), max_new_tokens=4, return_dict_in_generate=True)
    layers = output.past_key_values.layers
    assert [layer.kv.shape for layer in layers] == [(1, 2, 64, 656)] * 3
    assert [None if layer.index is None else layer.index.shape[-1] for layer in layers] == [132, None, 132]


@pytest.mark.gpu
def test_decoding_without_a_mask_never_waits_for_the_gpu(device):
    model, tokens = patch(build("glm", device, torch.bfloat16), "fp8"), prompts(2, 140, device)
    cache = model.generate(tokens[:, :116], max_new_tokens=5, return_dict_in_generate=True).past_key_values
    torch.cuda.set_sync_debug_mode("error")
    try:
        for column in range(120, 140):
            continuation(model, cache, tokens[:, column : column + 1])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert cache.get_seq_length() == 140


def test_mixture_of_experts_layers(device):
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 16}  # no pick can flip
    model, batch = build("glm", device, first_k_dense_replace=1, **experts), left_padded([12, 7], device)
    expected = model.generate(**batch, max_new_tokens=3)
    assert torch.equal(patch(model, "bf16").generate(**batch, max_new_tokens=3), expected)
