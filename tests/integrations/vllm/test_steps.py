"""vLLM's own layers and metadata through our indexer and attention."""

import multiprocessing
import weakref

import pytest
import torch

from tests.integrations.vllm import engine as vllm_engine
from tests.integrations.vllm.checks import check_step, fill_caches

SPECULATIVE = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
GLM = {"architectures": ["GlmMoeDsaForCausalLM"], "model_type": "glm_moe_dsa", "index_topk_pattern": "FS"}
STEPS = {  # seq_lens, query_lens, tokens with padding, the batch's kind
    "decode": ([200, 1, 64, 300], [1, 1, 1, 1], 0, "decode"),
    "decode, padded for a graph": ([65, 130, 0, 0], [1, 1, 0, 0], 4, "decode"),
    "speculative": ([129, 20, 257], [3, 3, 3], 0, "speculative"),
    "speculative, padded for a graph": ([66, 250, 0], [3, 3, 0], 9, "speculative"),
    "uneven drafts": ([100, 70, 290], [3, 1, 2], 0, "ragged"),
    "prefill": ([36], [36], 0, "ragged"),
    "mixed and padded": ([150, 90, 133, 5], [1, 3, 9, 5], 20, "ragged"),
}


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "generic"])
@pytest.mark.parametrize("dtype", ["fp8", "auto"])
@pytest.mark.parametrize("step", STEPS)
def test_a_step_matches_the_reference(build, step, dtype, fused):
    *shape, kind = STEPS[step]
    engine = fill_caches(build(fused, layers=[0], kv_cache_dtype=dtype, **SPECULATIVE).allocate_caches())
    check_step(engine, *shape)
    assert {metadata.batch.kind for metadata in engine.metadata.values()} == {kind}


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "generic"])
def test_layers_interleaved_in_each_block(build, fused):
    engine = fill_caches(build(fused, kv_cache_dtype="fp8").allocate_caches("BLNHC"))
    assert not engine.attention[1].kv_cache.is_contiguous()
    check_step(engine, [150, 70], [1, 4])


def test_a_glm_layer_without_an_indexer_reuses_the_previous_selection(build):
    engine = fill_caches(build(model=GLM, kv_cache_dtype="fp8").allocate_caches())
    assert engine.attention[1].indexer is None
    check_step(engine, [150, 70], [1, 4])


def test_a_stage_that_starts_without_an_indexer_uses_the_selection_that_it_is_sent(build):
    first, second = (fill_caches(build(layers=[n], model=GLM, kv_cache_dtype="fp8").allocate_caches()) for n in (0, 1))
    check_step(first, [150, 70], [1, 4])
    second.table.copy_(first.table)
    second.selected.copy_(first.selected)
    check_step(second, [150, 70], [1, 4])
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
            assert metadata.batch.seq_lens.data_ptr() == engine.seq_lens.data_ptr()
            assert metadata.batch.block_table.data_ptr() == engine.table.data_ptr()
            assert metadata.batch.block_table.shape[1] * 64 >= vllm_engine.MAX_CONTEXT


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "generic"])
def test_the_profile_run_then_caches_that_are_freed_and_made_again(build, fused):
    from vllm.v1.worker.utils import clear_layer_kv_caches

    engine = build(fused, layers=[0], kv_cache_dtype="fp8")
    with vllm_engine.set_forward_context(None, engine.config, 4, slot_mapping={}), torch.inference_mode():
        assert not engine.forward(0, torch.arange(4), torch.randn(4, 128).bfloat16()).any()
    check_step(fill_caches(engine.allocate_caches()), [100], [1])
    old = weakref.ref(engine.attention[0].kv_cache)
    clear_layer_kv_caches(engine.config.compilation_config.static_forward_context.values())
    assert engine.attention[0].impl._kv_view_cache is None
    check_step(fill_caches(engine.allocate_caches()), [200], [2])
    assert old() is not engine.attention[0].kv_cache


def test_the_indexer_op_is_opaque_to_torch_compile(build):
    engine = fill_caches(build(fused=False, layers=[0]).allocate_caches())
    op = engine.attention[0].indexer.indexer_op
    arguments = None, torch.randn(2, 4, 128).to(torch.float8_e4m3fn), torch.randn(2, 128).bfloat16(), torch.randn(2, 4)
    with engine.step([100, 200], [1, 1]):
        expected = op(*arguments)[:2].clone()
        engine.selected.zero_()
        assert torch.equal(torch.compile(op, fullgraph=True, backend="aot_eager")(*arguments)[:2], expected)


def run_rank(config, rendezvous, rank):
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    vllm_engine.join_ranks(config, rendezvous, rank)
    engine = fill_caches(vllm_engine.Engine(config).allocate_caches())
    assert engine.attention[0].impl.plan.spec.num_heads == 2
    check_step(engine, [150, 70], [1, 4])


def test_two_spawned_tensor_parallel_ranks(tmp_path):
    config = vllm_engine.make_config(
        tmp_path, tensor_parallel_size=2, distributed_executor_backend="mp", kv_cache_dtype="fp8"
    )
    spawn = multiprocessing.get_context("spawn")
    ranks = [spawn.Process(target=run_rank, args=(config, tmp_path / "ranks", rank), daemon=True) for rank in (0, 1)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(300)
    assert [rank.exitcode for rank in ranks] == [0, 0]
