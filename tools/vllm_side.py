"""One engine of compare_vllm.py: `vllm_side.py SIDE score|time JOB RESULT.json`."""

import json
import os
import random
import statistics
import sys
import time
import zlib
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from vllm import LLM, SamplingParams
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.sampling_params import RequestOutputKind
from vllm.transformers_utils.config import get_config

SCORED_PROMPTS, SCORED_TOKENS = (1000, 3000, 20000), 1000
MIXED_PROMPTS = (17, 64, 65, 700, 2047, 2049, 5000, 9000)
TIMED_PROMPTS = (512, 2048, 8192, 32768, 131000)
TIMED_DECODES = ((1, 8192), (8, 32768), (64, 8192), (64, 32768))
ROOM = 1500  # new tokens: a request decodes on while the others' prompts are read
SIZES = {
    "score": {"max_num_seqs": 32, "max_num_batched_tokens": 4096},
    "time": {"max_num_seqs": 64, "max_num_batched_tokens": 8192},
}
SHARE_OF_THE_GPU = {"gpu_memory_utilization": 0.04, "kv_cache_memory_bytes": 1 << 30}


@register_model_loader("scaled_random")
class ScaledRandomLoader(DummyModelLoader):
    """vLLM's dummy weights are so small that attention is uniform, and no selection would be wrong."""

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        for name, weight in model.named_parameters():
            if not weight.is_floating_point() or name.endswith("bias"):
                weight.data.zero_()
            elif weight.dim() < 2:
                weight.data.fill_(1)
            else:
                generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
                values = torch.randn(weight.shape, generator=generator, device=weight.device)
                weight.data.copy_(values if "embed" in name else values * weight.shape[-1] ** -0.5)


def prompt(llm: LLM, length: int, seed: int) -> dict[str, list[int]]:
    return {"prompt_token_ids": random.Random(seed).choices(range(2, llm.model_config.get_vocab_size()), k=length)}


def greedy(tokens: int, **options: Any) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **options)


def logprobs_of(llm: LLM, tokens: list[int], last: int) -> list[float]:
    (output,) = llm.generate([{"prompt_token_ids": tokens}], greedy(1, prompt_logprobs=0), use_tqdm=False)
    return [step[token].logprob for token, step in zip(tokens[1:], output.prompt_logprobs[1:], strict=True)][-last:]


def score(llm: LLM, longest: int) -> dict[str, Any]:
    lengths = sorted({min(length, longest) for length in SCORED_PROMPTS})
    prompts = {n: logprobs_of(llm, prompt(llm, n, n)["prompt_token_ids"], SCORED_TOKENS) for n in lengths}
    # Prompts beside decodes, in a batch that shrinks through the graphs' sizes. Then the same texts as prompts.
    mixed = [prompt(llm, min(length, longest), seed) for seed, length in enumerate(MIXED_PROMPTS)]
    sampling = [greedy(min(40 + 8 * number, longest - 1), logprobs=0) for number in range(len(mixed))]
    decoded, reread = [], []
    for output in llm.generate(mixed, sampling, use_tqdm=False):
        (new,) = output.outputs
        decoded += [step[token].logprob for token, step in zip(new.token_ids, new.logprobs, strict=True)]
        reread += logprobs_of(llm, [*output.prompt_token_ids, *new.token_ids], len(new.token_ids))
    preemptions = sum(metric.value for metric in llm.get_metrics() if metric.name == "vllm:num_preemptions")
    topk = llm.model_config.hf_text_config.index_topk
    return {"prompts": prompts, "decoded": [decoded, reread], "preemptions": preemptions, "topk": topk}


def prefill_ms(llm: LLM, length: int) -> float:
    times = []
    for seed in range(6):
        tokens, start = prompt(llm, length, length + seed), time.perf_counter()
        llm.generate([tokens], greedy(1), use_tqdm=False)
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[1:])


def decode_ms(llm: LLM, requests: int, context: int) -> float:
    """The GPU's time for a step's graphs. With few layers, the time on the clock is the host's."""
    engine, replay, started, spans = llm.llm_engine, torch.cuda.CUDAGraph.replay, set(), []
    names = [f"{requests}x{context}-{number}" for number in range(requests)]
    for seed, name in enumerate(names):
        engine.add_request(name, prompt(llm, context, seed), greedy(ROOM, output_kind=RequestOutputKind.DELTA))
    while len(started) < requests:
        started.update(output.request_id for output in engine.step())

    def timed(graph: torch.cuda.CUDAGraph) -> None:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(1_000_000)  # so that the launch is not timed
        start.record()
        replay(graph)
        end.record()
        spans[-1].append((start, end))

    with mock.patch.object(torch.cuda.CUDAGraph, "replay", timed):
        for _ in range(30):
            spans.append([])
            engine.step()
    torch.cuda.synchronize()
    engine.abort_request(names)
    while engine.has_unfinished_requests():
        engine.step()
    if not all(spans[10:]):
        raise SystemExit("decode steps ran without CUDA graphs, so there is nothing to time")
    return statistics.median(sum(start.elapsed_time(end) for start, end in step) for step in spans[10:])


def measure(llm: LLM, longest: int) -> dict[str, Any]:
    times = {f"prefill {length}": prefill_ms(llm, length) for length in TIMED_PROMPTS if length <= longest}
    return {"ms": times | {f"decode {n}x{c}": decode_ms(llm, n, c) for n, c in TIMED_DECODES if c <= longest}}


def start(side: str, task: str, job: dict[str, Any]) -> LLM:
    longest = min(job["longest"], max(SCORED_PROMPTS)) if task == "score" else job["longest"]
    options = SIZES[task] | {"skip_tokenizer_init": True, "disable_log_stats": task == "time"}
    options |= {"max_model_len": longest + min(longest, ROOM)} | (
        {"load_format": "scaled_random"} if job["random"] else {}
    )
    options |= (SHARE_OF_THE_GPU if job["small"] and task == "score" else {}) | job["options"]
    if side in ("eager", "control"):
        options["enforce_eager"] = True
    if side == "control":
        config = get_config(options["model"], options.get("trust_remote_code", False))
        halved = {"index_topk": config.get_text_config().index_topk // 2}
        options["hf_overrides"] = halved if config.get_text_config() is config else {"text_config": halved}
    llm = LLM(**options)
    backend = llm.llm_engine.vllm_config.attention_config.backend
    if side == "plugin" and (backend is None or backend.name != "CUSTOM"):
        raise SystemExit("the plugin left this model to vLLM, or is not installed beside it")
    return llm


if __name__ == "__main__":
    side, task, job, result = sys.argv[1], sys.argv[2], json.loads(sys.argv[3]), Path(sys.argv[4])
    work = score if task == "score" else measure
    result.write_text(json.dumps(work(start(side, task, job), job["longest"])))
    sys.stdout.flush()
    os._exit(0)  # vLLM's shutdown fails under a torch older than the one that it pins
