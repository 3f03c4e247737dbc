"""Plan-time trials. The torch kernels stand in for the chosen ones, and fail on request."""

from dataclasses import replace

import pytest
import torch

import mla_dispatch as md
from mla_dispatch.errors import NoKernelError
from mla_dispatch.facts import OPS
from mla_dispatch.matrix.options import Options
from mla_dispatch.ops.binding import Binding
from mla_dispatch.probing.cards import suppose
from mla_dispatch.probing.environment import Library, Verdict
from mla_dispatch.probing.verdicts import load_verdicts
from mla_dispatch.problem import CacheTraits
from mla_dispatch.runtime import executor, trial
from mla_dispatch.runtime.executor import bind
from mla_dispatch.runtime.planner import Request, decide_request, require_served

SPEC = md.ModelSpec(num_heads=8, index_heads=32, topk=64, softmax_scale=0.1)
REQUEST = Request(SPEC, Options(), "fp8", max_tokens=8, max_context=256)
TRITON_ONLY = suppose(md.Environment(libraries=(Library(backend="triton", module="triton", status="ok"),)), 90)


@pytest.fixture(autouse=True)
def _fresh_process(monkeypatch, tmp_path):
    monkeypatch.setenv("MLA_DISPATCH_HOME", str(tmp_path))
    monkeypatch.setattr(trial, "_outcomes", {})


class StandIns:
    def __init__(self):
        self.errors, self.calls = {}, []

    def bind(self, decision, candidate, device, workspace):
        op = next(op for op in OPS if op in candidate.rule.kernel)
        kernel = bind(f"torch.{op}", Binding(decision.problem, device, None, None, workspace, False))

        def run(*arguments):
            self.calls.append(candidate.rule.id)
            torch.rand(1)
            if op in self.errors:
                raise self.errors[op]
            return kernel(*arguments)

        return run


@pytest.fixture
def kernels(monkeypatch):
    stand_ins = StandIns()
    monkeypatch.setattr(trial, "bind_candidate", stand_ins.bind)
    return stand_ins


def decide(request=REQUEST, environment=TRITON_ONLY):
    def decide_in(environment):
        return require_served(decide_request(request, environment))

    return trial.decide_by_trial(decide_in, environment, torch.device("cpu"), remember=True)


def backend_of(decision, op):
    return decision.routes[op][0].rule.backend


def test_each_chosen_kernel_is_called_once_per_process_and_shape(kernels):
    state = torch.get_rng_state()
    chosen = {band.rule.id for bands in decide().routes.values() for band in bands}
    assert sorted(kernels.calls) == sorted([*chosen, "triton-top-k"])  # which gets a long row too
    assert torch.equal(state, torch.get_rng_state())
    kernels.calls.clear()
    decide()
    assert kernels.calls == []
    decision = decide(replace(REQUEST, spec=replace(SPEC, num_heads=16)))
    assert kernels.calls == [decision.routes["attend"][0].rule.id]


def test_a_failure_is_passed_over_with_its_own_error(kernels):
    kernels.errors["scores"] = AssertionError("dim() == 2")
    decision = decide()
    assert (backend_of(decision, "scores"), backend_of(decision, "attend")) == ("torch", "triton")
    assert "AssertionError: dim() == 2" in decision.reasons("scores")
    assert not decision.cudagraph


def test_a_forced_backend_that_fails_raises(kernels):
    kernels.errors["attend"] = RuntimeError("undefined symbol")
    with pytest.raises(NoKernelError, match="undefined symbol"):
        decide(replace(REQUEST, options=Options(forced={"attend": "triton"})))


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("no room"), RuntimeError("CUDA_ERROR_OUT_OF_MEMORY")])
def test_running_out_of_memory_is_no_verdict(kernels, error):
    kernels.errors["attend"] = error
    assert backend_of(decide(), "attend") == "triton"
    assert [*load_verdicts(TRITON_ONLY)] == []
    kernels.errors["attend"] = RuntimeError("the real fault")
    assert backend_of(decide(), "attend") == "torch"


def test_the_doctor_sees_a_failure_and_the_next_process_tries_again(kernels):
    kernels.errors["attend"] = OSError("no space left on device")
    decide()
    probed = TRITON_ONLY.with_verdicts(*load_verdicts(TRITON_ONLY))
    assert backend_of(decide_request(REQUEST, probed), "attend") == "torch"
    kernels.errors.clear()
    trial._outcomes.clear()
    assert backend_of(decide(environment=probed), "attend") == "triton"
    assert [*load_verdicts(TRITON_ONLY)] == []


def test_a_kernel_that_kills_the_context_is_never_tried_again(kernels, monkeypatch):
    def dead(device):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    with monkeypatch.context() as patch:
        patch.setattr(trial, "synchronize", dead)
        with pytest.raises(NoKernelError, match=r"illegal memory access.*Start the process again"):
            decide()
    [culprit] = kernels.calls
    decide(environment=TRITON_ONLY.with_verdicts(*load_verdicts(TRITON_ONLY)))
    assert kernels.calls.count(culprit) == 1


def test_a_verdict_condemns_its_own_shape_and_no_other():
    def attend_after_failing(failed, asked):
        decision = decide_request(failed[0], TRITON_ONLY, failed[1])
        shape, rule = trial.shape_of("attend", decision.problem), decision.routes["attend"][0].rule.id
        environment = TRITON_ONLY.with_verdicts(Verdict(rule=rule, module="triton", passed=False, shape=shape))
        return backend_of(decide_request(asked[0], environment, asked[1]), "attend")

    plain, wrapped = (REQUEST, None), (REQUEST, CacheTraits(scales="arbitrary"))
    assert attend_after_failing(plain, (replace(REQUEST, max_context=4096, max_tokens=1), None)) == "torch"
    assert attend_after_failing(plain, wrapped) == "torch"
    assert attend_after_failing(wrapped, plain) == "triton"
    assert attend_after_failing(plain, (replace(REQUEST, kv_cache_dtype="bf16"), None)) == "triton"
    assert attend_after_failing(plain, (replace(REQUEST, spec=replace(SPEC, num_heads=64)), None)) == "triton"


@pytest.mark.gpu
def test_planning_on_a_gpu_replaces_a_kernel_that_fails(monkeypatch):
    def attend_is_broken(kernel, binding):
        if "attend" in kernel and not kernel.startswith("torch."):
            return lambda *arguments: 1 / 0
        return bind(kernel, binding)

    monkeypatch.setattr(executor, "bind", attend_is_broken)
    state = torch.cuda.get_rng_state()
    plan = md.plan(SPEC, "fp8", device="cuda", max_tokens=8, max_context=256)
    assert torch.equal(state, torch.cuda.get_rng_state())
    assert "ZeroDivisionError" in plan.explain()
    q = torch.ones(1, 8, 576, dtype=torch.bfloat16, device="cuda")
    slots = torch.zeros(1, 64, dtype=torch.int32, device="cuda")
    assert not plan.attend(plan.allocate_cache(1), q, slots).any()
