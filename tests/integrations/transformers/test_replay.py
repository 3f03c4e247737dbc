"""Decoding from CUDA graphs gives what eager decoding gives."""

import copy
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from mla_dispatch.integrations.transformers import patch
from tests.integrations.transformers import models
from tests.integrations.transformers.models import FAMILIES, attention_layers, build, errors, indexers, prompts

pytestmark = pytest.mark.gpu

STEPS = 8


@torch.no_grad()
def decode(model, tokens):
    return models.decode(model, tokens, STEPS)[:, -STEPS:]


def graphed_and_eager(family, device):
    return [
        patch(build(family, device, torch.bfloat16), "fp8", deterministic=True, cuda_graphs=on) for on in (True, False)
    ]


def count_replays():
    return mock.patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=torch.cuda.CUDAGraph.replay)


@pytest.mark.parametrize("family", FAMILIES)
def test_replays_follow_batch_sizes_and_weights(family, device):
    model, eager = graphed_and_eager(family, device)
    for sequences, mode in [(1, torch.inference_mode), (1, torch.no_grad), (3, torch.no_grad), (3, torch.no_grad)]:
        tokens = prompts(sequences, 70, device)
        with count_replays() as replays, mode():
            found = decode(model, tokens)
        assert replays.call_count >= (STEPS - 2) * len(attention_layers(model))
        assert errors(found, decode(eager, tokens)).max() < 1e-3
        for each in (model, eager):
            attention_layers(each)[0].q_b_proj.weight.data.neg_()
            if sequences > 1:
                linear = next(part for part in indexers(each)[-1].children() if hasattr(part, "in_features"))
                linear.weight = torch.nn.Parameter(-linear.weight)
    assert errors(decode(copy.deepcopy(model), tokens), decode(eager, tokens)).max() < 1e-3


def test_a_hook_added_later_is_called(device):
    model, tokens, calls = patch(build("glm", device)), prompts(1, 20, device), []
    decode(model, tokens)
    model.model.layers[0].self_attn.q_b_proj.register_forward_hook(lambda *arguments: calls.append(1))
    decode(model, tokens)
    assert len(calls) == 1 + STEPS


def test_threads_share_a_model(device):
    model, eager = graphed_and_eager("glm", device)
    inputs = [prompts(1, 70, device, seed) for seed in range(6)]
    expected = [decode(eager, tokens) for tokens in inputs]
    with ThreadPoolExecutor(3) as threads:
        found = list(threads.map(lambda tokens: decode(model, tokens), inputs))
    assert errors(torch.cat(found), torch.cat(expected)).max() < 1e-3
