"""Run by test_ranks.py on two ranks: plans each case in turn, and writes down what came of it."""

import json
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import yaml

import mla_dispatch as md
from tests.launching import ROOT

SPEC = md.ModelSpec(num_heads=4, index_heads=4, topk=16, softmax_scale=0.1)


def edited_matrix(path, auto="bf16", attend_formats=None):
    """Stands in for another GPU: what 'auto' means there, and which formats its kernels read."""
    matrix = yaml.safe_load((ROOT / "capability_matrix.yaml").read_text())
    matrix["cache_formats"]["auto"] = auto
    if attend_formats:
        matrix["kernels"]["attend"][-1]["takes"] = {"cache_format": attend_formats}
    path.write_text(yaml.safe_dump(matrix))
    return {"matrix": path}


def outcome(**options):
    try:
        plan = md.plan(**{"spec": SPEC, "device": "cpu", "max_context": 256, "group": dist.group.WORLD} | options)
    except md.MLADispatchError as error:
        return {"error": type(error).__name__, "message": str(error)}
    return {"format": plan.cache_format, "cudagraph": plan.cudagraph, "explained": plan.explain()}


def main(folder):
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    rank = dist.get_rank()
    wants_fp8 = edited_matrix(folder / f"fp8-{rank}.yaml", auto="fp8_ds_mla")
    reads_bf16 = edited_matrix(folder / f"bf16-{rank}.yaml", attend_formats=["bf16"])
    cases = {
        "alike": ({}, {}),
        "auto differs": ({}, wants_fp8),
        "one is explicit": ({"kv_cache_dtype": "bf16"}, wants_fp8),
        "spellings": ({"kv_cache_dtype": "FP8"}, {"kv_cache_dtype": torch.float8_e4m3fn}),
        "only bf16 is shared": (reads_bf16, wants_fp8),
        "nothing is shared": (reads_bf16, {"kv_cache_dtype": "fp8"}),
        "formats differ": ({"kv_cache_dtype": "bf16"}, {"kv_cache_dtype": "fp8"}),
        "pages differ": ({}, {"page_size": 16}),
        "no kernel": ({}, {"backends": {"attend": "flashmla"}}),
        "bad backend": ({}, {"disable": ["nonsense"]}),
        "bad device": ({}, {"device": "nonsense"}),
        "bad spec": ({}, {"spec": None}),
        "both fail": ({"score_bytes": 0}, {"kv_cache_dtype": "fp8_e5m2"}),
    }
    results = {name: outcome(**options[rank]) for name, options in cases.items()}

    probe = md.runtime.planner.probe_without
    with mock.patch("mla_dispatch.runtime.planner.probe_without", side_effect=[probe, OSError("no driver")][rank]):
        results["probing fails"] = outcome()
    for name, capturable in {"one captures": rank == 0, "both capture": True}.items():
        with mock.patch("mla_dispatch.matrix.decision.Decision.cudagraph", capturable):
            results[name] = outcome()
    results["subgroup"] = outcome(group=dist.new_group([1]))
    results["not a group"] = outcome(group="world")
    with torch.inference_mode():
        results["afterwards"] = outcome()
    (folder / f"{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
