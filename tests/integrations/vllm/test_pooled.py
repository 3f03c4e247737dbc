"""GLM-5.3-Flash's layer, with vLLM's own pooling kernels and its hybrid blocks."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.nn.functional import layer_norm

import mla_dispatch as md
from mla_dispatch import reference
from tests.integrations.vllm import checks, models
from tests.integrations.vllm.engine import PAGES

POOL, POOLS_PICKED, WIDTH = 4, 8, 128
OPTIONS = {"model": models.FLASH, "max_model_len": 1024, "num_gpu_blocks_override": PAGES}
SPECULATIVE = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}


class Requests:
    """Steps requests on from a random history, and remembers the raw keys of the tokens that it has added."""

    def __init__(self, engine, starts):
        self.engine, self.lengths, self.raw = engine, list(starts), {}
        self.attention = engine.attention[0]
        plan, kv, index = self.attention.impl.plan, self.attention.kv_cache, self.attention.indexer.k_cache.kv_cache
        for request, length in enumerate(starts):
            for new in torch.arange(length).split(plan.max_tokens):
                latent, key = torch.randn(len(new), 640).bfloat16().split(512, 1)
                plan.write(plan.wrap_cache(kv, None), latent, None, None, self.slots(request, new))
                places = self.key_slots(request, new[::POOL] // POOL)
                plan.write(plan.wrap_cache(None, index), None, None, key[::POOL], places)

    def slots(self, request, positions):
        return self.engine.locate(self.attention.layer_name, request, positions)[0]

    def key_slots(self, request, pools):
        """vLLM cuts each block's keys into pages of 64, and the next block's begin a whole block's bytes later."""
        per_block = self.attention.kv_cache.shape[1] // POOL
        blocks = self.slots(request, pools * POOL) // (per_block * POOL)
        return (
            blocks * (self.attention.kv_cache.stride(0) * self.attention.kv_cache.itemsize // 132) + pools % per_block
        )

    def step(self, query_lens, padded_requests=0):
        engine, impl = self.engine, self.attention.impl
        self.lengths = [length + count for length, count in zip(self.lengths, query_lens, strict=True)]
        rows, padding = reference.visible_lengths(self.lengths, query_lens), [0] * padded_requests
        tokens = len(rows) + padded_requests * query_lens[0]
        hidden = torch.randn(tokens, engine.model.hidden_size).bfloat16()
        with engine.step(self.lengths + padding, query_lens + padding, tokens) as positions:
            with mock.patch.object(impl, "select_pools", wraps=impl.select_pools) as select:
                output = engine.forward(0, positions, hidden)[: len(rows)]
            _, q, weights, *_ = select.call_args.args
            self.raw |= {(request, seen - 1): state for (request, seen), state in zip(rows, hidden, strict=False)}
            index = self.attention.indexer.k_cache.kv_cache
            slots = []
            for token, (request, seen) in enumerate(rows):
                places = self.key_slots(request, torch.arange(seen // POOL))
                pages, page_of = (places // 64).unique(return_inverse=True)
                keys = (
                    reference.read_index(index, pages)[page_of * 64 + places % 64]
                    if len(pages)
                    else torch.zeros(0, 128)
                )
                if not seen % POOL:
                    assert checks.close_in_e4m3(keys[-1:], self._pooled_key(request, seen)[None])
                pools = checks.best(checks.score(keys.double(), q[token], weights[token]), POOLS_PICKED)
                picks = [(pools[:, None] * POOL + torch.arange(POOL)).flatten(), torch.arange(len(keys) * POOL, seen)]
                slots.append(self.slots(request, torch.cat(picks)))
            new = positions[: len(rows)], hidden[: len(rows)]
            checks.assert_each_close(output, checks.layer_output(engine, 0, *new, self.attention.kv_cache, slots))

    def _pooled_key(self, request, end):
        indexer = self.attention.indexer
        states = torch.stack([self.raw[request, position] for position in range(end - POOL, end)]).double()
        keys = layer_norm(states @ indexer.wk_weights_proj.weight[:128].double().T, [128])
        gates = (states @ indexer.index_kpool_compress_gate.double().T + indexer.index_kpool_compress_ape).softmax(0)
        hadamard = torch.ones(1, 1).double()
        while len(hadamard) < 128:
            hadamard = torch.kron(torch.tensor([[1, 1], [1, -1]]).double(), hadamard)
        return (keys * gates).sum(0) @ hadamard / 128**0.5


@pytest.fixture(autouse=True)
def _no_compiler():
    with torch.compiler.set_stance("force_eager"):  # vLLM compiles three small functions of this indexer
        yield


@pytest.fixture
def flash(build):
    return lambda **options: build(models.flash, [0], WIDTH, **OPTIONS | options).allocate_caches("BLHNC")


@pytest.mark.parametrize("dtype", ["fp8", "auto"])
def test_pools_made_over_prompts_decodes_and_drafts_are_picked_across_blocks(flash, dtype):
    engine = flash(kv_cache_dtype=dtype, **SPECULATIVE)
    block_size = engine.attention[0].kv_cache.shape[1]
    assert 256 < block_size < 1000
    requests = Requests(engine, [block_size + 200, block_size - 8, 0])
    requests.step([5, 6, 7])
    requests.step([1, 1, 1], padded_requests=1)
    requests.step([3, 3, 3], padded_requests=1)
    requests.step([3, 1, 1])
    requests.step([1, 3, 6])


@pytest.mark.usefixtures("dense_from_five_tokens")
def test_a_short_prompt_is_dense_and_leaves_its_pools_for_later(flash):
    engine = flash()
    requests, impl = Requests(engine, [0]), engine.attention[0].impl
    with mock.patch.object(impl, "forward_mha", wraps=impl.forward_mha) as dense:
        requests.step([7])
        requests.step([1])
    assert dense.call_count == 1


def test_the_run_that_sizes_the_caches_reserves_the_linear_attentions_workspace(flash, monkeypatch):
    from vllm.forward_context import set_forward_context
    from vllm.v1.worker import workspace

    engine, manager, buffers = flash(), workspace.WorkspaceManager(torch.device("cpu")), [((1 << 20,), torch.float32)]
    monkeypatch.setattr(workspace, "_manager", manager)
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)
    engine.config.compilation_config.static_forward_context["linear"] = SimpleNamespace(_flashkda_buffer_specs=buffers)
    with set_forward_context(None, engine.config, 4), torch.inference_mode():
        engine.forward(0, torch.arange(4), torch.randn(4, engine.model.hidden_size).bfloat16())
    manager.lock()
    assert [buffer.shape for buffer in manager.get_simultaneous(*buffers)] == [(1 << 20,)]


def test_the_plan_has_the_configs_rule(flash):
    spec, expected = flash().attention[0].impl.plan.spec, md.ModelSpec.from_config(models.FLASH, layer=0)
    assert spec == replace(expected, index_heads=32)


@pytest.mark.parametrize("sm", [80, 120])
def test_it_starts_without_deepgemm(build, as_card, sm):
    with as_card(sm):
        engine = build(models.flash, [0], WIDTH, **OPTIONS, kv_cache_dtype="fp8")
    Requests(engine.allocate_caches("BLHNC"), [40]).step([1])


def test_on_sm100_its_writers_store_the_key_scales_that_we_read(flash, monkeypatch):
    models.register(models.FLASH)
    monkeypatch.setattr("vllm.models.glm5next.nvidia.ops.kpool_compress.mqa_logits_use_mx_scales", lambda: True)
    requests = Requests(flash(), [40])
    requests.step([7])
    requests.step([1])
