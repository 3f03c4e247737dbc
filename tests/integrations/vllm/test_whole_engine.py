"""The whole engine, on vLLM's CPU worker, as tools/compare_vllm.py runs it. Stock vLLM has no sparse MLA there."""

import json
import multiprocessing
import os

import torch

from tests.integrations.vllm import engine as vllm_engine
from tests.integrations.vllm import models
from tests.tools.test_comparison import tool

LONGEST = 50
OPTIONS = {
    "worker_cls": "vllm.v1.worker.cpu_worker.CPUWorker",
    "enforce_eager": True,
    "async_scheduling": False,
    "compilation_config": {"custom_ops": ["none"]},
    "max_num_batched_tokens": 128,
    "kv_cache_memory_bytes": 1 << 24,
}


def stand_in_for_the_cpu_build():
    import vllm_side
    from vllm.model_executor.layers import utils

    os.environ["VLLM_CPU_CI_ENV"] = "1"
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    utils.dispatch_cpu_unquantized_gemm = lambda layer, **_: setattr(layer, "cpu_linear", torch.nn.functional.linear)
    vllm_side.MIXED_PROMPTS = (17, 40, 50)


def test_preempted_requests_decode_what_a_prompt_would_score_and_a_wrong_selection_would_show(tmp_path, monkeypatch):
    model = models.V32 | {"first_k_dense_replace": 9, "intermediate_size": 64}
    (tmp_path / "config.json").write_text(json.dumps(model))
    monkeypatch.setattr(tool.Side, "start_method", "forkserver")
    multiprocessing.set_forkserver_preload([vllm_engine.__name__])
    side, options = tool.Side({}, tmp_path / "log"), OPTIONS | {"num_gpu_blocks_override": 5}
    side.run(stand_in_for_the_cpu_build)
    side.start("vllm_side", tool.Job(True, False, str(tmp_path), "fp8", options, LONGEST, random=True, small=False))
    tight = side.ask("score")
    side.close()
    assert tight["preemptions"] > 0
    wrong = tool.distance(tight["prompts"][LONGEST], tight["control"][LONGEST])
    assert tool.distance(*tight["decoded"]) < 0.02 < wrong / 2
