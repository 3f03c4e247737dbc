"""DeepSeek-V3.2, GLM-5 and GLM-5.3-Flash, through SGLang's backend, indexers and metadata."""

from itertools import product
from types import SimpleNamespace

import pytest
import torch

from mla_dispatch import reference
from tests.integrations.sglang import installed, steps
from tests.integrations.sglang.installed import DEVICE

# isort: split
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.attention.dsa import dsa_indexer
from sglang.srt.layers.attention.dsa.dsa_indexer_kpool import IndexerKPool
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.runtime_context import get_exec
from sglang.test.kits.attention_unittest.attention_methods import dsa_attention as kit

TOPK = 2048 if DEVICE == "cuda" else 32  # on a GPU, what the tuned kernels take
SCALE, HIDDEN, CONTEXT = 0.05, 32, TOPK + 512 - TOPK % 256
PREFIXES = (TOPK + 270, 18)


def case_of(kind, prefixes, page_size):
    mode, counts = steps.KINDS[kind]
    return kit.DSAAttentionCase(kind, "dsa", mode, steps.HEADS, 1, page_size, prefixes, counts)


class Layer:
    """With `pooled`, GLM-5.3-Flash's."""

    def __init__(self, kind, fp8=True, pooled=False, architecture="DeepseekV32ForCausalLM", prefixes=PREFIXES):
        self.kind, self.group, self.rope = kind, 4 if pooled else 1, 0 if pooled else 64
        case, width = case_of(kind, prefixes, 64 * self.group), 512 + self.rope
        shape = {"qk_nope_head_dim": 512, "qk_rope_head_dim": self.rope, "index_topk": TOPK}
        model = kit.TinyDSAModelConfig(
            num_heads=steps.HEADS, head_dim=width, hidden_size=HIDDEN, context_len=CONTEXT, **shape
        )
        model.scaling, config = SCALE, model.hf_config
        vars(config).update(architectures=[architecture], index_n_heads=steps.INDEX_HEADS, index_kpool=self.group)
        vars(config).update(index_kpool_compress=pooled, index_kpool_always_select_tail=pooled)
        options = {"max_context_len": CONTEXT, "head_dim": width, "dsa_prefill_backend": "flashmla_kv"}
        self.runner = runner = kit.DSAMockModelRunner(
            case=case_of(kind, prefixes, 64),
            model_config=model,
            dtype=torch.bfloat16,
            device=DEVICE,
            fp8_kv_cache=fp8,
            **options,
        )
        if pooled:
            self._pool_keys(case)
        self.backend = ATTENTION_BACKENDS["dsa"](runner)
        self.backend.supports_mha_one_shot = False
        self.attention = RadixAttention(steps.HEADS, width, SCALE, 1, 0, v_head_dim=512)
        sizes = (HIDDEN, steps.INDEX_HEADS, 128, self.rope, TOPK, HIDDEN, CONTEXT, 1e4, 0, None)
        self.indexer = (
            IndexerKPool(*sizes, skip_rope=True, config=config)
            if pooled
            else dsa_indexer.Indexer(*sizes, config=config)
        )
        pool, plan = runner.token_to_kv_pool, self.backend.pools.plan
        self.kv = steps.fill(plan, kv=pool.get_key_buffer(0))
        self.index = steps.fill(plan, index=pool.get_index_k_with_scale_buffer(0))
        self.begin(prefixes)

    def begin(self, prefixes, seed=0):
        self.case = case_of(self.kind, prefixes, 64 * self.group)
        self.batch = steps.forward_batch(self.case, self.runner, seed)
        self.tokens = self.case.num_input_tokens

    def running(self):
        return forward_context(ForwardContext(attn_backend=self.backend))

    def describe_step(self):
        with self.running(), installed.seeming_cuda():
            self.backend.init_forward_metadata(self.batch)

    def prepare_capture(self):
        self.backend.init_cuda_graph_state(2, self.tokens)
        self.backend.init_forward_metadata_out_graph(self.batch, in_capture=True)

    def prepare_replay(self):
        """Of a step with other lengths and pages."""
        self.begin((40, TOPK + 390), seed=1)
        with installed.seeming_cuda():
            self.backend.init_forward_metadata_out_graph(self.batch)

    def metadata(self):
        return self.backend.get_indexer_metadata(0, self.batch)

    def select(self, q, weights, **options):
        """By the method that the indexer's own forward would call."""
        method = self.indexer._get_topk_paged
        if self.batch.forward_mode.is_extend_without_speculative():
            method = self.indexer._get_topk_ragged if self.group == 1 else self.indexer._get_topk_ragged_kpool_plan
        with self.running():
            return method(self.batch, 0, q, weights, self.metadata(), **options)

    def check_selection(self, slots, q, weights):
        group = self.group
        for token, seen in enumerate(steps.seen_slots(self.case, self.runner)):
            whole = len(seen) // group * group
            best = steps.best_keys(self.index, seen[:whole:group] // group, q[token], weights[token], TOPK // group)
            wanted = torch.cat([seen[:whole].view(-1, group)[best].flatten(), seen[whole:]])
            swapped = set(steps.listed(slots[token])) ^ set(wanted.tolist())  # FP8 sums may swap the last pick
            assert len(steps.listed(slots[token])) == len(wanted)
            assert len(swapped) <= (2 * group if DEVICE == "cuda" else 0)
        assert slots.shape[1] == self.indexer.topk_output_width
        assert (slots[self.tokens :] == -1).all()

    def check_attention(self, slots):
        q, k = (
            steps.normal(self.tokens, steps.HEADS, 512 + self.rope),
            steps.normal(self.tokens, 1, 512 + self.rope),
        )
        halves = {"q_rope": q[..., 512:], "k_rope": k[..., 512:], "topk_indices": slots}
        with self.running():
            out = self.attention(q[..., :512], k[..., :512], k[..., :512], self.batch, **halves)
        stored = reference.read_kv(self.kv, self.batch.out_cache_loc, 512, self.rope)
        assert reference.relative_error(stored, k[:, 0].double()) < 0.06, "SGLang's writer was not called"
        assert reference.relative_error(out, reference.attend(self.kv, q, slots, SCALE)[0]) < 5e-3

    def _pool_keys(self, case):
        runner, stock = self.runner, self.runner.token_to_kv_pool
        sizes = (2 * CONTEXT, case.page_size, 512, stock.dtype, 0, 1, DEVICE, 128, False, stock.kv_cache_dim)
        runner.token_to_kv_pool = DSATokenToKVPool(
            *sizes, index_kpool=4, index_kpool_compress=True, max_running_requests=2
        )
        runner.page_size = runner.token_to_kv_pool_allocator.page_size = case.page_size
        runner.init_runner_ids()


@pytest.fixture(autouse=True)
def _on_sm90(monkeypatch):
    installed.as_on_gpu(monkeypatch, 90)
    monkeypatch.setattr(dsa_indexer, "get_rope_wrapper", lambda *_, **__: lambda positions, q, k: (q, k))
    torch.manual_seed(0)
    with installed.Unpinned():
        yield


MODELS = {
    "fp8": {},
    "bf16": {"fp8": False},
    "pooled": {"pooled": True, "architecture": "Glm5NextForConditionalGeneration"},
}


@pytest.mark.parametrize("kind", steps.KINDS)
@pytest.mark.parametrize("model", MODELS)
def test_a_step_selects_and_attends_as_the_reference_does(model, kind):
    layer = Layer(kind, **MODELS[model])
    layer.describe_step()
    q, weights = steps.index_query(layer.tokens + 2)  # as when ranks pad their steps to one size
    slots = layer.select(q, weights)
    assert len(slots) == len(q)
    layer.check_selection(slots, q, weights)
    layer.check_attention(slots[: layer.tokens])


@pytest.fixture(params=list(product(["fp8", "pooled"], ["decode", "verify"])), ids="-".join)
def capturing(request):
    model, kind = request.param
    layer = Layer(kind, **MODELS[model])
    layer.prepare_capture()
    return layer


def test_what_a_graph_captured_holds_the_next_step(capturing):
    layer, captured = capturing, capturing.backend.forward_metadata
    table, lengths = captured.real_page_table, captured.dsa_seqlens_expanded
    layer.prepare_replay()
    batch = layer.backend.batch(layer.backend.forward_metadata, layer.batch.forward_mode)
    assert batch.next_n == layer.tokens // 2
    assert batch.seq_lens.untyped_storage().data_ptr() == lengths.untyped_storage().data_ptr()
    assert layer.backend.forward_metadata.real_page_table is table
    q, weights = steps.index_query(layer.tokens)
    layer.check_selection(layer.select(q, weights), q, weights)


@pytest.mark.gpu
def test_a_graph_replays_another_step(capturing):
    layer = capturing
    query, q = steps.index_query(layer.tokens), steps.normal(layer.tokens, steps.HEADS, 512 + layer.rope)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()), layer.running():
        slots = layer.select(*query)
        out = layer.backend.forward(q, None, None, layer.attention, layer.batch, topk_indices=slots)
    layer.prepare_replay()
    graph.replay()
    layer.check_selection(slots, *query)
    assert reference.relative_error(out, reference.attend(layer.kv, q, slots, SCALE)[0]) < 5e-3


