"""Measures prefill time, decode time and memory of a transformers model, stock and patched, on one GPU.

The model has the released attention shapes, random weights, a few layers and a small MLP and vocabulary.
docs/transformers.md gives the method and the results.
"""

import argparse
import gc
import json
import statistics
import time
from pathlib import Path

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from mla_dispatch.integrations.transformers import patch, unpatch

YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 40.0,
    "original_max_position_embeddings": 4096,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
CONFIGS = {
    "deepseek-v3.2": (transformers.DeepseekV32Config, {"rope_parameters": YARN}),
    "glm-5": (transformers.GlmMoeDsaConfig, {}),
}
SIDES = ("stock", "stock-chunked", "patched", "patched-eager")
VOCABULARY = 4096
WARM_STEPS = 4
# cuDNN's attention may build a plan for each new length, which stock would pay for at every decode step.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def build(name: str, layers: int, mlp_width: int, device: str) -> torch.nn.Module:
    config_class, extra = CONFIGS[name]
    config = config_class(
        num_hidden_layers=layers,
        first_k_dense_replace=layers,
        intermediate_size=mlp_width,
        vocab_size=VOCABULARY,
        **extra,
    )
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def clock() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def cache_bytes(cache: transformers.Cache) -> int:
    holders = [getattr(layer, "pages", layer) for layer in cache.layers]
    tensors = [value for holder in holders for value in vars(holder).values() if isinstance(value, torch.Tensor)]
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


@torch.no_grad()
def measure(model: torch.nn.Module, batch: int, context: int, piece: int, steps: int) -> dict[str, float]:
    """A prefill, `piece` tokens to a call, then greedy decoding with the arguments that `generate` passes."""
    prompt = torch.randint(VOCABULARY, (batch, context), device=model.device)
    mask = torch.ones(batch, context + WARM_STEPS + steps, dtype=torch.long, device=model.device)
    cache = transformers.DynamicCache(config=model.config)

    def advance(tokens: torch.Tensor) -> torch.Tensor:
        seen = mask[:, : cache.get_seq_length() + tokens.shape[1]]
        return model(tokens, attention_mask=seen, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)

    torch.cuda.reset_peak_memory_stats()
    start = clock()
    for tokens in prompt.split(piece, dim=1):
        token = advance(tokens)
    prefill = clock() - start
    times = []
    with sdpa_kernel(WITHOUT_CUDNN):
        for _ in range(WARM_STEPS + steps):
            start = clock()
            token = advance(token)
            times.append(clock() - start)
    return {
        "prefill_ms": 1e3 * prefill,
        "decode_ms": 1e3 * statistics.median(times[WARM_STEPS:]),
        "peak_mib": torch.cuda.max_memory_allocated() / 2**20,
        "cache_mib": cache_bytes(cache) / 2**20,
    }


def best_of(model: torch.nn.Module, context: int, piece: int, args: argparse.Namespace) -> dict[str, float] | None:
    """None if it does not fit."""
    gc.collect()
    torch.cuda.empty_cache()
    runs = []
    try:
        while len(runs) < args.repeats and sum(run["prefill_ms"] for run in runs) < 1e3 * args.repeat_seconds:
            runs.append(measure(model, args.batch, context, piece, args.steps))
    except torch.OutOfMemoryError:
        return None
    return {key: round(min(run[key] for run in runs), 3) for key in runs[0]}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--model", choices=CONFIGS, default="deepseek-v3.2", help="whose attention shapes to use")
    add("--sides", nargs="+", choices=SIDES, default=["stock", "patched"], help="runs")
    add("--contexts", nargs="+", type=int, default=[4096, 8192, 16384, 32768, 131072], help="prompt lengths")
    add("--kv-cache-dtype", default="fp8", help="of the patched model")
    add("--layers", type=int, default=4, help="decoder layers")
    add("--mlp-width", type=int, default=2048, help="of each layer's dense MLP")
    add("--batch", type=int, default=1, help="sequences")
    add("--chunk", type=int, default=1024, help="prompt tokens in each call of stock-chunked")
    add("--steps", type=int, default=24, help="timed decode steps")
    add("--repeats", type=int, default=3, help="runs of each case, of which the best counts")
    add("--repeat-seconds", type=float, default=2.0, help="stop repeating a case whose prefills have taken this long")
    add("--output", type=Path, help="a file to append the JSON lines to")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    if not torch.cuda.is_available():
        raise SystemExit("this measurement needs a CUDA GPU")
    model = build(args.model, args.layers, args.mlp_width, "cuda")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    for side in args.sides:
        unpatch(model)
        if side.startswith("patched"):
            patch(model, args.kv_cache_dtype, cuda_graphs=side == "patched")
        measure(model, args.batch, 2560, 2560, 1)  # loads the kernels
        for context in args.contexts:
            figures = best_of(model, context, args.chunk if side == "stock-chunked" else context, args)
            case = {"version": 1, "model": args.model, "side": side, "batch": args.batch, "context": context}
            line = json.dumps({**case, **(figures or {"out_of_memory": True})})
            print(line, flush=True)
            if args.output:
                with args.output.open("a") as file:
                    print(line, file=file)


if __name__ == "__main__":
    main()
