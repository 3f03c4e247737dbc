"""Two spawned ranks over gloo, with vLLM's own exchanges. Each test pays for two imports of vLLM, so it does much."""

import multiprocessing
from unittest import mock

from tests.integrations.vllm import engine as vllm_engine
from tests.integrations.vllm import models
from tests.integrations.vllm.checks import check_step, fill_caches

TWO = {"tensor_parallel_size": 2, "distributed_executor_backend": "mp", "kv_cache_dtype": "fp8"}


def on_two_ranks(folder, work, cases):
    spawn = multiprocessing.get_context("spawn")
    ranks = [spawn.Process(target=run_rank, args=(folder / "ranks", n, work, cases), daemon=True) for n in (0, 1)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(300)
    assert [rank.exitcode for rank in ranks] == [0, 0]


def run_rank(rendezvous, rank, work, cases):
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    vllm_engine.join_ranks(cases[0][0], rendezvous, rank)
    for case in cases:
        work(fill_caches(vllm_engine.Engine(*case).allocate_caches()))


def shard_prompts(engine):
    impl = engine.attention[0].impl
    for seq_lens, query_lens, shapes in [
        ([150, 70], [1, 4], [(5, 2)]),
        ([40], [40], [(20, 4)]),
        ([150, 90, 133, 8], [1, 1, 20, 8], [(2, 2), (14, 4)]),
    ]:
        with mock.patch.object(impl, "forward_mqa", wraps=impl.forward_mqa) as attend:
            check_step(engine, seq_lens, query_lens)
        queries = [call.args[0] for call in attend.call_args_list]
        assert [(q[0] if isinstance(q, tuple) else q).shape[:2] for q in queries] == shapes
    check_step(engine, [200, 45, 3], [1, 19, 3])


def test_long_prompts_are_dealt_out_by_token_and_decodes_stay_split_by_head(tmp_path):
    options = TWO | {"attention_config": {"sparse_mla_shard_q_min_tokens": 16}}
    cases = [(models.GLM, models.fused), (models.V32, models.generic), (models.HY4, models.hy4)]
    configs = [(vllm_engine.make_config(tmp_path, model, **options), layer) for model, layer in cases]
    on_two_ranks(tmp_path, shard_prompts, configs)


def split_context(engine):
    check_step(engine, [200, 1, 300, 0], [1, 1, 1, 0], 4)
    check_step(engine, [129, 20], [3, 3])
    check_step(engine, [150, 45, 5], [1, 20, 5])


def test_decode_context_parallelism(tmp_path):
    options = TWO | {
        "decode_context_parallel_size": 2,
        "speculative_config": {"method": "mtp", "num_speculative_tokens": 2},
    }
    cases = [(models.GLM, models.fused, 1), (models.V32, models.fused, 16), (models.V32, models.generic, 1)]
    configs = [
        (vllm_engine.make_config(tmp_path, model, cp_kv_cache_interleave_size=run, **options), layer)
        for model, layer, run in cases
    ]
    on_two_ranks(tmp_path, split_context, configs)
