"""vLLM's own layers and metadata through our indexer and attention."""

import weakref
from unittest import mock

import pytest
import torch

import mla_dispatch as md
from tests.integrations.vllm import engine as vllm_engine
from tests.integrations.vllm import models
from tests.integrations.vllm.checks import check_step, fill_caches

SPECULATIVE = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
BOTH_LAYERS = pytest.mark.parametrize("layer", [models.fused, models.generic])
STEPS = {  # seq_lens, query_lens, tokens with padding, the batch's kind
    "decode": ([200, 1, 64, 300], [1, 1, 1, 1], 0, "decode"),
    "decode, padded for a graph": ([65, 130, 0, 0], [1, 1, 0, 0], 4, "decode"),
    "speculative": ([129, 20, 257], [3, 3, 3], 0, "speculative"),
    "speculative, padded for a graph": ([66, 250, 0], [3, 3, 0], 9, "speculative"),
    "uneven drafts": ([100, 70, 290], [3, 1, 2], 0, "ragged"),
    "prefill": ([36], [36], 0, "ragged"),
    "mixed and padded": ([150, 90, 133, 5], [1, 3, 9, 5], 20, "ragged"),
}


@BOTH_LAYERS
@pytest.mark.parametrize("dtype", ["fp8", "auto"])
@pytest.mark.parametrize("step", STEPS)
def test_a_step_matches_the_reference(build, step, dtype, layer):
    *shape, kind = STEPS[step]
    engine = fill_caches(build(layer, layers=[0], kv_cache_dtype=dtype, **SPECULATIVE).allocate_caches())
    check_step(engine, *shape)
    assert {part.batch.kind for metadata in engine.metadata.values() for part in metadata.parts} == {kind}


@BOTH_LAYERS
def test_layers_interleaved_in_each_block(build, layer):
    engine = fill_caches(build(layer, kv_cache_dtype="fp8").allocate_caches("BLNHC"))
    assert not engine.attention[1].kv_cache.is_contiguous()
    check_step(engine, [150, 70], [1, 4])


def test_a_glm_layer_without_an_indexer_reuses_the_previous_selection(build):
    engine = fill_caches(build(model=models.GLM, kv_cache_dtype="fp8").allocate_caches())
    assert engine.attention[1].indexer is None
    check_step(engine, [150, 70], [1, 4])


def test_a_stage_that_starts_without_an_indexer_uses_the_selection_that_it_is_sent(build):
    stages = (build(layers=[number], model=models.GLM, kv_cache_dtype="fp8") for number in (0, 1))
    first, second = (fill_caches(stage.allocate_caches()) for stage in stages)
    _, picks = check_step(first, [150, 70], [1, 4])
    second.tables = first.tables
    second.selected.copy_(first.selected)
    check_step(second, [150, 70], [1, 4], picks=picks)
    assert second.attention[0].kv_cache.shape[-1] == 656


def test_a_draft_layer_follows_the_selection_buffer_that_vllm_gives_it_after_loading(build):
    engine = fill_caches(build(layers=[2], **SPECULATIVE).allocate_caches())
    engine.selected = torch.empty_like(engine.selected)
    for module in engine.layers[0].modules():
        if hasattr(module, "topk_indices_buffer"):
            module.topk_indices_buffer = engine.selected
    check_step(engine, [150, 70], [1, 1])


def test_a_decode_batch_reads_the_runners_buffers_in_place_as_a_replayed_graph_must(build):
    engine = build().allocate_caches()
    with engine.step([3, 2], [1, 1]):
        for metadata in engine.metadata.values():
            ((batch, *_),) = metadata.parts
            assert batch.seq_lens.data_ptr() == engine.seq_lens.data_ptr()
            assert batch.block_table.data_ptr() == engine.tables[0].data_ptr()
            assert batch.block_table.shape[1] * 64 >= vllm_engine.MAX_CONTEXT


@BOTH_LAYERS
def test_the_profile_run_then_caches_that_are_freed_and_made_again(build, layer):
    from vllm.v1.worker.utils import clear_layer_kv_caches

    engine = build(layer, layers=[0], kv_cache_dtype="fp8")
    with vllm_engine.set_forward_context(None, engine.config, 4, slot_mapping={}), torch.inference_mode():
        assert not engine.forward(0, torch.arange(4), torch.randn(4, 128).bfloat16()).any()
    check_step(fill_caches(engine.allocate_caches()), [100], [1])
    (old,) = map(weakref.ref, engine.attention[0].kv_cache.dispatch_caches.values())
    clear_layer_kv_caches(engine.config.compilation_config.static_forward_context.values())
    engine.tensors = None
    assert old() is None
    check_step(fill_caches(engine.allocate_caches()), [200], [2])


def test_the_indexer_op_is_opaque_to_torch_compile(build):
    engine = fill_caches(build(models.generic, layers=[0]).allocate_caches())
    op = engine.attention[0].indexer.indexer_op
    arguments = (
        None,
        torch.randn(2, 8, 128).to(torch.float8_e4m3fn),
        torch.randn(2, 128).bfloat16(),
        torch.randn(2, 8),
    )
    with engine.step([100, 200], [1, 1]):
        expected = op(*arguments)[:2].clone()
        engine.selected.zero_()
        assert torch.equal(torch.compile(op, fullgraph=True, backend="aot_eager")(*arguments)[:2], expected)


