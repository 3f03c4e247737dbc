"""One engine of compare_sglang.py. The model is in the scheduler's process, so a request's id says what to do there."""

import itertools
import json
import statistics
import tempfile
import time
from functools import partial
from importlib import import_module
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

import numpy as np
import torch
from comparison import (
    MIXED_PROMPTS,
    SCORED_PROMPTS,
    SCORED_TOKENS,
    TIMED_DECODES,
    Job,
    keys_reversed,
    randomize,
    spoil_selection,
    timed_replays,
)
from sglang.srt.entrypoints import engine
from sglang.srt.managers import scheduler
from sglang.srt.model_loader import loader
from sglang.srt.plugins.hook_registry import HookRegistry

ROOM = 256  # new tokens
SCORING = {"max_running_requests": 8, "chunked_prefill_size": 4096, "disable_radix_cache": True}
TIMING = {"max_running_requests": 64, "chunked_prefill_size": 8192, "sleep_on_idle": True}
FLASHMLA_HEADS = 64
AGAIN, SPOIL, TIME = "again", "spoil", "time"

# What SGLang's models read from a config and a preset lacks. A draft layer always has experts.
EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 8, "moe_intermediate_size": 128, "n_group": 1, "topk_group": 1}
ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "routed_scaling_factor": 1.0}
YARN = {"rope_type": "yarn", "rope_theta": 10000, "factor": 16.0, "original_max_position_embeddings": 65536}
MORE_CONFIG = {
    "deepseek_v4": {"num_key_value_heads": 1, "scoring_func": "sqrtsoftplus", "rope_parameters": YARN},
    "glm5_next_text": {"index_kpool_compress": True, "index_kpool_always_select_tail": True},
}


def fill_weights(model: torch.nn.Module) -> None:
    randomize(model.named_parameters())
    for layer in model.modules():  # V4 pads a rank's few heads for FlashMLA only if there are several ranks
        if hasattr(layer, "_kernel_num_heads") and len(layer.attn_sink) < FLASHMLA_HEADS:
            sink = torch.nn.functional.pad(layer.attn_sink.data, (0, FLASHMLA_HEADS - len(layer.attn_sink)))
            layer._kernel_num_heads = lambda tokens: FLASHMLA_HEADS
            layer._local_attn_sink = lambda heads, sink=sink: sink[:heads]


def run_scheduler(steps: Path, *arguments: Any, **options: Any) -> None:
    run_batch, spoiled = scheduler.Scheduler.run_batch, list[bool]()

    def step(self: Any, batch: Any, *arguments: Any, **options: Any) -> Any:
        order = batch.reqs[0].rid if batch.reqs else ""
        if order.startswith(SPOIL) and not spoiled:
            spoil_selection(self.tp_worker.model_runner.model)
            spoiled.append(True)
        if order.startswith(AGAIN) and self.model_config.hf_config.model_type == "deepseek_v4":
            with keys_reversed(import_module("sglang.kernels.ops.attention.flash_mla_interface")):
                return run_batch(self, batch, *arguments, **options)
        if not (order.startswith(TIME) and batch.forward_mode.is_decode()):
            return run_batch(self, batch, *arguments, **options)
        with timed_replays() as spans:
            result = run_batch(self, batch, *arguments, **options)
        torch.cuda.synchronize()
        with steps.open("a") as record:
            print(json.dumps([len(batch.reqs), sum(start.elapsed_time(end) for start, end in spans)]), file=record)
        return result

    scheduler.Scheduler.run_batch = step
    loader.initialize_dummy_weights = fill_weights
    scheduler.run_scheduler_process(*arguments, **options)


def completed(preset: dict[str, Any]) -> dict[str, Any]:
    config = EXPERTS | ROUTING | preset | MORE_CONFIG.get(preset["model_type"], {})
    if config["model_type"] != "glm5_next_text":
        return config
    whole = {"architectures": ["Glm5NextForConditionalGeneration"], "model_type": "glm5_next", "dtype": config["dtype"]}
    del config["architectures"]
    return whole | {"text_config": config, "vision_config": {"swiglu_limit": 10.0}, "language_only": True}


