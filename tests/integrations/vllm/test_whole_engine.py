"""The whole engine, on vLLM's CPU worker, as tools/compare_vllm.py runs it. Stock vLLM has no sparse MLA there."""

import json
import multiprocessing
import os
import sys
from pathlib import Path

import torch

from tests.integrations.vllm import engine as vllm_engine
from tests.integrations.vllm import models
from tests.tools.test_compare_vllm import tool

LONGEST = 50
OPTIONS = {
    "worker_cls": "vllm.v1.worker.cpu_worker.CPUWorker",
    "enforce_eager": True,
    "async_scheduling": False,
    "compilation_config": {"custom_ops": ["none"]},
    "max_num_batched_tokens": 128,
    "kv_cache_memory_bytes": 1 << 24,
}


def score(folder, side, options):
    from vllm.model_executor.layers import utils

    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_CI_ENV": "1"}
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    utils.dispatch_cpu_unquantized_gemm = lambda layer, **_: setattr(layer, "cpu_linear", torch.nn.functional.linear)
    sys.path.insert(0, str(Path(__file__).parents[3] / "tools"))
    import vllm_side

    vllm_side.MIXED_PROMPTS = (17, 40, 50)
    job = {"options": OPTIONS | options | {"model": str(folder)}, "random": True, "small": False, "longest": LONGEST}
    (folder / "result.json").write_text(json.dumps(vllm_side.score(vllm_side.start(side, "score", job), LONGEST)))


def run(folder, side, **options):
    (folder / "config.json").write_text(json.dumps(models.V32 | {"first_k_dense_replace": 9, "intermediate_size": 64}))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([vllm_engine.__name__])
    engine = context.Process(target=score, args=(folder, side, options), daemon=True)
    engine.start()
    engine.join(600)
    assert engine.exitcode == 0
    return json.loads((folder / "result.json").read_text())


def test_preempted_requests_decode_what_a_prompt_would_score_and_a_wrong_selection_would_show(tmp_path):
    tight, halved = run(tmp_path, "plugin", num_gpu_blocks_override=5), run(tmp_path, "control")
    assert tight["preemptions"] > 0
    wrong = tool.distance(tight["prompts"][str(LONGEST)], halved["prompts"][str(LONGEST)])
    assert tool.distance(*tight["decoded"]) < 0.02 < wrong / 2
