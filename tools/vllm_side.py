"""One engine of compare_vllm.py."""

import itertools
import os
import statistics
import sys
import time
from contextlib import nullcontext
from typing import Any
from unittest import mock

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
from vllm import LLM, SamplingParams
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.sampling_params import RequestOutputKind
from vllm.transformers_utils.config import get_config

ROOM = 1500  # new tokens: a request decodes on while the others' prompts are read
SCORING = {"max_num_seqs": 32, "max_num_batched_tokens": 4096}
TIMING = {"max_num_seqs": 64, "max_num_batched_tokens": 8192}
SHARE_OF_THE_GPU = {"gpu_memory_utilization": 0.04, "kv_cache_memory_bytes": 1 << 29}
FP8_TOKEN_BYTES, BF16_TOKEN_BYTES = 656 + 132, 1152 + 132  # in one layer


@register_model_loader("scaled_random")
class ScaledRandomLoader(DummyModelLoader):
    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        randomize(model.named_parameters())


def greedy(tokens: int, **options: Any) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **options)


def engine_options(job: Job) -> dict[str, Any]:
    longest = job.longest if job.timed else min(job.longest, max(SCORED_PROMPTS))
    options: dict[str, Any] = {"model": job.model, "kv_cache_dtype": job.kv_cache_dtype, "skip_tokenizer_init": True}
    options |= {"max_model_len": longest + min(longest, ROOM), "disable_log_stats": job.timed}
    options["language_model_only"] = True  # V4.1's vision part would need a tokenizer
    options |= (TIMING if job.timed else SCORING) | (SHARE_OF_THE_GPU if job.small or job.timed else {})
    if job.random:
        options["load_format"] = "scaled_random"
    if job.timed:
        layers = get_config(job.model, job.options.get("trust_remote_code", False)).get_text_config().num_hidden_layers
        tokens = max(requests * (min(context, longest) + ROOM) for requests, context in TIMED_DECODES)
        row = FP8_TOKEN_BYTES if job.kv_cache_dtype.startswith("fp8") else BF16_TOKEN_BYTES
        options["kv_cache_memory_bytes"] = tokens * layers * row
    return options | job.options


class Engine:
    def __init__(self, job: Job) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        self.llm, self.longest, self._seeds = LLM(**engine_options(job)), job.longest, itertools.count()
        self.config = self.llm.llm_engine.vllm_config
        if job.plugin and getattr(self.config.attention_config.backend, "name", None) != "CUSTOM":
            raise SystemExit("the plugin left this model to vLLM, or is not installed beside it")
        self._scheduler = self.llm.llm_engine.engine_core.engine_core.scheduler
        self._caches_are_full = job.timed and self._fill_caches()
        if job.timed:  # short prompts wait for this thread, and cores differ in speed, so both sides take the same one
            os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

    def score(self) -> dict[str, Any]:
        """Leaves the model spoiled."""
        texts = {n: self._text(n) for n in sorted({min(length, self.longest) for length in SCORED_PROMPTS})}
        results: dict[str, Any] = {"prompts": {n: self._logprobs([text])[0] for n, text in texts.items()}}
        windowed = sys.modules.get(f"vllm.models.{self.config.model_config.hf_config.model_type}.nvidia.flashmla")
        with keys_reversed(windowed) if windowed else nullcontext():
            results["again"] = dict(zip(texts, self._logprobs(list(texts.values())), strict=True))
        results["decoded"] = self._decode_and_reread()
        counts = [metric.value for metric in self.llm.get_metrics() if metric.name == "vllm:num_preemptions"]
        self.llm.apply_model(spoil_selection)
        results["control"] = {n: self._logprobs([text])[0] for n, text in texts.items()}
        return results | {"preemptions": sum(counts), "topk": self.config.model_config.hf_text_config.index_topk}

    def prefill_ms(self, length: int) -> float:
        text, start = self._text(length), time.perf_counter()
        self._generate([text], greedy(1))
        return 1e3 * (time.perf_counter() - start)

    def decode_ms(self, requests: int, context: int) -> float:
        """The GPU's time for a step's graphs. With few layers, the time on the clock is the host's."""
        engine, started = self.llm.llm_engine, set[str]()
        names, spans = [f"{requests}x{context}-{number}" for number in range(requests)], list[list[Any]]()
        for name in names:
            sampling = greedy(ROOM, output_kind=RequestOutputKind.DELTA)
            engine.add_request(name, {"prompt_token_ids": self._text(context)}, sampling)
        if self._caches_are_full:
            for request in self._scheduler.requests.values():  # as if a KV connector had brought the context
                request.num_computed_tokens = context - 1
        with mock.patch.object(self._scheduler, "needs_kv_cache_zeroing", False):
            while len(started) < requests:
                started.update(output.request_id for output in engine.step())
        for _ in range(30):
            with timed_replays() as replays:
                engine.step()
            spans.append(replays)
        engine.abort_request(names)
        while engine.has_unfinished_requests():
            engine.step()
        torch.cuda.synchronize()
        if not all(spans[10:]):
            raise SystemExit("decode steps ran without CUDA graphs, so there is nothing to time")
        return statistics.median(sum(start.elapsed_time(end) for start, end in step) for step in spans[10:])

    def _text(self, length: int) -> list[int]:
        vocabulary = self.config.model_config.get_vocab_size()
        return np.random.default_rng(next(self._seeds)).integers(2, vocabulary, length).tolist()

    def _generate(self, texts: list[list[int]], sampling: Any) -> list[Any]:
        return self.llm.generate([{"prompt_token_ids": text} for text in texts], sampling, use_tqdm=False)

    def _logprobs(self, texts: list[list[int]], last: int = SCORED_TOKENS) -> list[list[float]]:
        outputs = self._generate(texts, greedy(1, prompt_logprobs=0))
        return [_chosen(each.prompt_token_ids[1:][-last:], each.prompt_logprobs[1:][-last:]) for each in outputs]

    def _decode_and_reread(self) -> tuple[list[float], list[float]]:
        """Prompts beside decodes, in a batch that shrinks through the graphs' sizes. Then the same texts as prompts."""
        texts = [self._text(min(length, self.longest)) for length in MIXED_PROMPTS]
        sampling = [greedy(min(40 + 8 * number, self.longest - 1), logprobs=0) for number in range(len(texts))]
        self._generate([text[: len(text) // 2] for text in texts[1::2]], greedy(1))  # these will hit the prefix cache
        decoded, reread = [], []
        for text, output in zip(texts, self._generate(texts, sampling), strict=True):
            (new,) = output.outputs
            decoded += _chosen(new.token_ids, new.logprobs)
            reread += self._logprobs([[*text, *new.token_ids]], len(new.token_ids))[0]
        return decoded, reread

    def _fill_caches(self) -> bool:
        """Copies the first prompt's pages over all others, which spares reading millions of tokens before a decode."""
        length = min(self.longest, max(context for _, context in TIMED_DECODES))
        self.prefill_ms(length)
        if len(groups := self._scheduler.kv_cache_config.kv_cache_groups) > 1:  # these share their pages
            return False
        written = length // self.config.cache_config.block_size
        for name in groups[0].layer_names:
            pages = self.config.compilation_config.static_forward_context[name].kv_cache.data[1:]  # 0 is a spare
            for others in pages[written:].split(written):
                others.copy_(pages[: len(others)])
        return True


def _chosen(tokens: list[int], steps: list[dict[int, Any]]) -> list[float]:
    return [step[token].logprob for token, step in zip(tokens, steps, strict=True)]