def test_the_plan_holds_a_prefill_graph_that_is_larger_than_any_chunk(monkeypatch):
    layer = Layer("prefill")
    larger = layer.backend.pools.plan.max_tokens + 1
    monkeypatch.setattr(get_exec().graph.cuda_graph_config.prefill, "bs", [64, larger])
    assert ATTENTION_BACKENDS["dsa"](layer.runner).pools.plan.max_tokens >= larger


def test_a_prefill_graphs_buffer_is_filled_in_place():
    layer = Layer("prefill")
    layer.describe_step()
    (q, weights), buffer = (
        steps.index_query(layer.tokens),
        torch.full((layer.tokens + 3, TOPK), -1, dtype=torch.int32, device=DEVICE),
    )
    layer.select(q, weights, topk_result=buffer, x=None)
    layer.check_selection(buffer, q, weights)


@pytest.mark.parametrize("model", ["fp8", "pooled"])
def test_a_short_context_picks_every_token(model):
    layer = Layer("prefill", prefixes=(TOPK - 2, 0), **MODELS[model])
    layer.describe_step()
    if model == "pooled":
        slots = layer.indexer._full_topk_for_short_sequence(layer.metadata(), torch.device(DEVICE))
    else:
        slots = layer.metadata().topk_transform(torch.zeros(layer.tokens, TOPK, device=DEVICE), TOPK)
    layer.check_selection(slots, *steps.index_query(layer.tokens))