def test_the_querys_halves_reach_the_plan_where_vllm_left_them(build):
    engine = fill_caches(build(layers=[0]).allocate_caches())
    impl = engine.attention[0].impl
    with (
        mock.patch.object(impl, "forward_mqa", wraps=impl.forward_mqa) as given,
        mock.patch.object(impl.plan, "attend", wraps=impl.plan.attend) as taken,
    ):
        check_step(engine, [150, 70], [1, 4])
    assert isinstance(given.call_args.args[0], tuple)
    assert taken.call_args.args[1] is given.call_args.args[0]


@pytest.mark.parametrize("dtype", ["fp8", "auto"])
def test_hy4_gets_its_sink_in_every_phase_and_shares_selections(build, dtype):
    engine = fill_caches(build(models.hy4, model=models.HY4, kv_cache_dtype=dtype).allocate_caches())
    assert [attention.indexer is None for attention in engine.attention] == [False, True]
    assert engine.attention[0].impl.plan.spec == md.ModelSpec.from_config(models.HY4)
    assert engine.attention[0].prefill_backend is None
    check_step(engine, [200, 1], [1, 1])
    check_step(engine, [150, 90, 12], [1, 5, 12])


@pytest.mark.usefixtures("dense_from_five_tokens")
@BOTH_LAYERS
@pytest.mark.parametrize(
    ("seq_lens", "query_lens", "decode_tokens"),
    [([30, 9], [30, 9], 0), ([200, 90, 32], [1, 3, 32], 4), ([31, 20], [7, 20], 0), ([33, 9], [33, 9], None)],
    ids=["prompts", "beside decodes", "after a cached prefix", "one token too long"],
)
def test_prompts_within_the_top_k_take_vllms_dense_path(build, layer, seq_lens, query_lens, decode_tokens):
    engine = fill_caches(build(layer, layers=[0]).allocate_caches())
    impl = engine.attention[0].impl
    with mock.patch.object(impl, "forward_mha", wraps=impl.forward_mha) as dense:
        check_step(engine, seq_lens, query_lens)
    dense_tokens = [len(call.args[0]) for call in dense.call_args_list]
    assert dense_tokens == ([] if decode_tokens is None else [sum(query_lens) - decode_tokens])
    check_step(engine, [length + 20 for length in seq_lens], [1] * len(seq_lens))


@pytest.mark.usefixtures("dense_from_five_tokens")
@pytest.mark.parametrize(("dense_layer", "selects"), [("model.layers.0.self_attn.attn", False), ("", True)])
def test_a_dense_step_selects_only_if_a_draft_may_reuse_the_picks(build, dense_layer, selects):
    engine = fill_caches(build(layers=[0]).allocate_caches())
    engine.layers[0]._dense_mha_metadata_layer_name = dense_layer  # as vLLM sets it on CUDA
    check_step(engine, [20], [20])
    assert bool((engine.selected[:20] >= 0).any()) == selects


@pytest.mark.usefixtures("dense_from_five_tokens")
def test_batch_invariant_mode_plans_for_it_and_keeps_prompts_sparse(build, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    engine = fill_caches(build(layers=[0], kv_cache_dtype="fp8").allocate_caches())
    plan, attended = engine.attention[0].impl.plan, []
    assert plan._problem.batch_invariant
    assert engine.attention[0].prefill_backend is None
    with mock.patch.object(plan, "attend", wraps=plan.attend) as attend:
        check_step(engine, [150, 60], [1, 30])
    cache, q, slots = attend.call_args.args
    for rows in (slice(31), slice(30, 31)):
        attended.append(plan.attend(cache, (q[0][rows], q[1][rows]), slots[rows])[-1])
    assert torch.equal(*attended)


@pytest.fixture
def adaptive(build):
    engine = build(layers=[0], **SPECULATIVE)
    engine.config.speculative_config.enable_adaptive_verification = True  # vLLM takes it only with a GPU's graphs
    return fill_caches(engine.allocate_caches())


@pytest.mark.parametrize(
    ("seq_lens", "query_lens", "padded", "host_lens"),
    [
        ([100, 70, 290], [3, 1, 2], 0, [2, 2, 2]),
        ([100, 70, 0], [1, 3, 0], 8, [2, 2, 0]),
        ([100, 70, 90], [1, 3, 40], 0, [2, 2, 40]),
        ([90], [40], 0, None),
    ],
    ids=["drafts", "padded for a graph", "beside a prompt", "a prompt alone"],
)
def test_adaptive_verification_follows_the_devices_lengths(adaptive, seq_lens, query_lens, padded, host_lens):
    check_step(adaptive, seq_lens, query_lens, padded, host_lens=host_lens)


def test_a_graph_of_adaptive_verification_would_read_each_later_steps_lengths(adaptive, monkeypatch):
    with adaptive.step([3, 3], [2, 2]):
        captured = [metadata.parts[0].batch for metadata in adaptive.metadata.values()]
    with adaptive.step([100, 200], [3, 1], host_lens=[2, 2]):
        assert [batch.tokens_seen().tolist() for batch in captured] == [[98, 99, 100, 200]] * 2
    monkeypatch.setattr(md.Plan, "cudagraph", True)
    assert vllm_engine.attn_utils.get_query_lens_mismatch_unsupported_backend(adaptive.groups) is None
    assert vllm_engine.attn_utils.get_varlen_cudagraph_unsupported_backend(adaptive.groups, adaptive.config, 3) is None


def test_on_sm100_vllms_writer_stores_the_key_scales_that_we_read(build, monkeypatch):
    from vllm.models.deepseek_v32.common import kernels

    monkeypatch.setattr(kernels, "mqa_logits_use_mx_scales", lambda: True)
    check_step(fill_caches(build(layers=[0]).allocate_caches()), [150, 70], [1, 4])
