"""Two ranks over gloo, with vLLM's own exchanges. As its workers do, each loads plugins after it has its config."""

import multiprocessing
from unittest import mock

import torch

from tests.integrations.vllm import engine as vllm_engine
from tests.integrations.vllm import models
from tests.integrations.vllm.checks import check_step, fill_caches
from tests.integrations.vllm.test_pooled import OPTIONS, WIDTH, Requests

TWO = {"tensor_parallel_size": 2, "distributed_executor_backend": "mp", "kv_cache_dtype": "fp8"}


def on_two_ranks(folder, cases):
    spawn = multiprocessing.get_context("forkserver")
    spawn.set_forkserver_preload([vllm_engine.__name__])
    ranks = [spawn.Process(target=run_rank, args=(folder / "ranks", n, cases), daemon=True) for n in (0, 1)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(300)
    assert [rank.exitcode for rank in ranks] == [0, 0]


def run_rank(rendezvous, rank, cases):
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    vllm_engine.join_ranks(cases[0][1], rendezvous, rank)
    for work, config, *arguments in cases:
        models.register({"architectures": config.model_config.architectures})
        work(vllm_engine.Engine(config, *arguments))


def shard_prompts(engine):
    impl = fill_caches(engine.allocate_caches()).attention[0].impl
    for seq_lens, query_lens, shapes in [
        ([150, 70], [1, 4], [(5, 2)]),
        ([40], [8], [(4, 4)]),
        ([150, 90, 133, 4], [1, 1, 8, 4], [(2, 2), (6, 4)]),
    ]:
        with mock.patch.object(impl, "forward_mqa", wraps=impl.forward_mqa) as attend:
            check_step(engine, seq_lens, query_lens)
        queries = [call.args[0] for call in attend.call_args_list]
        assert [(q[0] if isinstance(q, tuple) else q).shape[:2] for q in queries] == shapes
    check_step(engine, [200, 45, 3], [1, 7, 3])


def shard_pooled_prompts(engine):
    with torch.compiler.set_stance("force_eager"):
        Requests(engine.allocate_caches("BLHNC"), [100, 780, 0]).step([1, 8, 5])
    assert engine.metadata[engine.attention[0].layer_name].shardq is not None


def test_long_prompts_are_dealt_out_by_token_and_decodes_stay_split_by_head(tmp_path):
    options = TWO | {"attention_config": {"sparse_mla_shard_q_min_tokens": 8}}
    glm, hy4 = (vllm_engine.make_config(tmp_path, model, **options) for model in (models.GLM, models.HY4))
    flash = vllm_engine.make_config(tmp_path, **options | OPTIONS)
    pooled = shard_pooled_prompts, flash, models.flash, [0], WIDTH
    on_two_ranks(tmp_path, [(shard_prompts, glm, models.fused), (shard_prompts, hy4, models.hy4), pooled])


def split_context(engine):
    from vllm.v1.attention.ops import dcp

    dcp._CORRECT_ATTN_CP_OUT_KERNEL.kernel.constexprs = ()  # vLLM counts them, and the interpreter has none
    fill_caches(engine.allocate_caches())
    check_step(engine, [200, 1, 300, 0], [1, 1, 1, 0], 4)
    check_step(engine, [129, 20], [3, 3])
    check_step(engine, [150, 45, 5], [1, 6, 5])


def test_decode_context_parallelism(tmp_path):
    options = TWO | {
        "decode_context_parallel_size": 2,
        "speculative_config": {"method": "mtp", "num_speculative_tokens": 2},
    }
    glm = vllm_engine.make_config(tmp_path, models.GLM, **options)  # whose ranks trade by all-to-all
    in_runs = vllm_engine.make_config(tmp_path, cp_kv_cache_interleave_size=16, **options)
    plain = vllm_engine.make_config(tmp_path, **options)
    cases = [(glm, models.fused), (in_runs, models.fused, [0]), (plain, models.generic, [0])]
    on_two_ranks(tmp_path, [(split_context, *case) for case in cases])
