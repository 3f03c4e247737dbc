"""Compares the installed vLLM with and without the plugin: logprobs and, with --speed on one GPU, times.

    python tools/compare_vllm.py deepseek-v3.2 --heads 16 --speed

A preset has one rank's attention at its real widths, dense MLPs and random weights. Any other model is a checkpoint,
or with --random-weights a folder that holds a config.json. The exit status is 1 unless the logprobs agree.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

NOISE_MARGIN = 2  # how much farther from stock the plugin may be than stock's eager run is
CONTROL_MARGIN = 2  # how far beyond that limit a wrong selection must be, for the comparison to prove anything

COMMON = {
    "dtype": "bfloat16",
    "vocab_size": 4096,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
    "max_position_embeddings": 163840,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000},
    "first_k_dense_replace": 99,
    "num_nextn_predict_layers": 1,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0),
}
WIDTHS = ("hidden_size", "intermediate_size", "q_lora_rank", "qk_nope_head_dim", "v_head_dim", "index_n_heads")
PRESETS = {
    "deepseek-v3.2": ("DeepseekV32ForCausalLM", "deepseek_v32", (7168, 2304, 1536, 128, 128, 64)),
    "glm-5": ("GlmMoeDsaForCausalLM", "glm_moe_dsa", (6144, 1536, 2048, 192, 256, 32)),
    "hy4": ("HYV4ForCausalLM", "hy_v4", (2816, 864, 1536, 192, 256, 32)),
}

Results = dict[str, Any]


def preset_config(name: str, heads: int, layers: int) -> dict[str, Any]:
    architecture, model_type, widths = PRESETS[name]
    config = COMMON | dict(zip(WIDTHS, widths, strict=True))
    config |= {"architectures": [architecture], "model_type": model_type, "num_hidden_layers": layers}
    config |= {"num_attention_heads": heads, "num_key_value_heads": heads, "mlp_layer_types": ["dense"] * layers}
    return config | {"layer_types": ["deepseek_sparse_attention"] * layers}


def distance(first: list[float], second: list[float]) -> float:
    return statistics.fmean(abs(a - b) for a, b in zip(first, second, strict=True))


def judge(results: Results) -> tuple[Table, bool]:
    """Greedy tokens prove little, since stock differs from itself. So every side scores the same text."""
    stock, table, agreed = results["stock"], Table("mean |logprob difference|", "plugin", "noise", "control", ""), True
    gaps = {
        length: [distance(scores, results[side]["prompts"][length]) for side in ("plugin", "eager", "control")]
        for length, scores in stock["prompts"].items()
    }
    longest = max(gaps, key=int)
    least_noise = min(
        noise for length, (_, noise, _) in gaps.items() if int(length) > stock["topk"] or length == longest
    )
    for length, (plugin, noise, control) in gaps.items():
        limit = NOISE_MARGIN * max(noise, least_noise)  # stock may repeat itself exactly where nothing is left out
        blind = length == longest and not control > CONTROL_MARGIN * limit
        verdict = "DIFFERS" if not plugin <= limit else "PROVES NOTHING" if blind else "agrees"
        table.add_row(f"prompt of {length}, from stock", *(f"{gap:.4f}" for gap in (plugin, noise, control)), verdict)
        agreed &= verdict == "agrees"
    plugin, noise = (distance(*results[side]["decoded"]) for side in ("plugin", "stock"))
    same = plugin <= NOISE_MARGIN * max(noise, least_noise)
    label = f"decode from its own prefill, {results['plugin']['preemptions']} preemptions"
    table.add_row(label, f"{plugin:.4f}", f"{noise:.4f}", "", "agrees" if same else "DIFFERS")
    return table, agreed and same


def speeds(results: Results) -> Table:
    table, ours = Table("ms", "stock", "plugin", "speed"), results["plugin"]["ms"]
    ratios = {cell: stock / ours[cell] for cell, stock in results["stock"]["ms"].items()}
    for cell, ratio in ratios.items():
        table.add_row(cell, f"{ratio * ours[cell]:.3f}", f"{ours[cell]:.3f}", f"{ratio:.2f}x")
    for phase in ("decode", "prefill"):
        if some := [ratio for cell, ratio in ratios.items() if cell.startswith(phase)]:
            table.add_row(f"{phase}: mean, worst", "", "", f"{statistics.geometric_mean(some):.2f}x, {min(some):.2f}x")
    return table


def run_side(side: str, task: str, job: dict[str, Any], args: argparse.Namespace) -> Results:
    """An engine gets a process of its own, since vLLM loads its plugins once."""
    environment = os.environ | {"MLA_DISPATCH_VLLM": str(int(side == "plugin")), "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    if args.route_as:
        environment |= {"MLA_DISPATCH_ROUTE_AS": args.route_as, "MLA_DISPATCH_DISABLE": "deepgemm,flashmla"}
    result, log = (args.out / f"{task}-{side}.{kind}" for kind in ("json", "log"))
    command = [sys.executable, str(Path(__file__).with_name("vllm_side.py")), side, task, json.dumps(job), str(result)]
    with log.open("w") as output:
        if subprocess.run(command, env=environment, stdout=output, stderr=subprocess.STDOUT, check=False).returncode:
            raise SystemExit(f"the {side} engine failed; see {log}")
    return json.loads(result.read_text())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help=f"{', '.join(PRESETS)}, or what `vllm serve` takes")
    parser.add_argument("--heads", type=int, default=16, help="of a preset")
    parser.add_argument("--layers", type=int, default=3, help="of a preset")
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--kv-cache-dtype", default="fp8")
    parser.add_argument("--options", type=json.loads, default={}, help="more arguments of vllm.LLM, as JSON")
    parser.add_argument("--longest", type=int, default=131000, help="tokens; longer prompts are left out")
    parser.add_argument("--route-as", help="run the plugin with that card's kernels, and no DeepGEMM or FlashMLA")
    parser.add_argument("--speed", action="store_true")
    parser.add_argument("--out", type=Path, help="for each engine's log and results (default: a temporary folder)")
    args = parser.parse_args()
    args.out = args.out or Path(tempfile.mkdtemp(prefix="compare-vllm-"))
    args.out.mkdir(parents=True, exist_ok=True)

    model, small = args.model, args.model in PRESETS
    if small:
        (args.out / "config.json").write_text(json.dumps(preset_config(model, args.heads, args.layers)))
        model = str(args.out)
    options = {"model": model, "kv_cache_dtype": args.kv_cache_dtype} | args.options
    job = {"options": options, "random": small or args.random_weights, "small": small, "longest": args.longest}
    sides, console = ("stock", "plugin", "eager", "control"), Console(markup=False)
    with ThreadPoolExecutor(len(sides) if small else 1) as engines:
        scores = engines.map(lambda side: run_side(side, "score", job, args), sides)
        table, agreed = judge(dict(zip(sides, scores, strict=True)))
    console.print(table)
    if args.speed:
        console.print(speeds({side: run_side(side, "time", job, args) for side in sides[:2]}))
    console.print(f"Logs and results are in {args.out}")
    return 0 if agreed else 1


if __name__ == "__main__":
    sys.exit(main())