@pytest.mark.parametrize("kind", ["decode", "mixed"])
def test_the_indexers_whole_forward_reaches_our_select(kind, monkeypatch):
    layer, given = Layer(kind), SimpleNamespace()
    for parameter in layer.indexer.to(DEVICE, torch.bfloat16).parameters():
        parameter.data.normal_(std=0.3)
    layer.indexer.k_norm.float()
    plan = layer.backend.pools.plan

    def select(cache, q, weights, batch, out, stock=plan.select):
        given.q, given.weights = q, weights
        return stock(cache, q, weights, batch, out=out)

    monkeypatch.setattr(plan, "select", select)
    monkeypatch.setattr(
        dsa_indexer, "_is_xpu", DEVICE == "cpu"
    )  # it refuses a CPU by name, and this asks for no CUDA kernel
    monkeypatch.setattr(dsa_indexer, "rotate_activation", lambda x: x)
    layer.describe_step()
    x = steps.normal(layer.tokens, HIDDEN)
    with layer.running():
        slots = layer.indexer.forward_cuda(x, x, layer.batch.positions, layer.batch, 0)
    layer.check_selection(slots, given.q, given.weights)


@pytest.mark.skipif(DEVICE == "cuda", reason="only a CPU can pass for another card")
@pytest.mark.parametrize("sm", [80, 89, 120])
def test_glm_with_an_fp8_cache_starts_on_other_cards(sm, monkeypatch):
    installed.as_on_gpu(monkeypatch, sm)
    assert Layer("decode", architecture="GlmMoeDsaForCausalLM").backend.pools.plan.cache_format == "fp8_ds_mla"


def test_backends_of_one_model_share_a_plan():
    layer = Layer("verify")
    assert ATTENTION_BACKENDS["dsa"](layer.runner).pools.plan is layer.backend.pools.plan