def engine_options(job: Job, folder: Path) -> dict[str, Any]:
    longest = job.longest if job.timed else min(job.longest, max(SCORED_PROMPTS))
    options: dict[str, Any] = {"model_path": job.model, "skip_tokenizer_init": True, "log_level": "info"}
    options |= {"kv_cache_dtype": {"fp8": "fp8_e4m3"}.get(job.kv_cache_dtype, job.kv_cache_dtype)}
    options |= {"context_length": longest + ROOM} | (TIMING if job.timed else SCORING)
    if job.random:
        options["load_format"] = "dummy"
    if job.small:
        preset = json.loads(Path(job.model, "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(completed(preset)))
        options |= {"model_path": str(folder), "enable_multimodal": False}
        if not job.timed:
            options["swa_full_tokens_ratio"] = 1.0  # a share of so small a pool would hold no prompt
    if job.small or job.timed:
        held = [(2, longest), *(cell for cell in TIMED_DECODES if job.timed and cell[1] <= longest)]
        options["max_total_tokens"] = max(requests * (context + 2 * ROOM) for requests, context in held)
    return options | job.options


class Engine:
    def __init__(self, job: Job) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._steps, self._numbers, self.longest = Path(self._folder.name, "steps"), itertools.count(), job.longest
        engine.Engine.run_scheduler_process_func = staticmethod(partial(run_scheduler, self._steps))
        self.engine = engine.Engine(**engine_options(job, Path(self._folder.name)))
        Finalize(None, self.engine.shutdown, exitpriority=0)  # or this process would wait for the scheduler's
        self.config = self.engine.tokenizer_manager.model_config
        if job.plugin and not HookRegistry._patched:
            raise SystemExit("SGLang did not load the plugin; install mla-dispatch beside it, and check SGLANG_PLUGINS")

    def score(self) -> dict[str, Any]:
        """Leaves the model spoiled."""
        texts = {n: self._text(n) for n in sorted({min(length, self.longest) for length in SCORED_PROMPTS})}
        results: dict[str, Any] = {"prompts": {n: self._logprobs([text])[0] for n, text in texts.items()}}
        results["again"] = dict(zip(texts, self._logprobs(list(texts.values()), order=AGAIN), strict=True))
        results |= self._decode_and_reread()
        results["control"] = {n: self._logprobs([text], order=SPOIL)[0] for n, text in texts.items()}
        return results | {"topk": self.config.hf_text_config.index_topk}

    def prefill_ms(self, length: int) -> float:
        text, start = self._text(length), time.perf_counter()
        self._generate([text], [1])
        return 1e3 * (time.perf_counter() - start)

    def decode_ms(self, requests: int, context: int) -> float:
        """The GPU's time for a step's graphs. With few layers, the time on the clock is the host's."""
        texts = [self._text(context, seed=(1, request)) for request in range(requests)]  # cells share cached prefixes
        self._steps.write_text("")
        self._generate(texts, [40] * requests, TIME)
        steps = map(json.loads, self._steps.read_text().splitlines())
        times = [ms for size, ms in steps if size == requests]
        if not times or not all(times):
            raise SystemExit(f"no step decoded {requests} requests in a CUDA graph, so there is nothing to time")
        return statistics.median(times)

    def _text(self, length: int, seed: tuple[int, int] | None = None) -> list[int]:
        generator = np.random.default_rng(seed or (0, next(self._numbers)))
        return generator.integers(2, self.config.vocab_size, length).tolist()

    def _generate(self, texts: list[list[int]], tokens: list[int], order: str = "", **options: Any) -> list[Any]:
        greedy = [{"temperature": 0, "max_new_tokens": count, "ignore_eos": True} for count in tokens]
        names = [f"{order}-{next(self._numbers)}" for _ in texts]
        outputs = self.engine.generate(input_ids=texts, sampling_params=greedy, rid=names, **options)
        return [output["meta_info"] for output in outputs]

    def _logprobs(self, texts: list[list[int]], last: int = SCORED_TOKENS, order: str = "") -> list[list[float]]:
        starts = [max(len(text) - last - 1, 0) for text in texts]
        outputs = self._generate(texts, [1] * len(texts), order, return_logprob=True, logprob_start_len=starts)
        return [[logprob for logprob, *_ in output["input_token_logprobs"][1:]] for output in outputs]

    def _decode_and_reread(self) -> dict[str, Any]:
        """A batch that shrinks through the graphs' sizes. Then the same texts as prompts."""
        texts = [self._text(min(length, self.longest)) for length in MIXED_PROMPTS]
        outputs = self._generate(texts, [40 + 8 * number for number in range(len(texts))], return_logprob=True)
        decoded, reread = [], []
        for text, output in zip(texts, outputs, strict=True):
            logprobs, tokens, _ = zip(*output["output_token_logprobs"], strict=True)
            decoded += logprobs
            reread += self._logprobs([[*text, *tokens]], len(tokens))[0]
        return {"decoded": (decoded, reread), "preemptions": sum(output["num_retractions"] for output in outputs)}
