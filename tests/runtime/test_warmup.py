import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import mla_dispatch as md
from mla_dispatch.facts import OPS
from mla_dispatch.matrix.names import VENDORS
from mla_dispatch.ops.glue import Glue
from mla_dispatch.runtime import executor
from tests.conformance import data
from tests.conformance.rules import BASE, Shape
from tests.runtime.steps import make_plan

COMPILER_CACHES = ("TRITON_CACHE_DIR", "DG_JIT_CACHE_DIR", "SGLANG_DG_CACHE_DIR", "MLA_DISPATCH_HOME")
DISABLED = {"everything": (), "ours": VENDORS, "triton": (*VENDORS, "cuda"), "torch": (*VENDORS, "cuda", "triton")}


@pytest.mark.gpu
@pytest.mark.parametrize("using", DISABLED)
def test_after_warmup_nothing_compiles_and_nothing_syncs(using, tmp_path):
    caches = {"SWEEP_CACHES": str(tmp_path), **{name: str(tmp_path / name) for name in COMPILER_CACHES}}
    command = [sys.executable, "-m", "tests.runtime.sweep", *DISABLED[using]]
    run = subprocess.run(
        command, env=os.environ | caches, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    report = json.loads(run.stdout.splitlines()[-1])
    print(report)
    assert report["late"] == []
    assert report["warm"] or using == "torch", "the sweep does not see the compilers' caches"


def test_warmup_reaches_every_kind_of_call_and_no_real_cache(monkeypatch):
    pytest.importorskip("triton")
    calls = {op: [] for op in OPS}

    def recorder(kernel, binding):
        def record(args):
            if binding.problem.traits.strided_pages:
                calls[op].append(args)
            if op == "scores":
                return torch.zeros(len(args.q), 64, device=binding.device)
            return None, None

        op = kernel.partition(".")[2]
        return record

    plan, shape = make_plan(max_tokens=20, backends=dict.fromkeys(OPS, "triton")), Shape(strided=True)
    cache = data.poisoned_cache(plan, shape, 3)
    monkeypatch.setattr(executor, "bind", recorder)
    monkeypatch.setattr(executor, "glue_for", lambda *_: Glue())
    for traits, bound in plan._executors.items():
        plan._executors[traits] = executor.Executor(bound.decision, plan.device, plan._workspace, 1 << 20)
    plan.warmup(max_next_n=3)

    counts = {1, 2, 3, 4, 5, 8, 9, 16, 17, 20}
    assert {(len(call.q), call.want_lse) for call in calls["attend"]} == {(n, lse) for n in counts for lse in (0, 1)}
    assert {call.slots.dtype for call in calls["write"]} == {torch.int32, torch.int64}
    kinds = {(call.batch.next_n, call.q.dtype) for call in calls["scores"]}
    assert kinds == {(next_n, dtype) for next_n in range(4) for dtype in (torch.bfloat16, data.E4M3)}
    assert {kv.stride() for kv in (call.kv for call in calls["attend"])} == {cache.kv.stride()}
    assert all(kv.data_ptr() != cache.kv.data_ptr() for kv in (call.kv for call in calls["attend"]))


def test_max_next_n_must_be_positive():
    with pytest.raises(md.MLADispatchError, match="max_next_n"):
        make_plan(BASE).warmup(max_next_n=0)
