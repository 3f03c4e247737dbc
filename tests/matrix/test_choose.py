from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mla_dispatch import ModelSpec
from mla_dispatch.errors import ConfigError
from mla_dispatch.matrix.choose import decide
from mla_dispatch.matrix.explain import explain
from mla_dispatch.matrix.loading import load_matrix
from mla_dispatch.matrix.options import Options
from mla_dispatch.probing.environment import Environment, Gpu, Library, Toolchain, Verdict
from mla_dispatch.problem import CacheTraits, Problem

MATRIX = load_matrix(Path(__file__).with_name("small_matrix.yaml"))
TRITON = Library(backend="triton", module="triton", status="ok", distribution="triton", version="3.6.0")
CUDA = Library(
    backend="cuda",
    module="cuda.bindings",
    status="ok",
    distribution="cuda-bindings",
    version="13.2.0",
    symbols={"launch": ("grid", "block", "stream")},
    features=("sm90",),
)


def changed(record, **fields):
    return record.model_copy(update=fields)


def machine(sm=90, libraries=(TRITON, CUDA), verdicts=(), **toolchain):
    return Environment(
        gpu=Gpu(name="GPU", sm=sm, sm_count=100, shared_memory=101376) if sm else None,
        toolchain=Toolchain(**{"torch": "2.11.0+cu130", "torch_cuda": "13.0", "nvcc": "13.0"} | toolchain),
        libraries=libraries,
        verdicts=verdicts,
    )


def decided(environment=None, options=None, heads=16, matrix=MATRIX, **problem):
    problem = Problem(ModelSpec(heads, 64, 2048, 0.1), **{"cache_format": "fp8_ds_mla"} | problem)
    return decide(matrix, environment or machine(), problem, options or Options())


def bands(decision, route="attend"):
    return [(band.rule.id, band.max_tokens) for band in decision.routes[route]]


def rejection(decision, rule):
    (entry,) = (entry for entry in decision.rejected if entry.rule == rule)
    return entry


@pytest.mark.parametrize(
    ("problem", "expected"),
    [
        ({}, [("narrow", 128), ("wide", None)]),
        ({"max_tokens": 128}, [("narrow", None)]),
        ({"max_tokens": 129}, [("narrow", 128), ("wide", None)]),
        ({"heads": 64}, [("narrow", 8), ("wide", None)]),
        ({"heads": 8, "max_tokens": 2048}, [("narrow", 1024), ("slow-attend", None)]),
        # A kernel may have a second place in the list.
        ({"deterministic": True}, [("slow-attend", 8), ("wide", None)]),
    ],
)
def test_token_conditions_split_a_plan_into_bands(problem, expected):
    assert bands(decided(**problem)) == expected


@settings(max_examples=60, deadline=None)
@given(st.sampled_from([8, 16, 64]), st.integers(1, 1100), st.booleans())
def test_every_token_count_gets_the_rule_that_the_file_describes(heads, max_tokens, deterministic):
    routed = bands(decided(heads=heads, max_tokens=max_tokens, deterministic=deterministic))
    for tokens in range(1, max_tokens + 1):
        wide, narrow = heads % 16 == 0 and tokens >= 9, not deterministic and tokens <= 1024
        wide_wins = wide and (heads >= 64 or tokens >= 129 or not narrow)
        expected = "wide" if wide_wins else "narrow" if narrow else "slow-attend"
        assert next(rule for rule, most in routed if most is None or tokens <= most) == expected


def test_the_order_of_the_file_decides_even_for_the_last_resort():
    lists = MATRIX.architectures["sm90"]
    matrix = changed(MATRIX, architectures={"sm90": lists | {"attend": lists["attend"][::-1]}})
    assert bands(decided(matrix=matrix)) == [("slow-attend", None)]


def test_scores_are_routed_for_each_kind_of_batch_and_only_decode_decides_graphs():
    decision = decided()
    assert bands(decision, "scores") == bands(decision, "scores.speculative") == [("paged-scores", None)]
    assert bands(decision, "scores.ragged") == [("slow-scores", None)]
    assert decision.cudagraph
    assert not decided(machine(libraries=())).cudagraph


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"max_tokens": 8}, "needs tokens at least 9 (got 8)"),
        ({"max_tokens": 64}, "could run, but is the fastest only with num_heads at least 64 (got 16)"),
        (
            {"heads": 8, "cache_format": "bf16"},
            "needs num_heads a multiple of 16 (got 8); needs cache_format fp8_ds_mla (got bf16)",
        ),
        ({"environment": machine(120)}, "runs on SM90, and this GPU is SM120"),
        ({"environment": machine(None, (TRITON,))}, "needs a CUDA GPU, and the device is the CPU"),
        ({"environment": machine(torch_cuda="12.8")}, "needs torch built for CUDA 12.9 or newer (got 12.8)"),
        ({"environment": machine(nvcc=None)}, "compiles its kernels with nvcc 12.8 or newer (found none)"),
        ({"options": Options(disabled={"cuda": "disable="})}, "disabled by disable="),
    ],
)
def test_a_rule_that_is_passed_over_gets_its_true_reasons(arguments, reason):
    assert rejection(decided(**arguments), "wide").reason == reason


def test_a_feature_that_a_kernel_does_not_declare_passes_it_over():
    decision = decided(deterministic=True)
    assert (
        rejection(decision, "narrow").reason == "lacks the feature deterministic (the same inputs give the same bits)"
    )
    assert decided(traits=CacheTraits(strided_pages=True)).unserved == ("write", "scores", "attend")


def test_a_batch_invariant_plan_has_one_kernel_for_every_call():
    def invariant(rule, **fields):
        return changed(rule, features=("deterministic", "batch_invariant"), **fields)

    kernels = {op: tuple(map(invariant, rules)) for op, rules in MATRIX.kernels.items()}
    partial = decided(matrix=changed(MATRIX, kernels=kernels), batch_invariant=True)
    assert bands(partial, "scores") == bands(partial, "scores.ragged") == [("slow-scores", None)]
    assert bands(partial) == [("slow-attend", None)]
    assert "batch_invariant needs one kernel for all" in rejection(partial, "wide").reason

    matrix = changed(MATRIX, kernels=kernels | {"attend": tuple(invariant(r, when={}) for r in kernels["attend"])})
    options = Options(tuning={"attend": [(4, "wide"), (None, "narrow")]})
    for heads, rule in ((16, "narrow"), (64, "wide")):
        for max_tokens in (8, 4096):
            decision = decided(None, options, heads, matrix, batch_invariant=True, max_tokens=max_tokens)
            assert bands(decision) == [(rule, None)]


def test_a_saved_tuning_finds_a_kernel_by_its_former_id():
    assert bands(decided(heads=64, options=Options(tuning={"attend": [(None, "slender")]}))) == [("narrow", None)]


def test_versions_are_compared_as_versions():
    assert ("wide", None) in bands(decided(machine(torch_cuda="12.10")))


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"status": "absent"}, "cuda is not installed"),
        ({"status": "broken", "error": "undefined symbol"}, "cuda-bindings 13.2.0 is broken: undefined symbol"),
        ({"symbols": {}}, "cuda-bindings 13.2.0 has no launch (added in 13.0)"),
        ({"symbols": {"launch": ("grid",)}}, "launch of cuda-bindings 13.2.0 does not take stream (added in 13.0)"),
        ({"features": ()}, "this build of cuda-bindings 13.2.0 lacks sm90 (added in 13.0)"),
    ],
)
def test_a_library_is_judged_by_what_it_offers(fields, reason):
    entry = rejection(decided(machine(libraries=(TRITON, changed(CUDA, **fields)))), "wide")
    assert entry.reason == reason
    assert entry.fix == ("pip install cuda-bindings" if fields == {"status": "absent"} else None)


def test_no_install_is_advised_where_it_could_not_help():
    assert rejection(decided(machine(120, (TRITON, changed(CUDA, status="absent")))), "wide").fix is None


@pytest.mark.parametrize("flaw", [{"status": "broken", "error": "x"}, {"symbols": {}}, {"version": "13.1.0"}])
def test_a_good_copy_is_used_beside_a_bad_one(flaw):
    copies = (changed(CUDA, **flaw), changed(CUDA, module="engine.cuda"))
    assert decided(machine(libraries=(TRITON, *copies))).routes["attend"][-1].candidate.module == "engine.cuda"


def test_a_failed_verdict_rules_out_only_the_copy_that_failed():
    verdicts = (Verdict(rule="wide", module="cuda.bindings", passed=False, detail="hung"),)
    assert rejection(decided(machine(verdicts=verdicts)), "wide").reason == "failed when it was run here: hung"
    decision = decided(machine(libraries=(CUDA, changed(CUDA, module="engine.cuda")), verdicts=verdicts))
    assert decision.routes["attend"][-1].candidate.module == "engine.cuda"


@pytest.mark.parametrize(
    ("copy", "torch", "bad"),
    [
        ({"version": "13.1.0"}, "2.11.0+cu130", True),
        ({"version": "13.1.0+cu130", "distribution": "CUDA_Bindings"}, "2.11.0a0+git1234", True),
        ({"version": "13.1.0"}, "2.12.0", False),
        ({"version": "13.1.1"}, "2.11.0", False),
        ({"version": "nightly"}, "2.11.0", False),
        ({"version": "13.1.0", "distribution": "a-fork"}, "2.11.0", False),
    ],
)
def test_a_known_bad_build_is_matched_on_every_field(copy, torch, bad):
    decision = decided(machine(libraries=(TRITON, changed(CUDA, **copy)), torch=torch))
    fixes = [entry.fix for entry in decision.rejected if "known-bad build: fails its first call" in entry.reason]
    assert fixes == ["pip install cuda-bindings==13.2.0"] * bad


def test_a_build_that_is_bad_on_another_gpu_is_used():
    matrix = changed(MATRIX, known_bad=(changed(MATRIX.known_bad[0], sm=(100,)),))
    assert ("wide", None) in bands(decided(machine(libraries=(changed(CUDA, version="13.1.0"),)), matrix=matrix))


def test_tuning_overrides_the_order_but_never_a_condition():
    decision = decided(options=Options(tuning={"attend": [(32, "wide"), (None, "narrow")]}))
    assert bands(decision) == [("narrow", 8), ("wide", 32), ("narrow", None)]
    assert [band.tuned for band in decision.routes["attend"]] == [False, True, True]
    decision = decided(options=Options(tuning={"attend": [(None, "narrow")]}))
    assert rejection(decision, "wide").reason == "could run, but tuning on this GPU chose narrow"


@pytest.mark.parametrize(
    "options",
    [
        Options(tuning={"attend": [(None, "since-removed")]}, disabled={"cuda": "disable="}),
        Options(tuning={"attend": [(None, "wide")]}, disabled={"cuda": "disable="}),
        Options(tuning={"attend": [(None, "wide")]}, forced={"attend": "triton"}),
    ],
)
def test_tuning_for_a_rule_that_cannot_run_is_ignored(options):
    assert bands(decided(options=options)) == [("narrow", None)]


def test_a_forced_backend_is_used_even_where_it_is_slower():
    assert bands(decided(options=Options(forced={"attend": "triton"}))) == [("narrow", None)]
    assert bands(decided(options=Options(forced={"attend": "torch"}))) == [("slow-attend", None)]


@pytest.mark.parametrize(
    ("op", "backend", "rule", "demand"),
    [
        ("attend", "cuda", "wide", "tokens at least 9 (got 8)"),
        ("scores", "triton", "paged-scores", "batch decode or speculative (got ragged)"),
    ],
)
def test_a_forced_backend_must_cover_the_whole_plan(op, backend, rule, demand):
    decision = decided(options=Options(forced={op: backend}))
    assert decision.unserved == (op,)
    assert f"{rule}: does not cover the whole plan: needs {demand}" in decision.reasons(op)


def test_forcing_a_backend_that_has_no_rule_for_the_op_says_so():
    decision = decided(options=Options(forced={"write": "flashmla"}))
    assert "flashmla has no kernel for write; torch has" in decision.reasons("write")


def test_strict_forbids_the_last_resort_on_a_gpu_only():
    decision = decided(options=Options(strict=True))
    assert decision.unserved == ("write", "scores", "top_k")
    assert "strict=True" in rejection(decision, "slow-write").reason
    assert decided(machine(None), Options(strict=True)).unserved == ()


@pytest.mark.parametrize(("features", "forced"), [((), True), (("interpreter",), False), (("interpreter",), True)])
def test_triton_runs_on_the_cpu_only_when_interpreted_and_forced(features, forced):
    options = Options(forced={"attend": "triton"} if forced else {})
    decision = decided(machine(None, (changed(TRITON, features=features),)), options)
    assert (bands(decision) == [("narrow", None)]) == (bool(features) and forced)
    assert not decision.cudagraph


def test_a_portable_rule_stops_at_its_oldest_gpu():
    assert rejection(decided(machine(75)), "narrow").reason == "runs on SM120, SM90, SM80+, and this GPU is SM75"


def test_the_text_and_the_json_tell_the_same_story():
    decision = decided(machine(120, (changed(TRITON, status="absent"),)))
    assert "attend, any tokens: torch, rule slow-attend (unchecked)" in explain(decision)
    assert explain(decision).endswith("For more candidates:\n  pip install triton")
    described = decided().to_dict()
    assert [(band["backend"], band["max_tokens"]) for band in described["ops"]["attend"]] == [
        ("triton", 128),
        ("cuda", None),
    ]
    assert [entry["rule"] for entry in described["rejected"]] == ["slow-attend"]


def test_options_take_names_as_people_type_them(monkeypatch):
    monkeypatch.setenv("MLA_DISPATCH_DISABLE", " Triton, deepgemm,")
    options = Options.from_arguments({"attend": "CUDA"}, "flashmla")
    assert options.forced == {"attend": "cuda"}
    assert set(options.disabled) == {"flashmla", "triton", "deepgemm"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backends": {"atend": "triton"}}, "unknown op 'atend'"),
        ({"backends": {"attend": "cutlass"}}, "unknown backend 'cutlass'"),
        ({"backends": "triton"}, "must be a dict"),
        ({"disable": ["flash"]}, "disable= names the unknown backend 'flash'"),
        ({"disable": True}, "disable must be a list"),
    ],
)
def test_bad_options_are_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        Options.from_arguments(**arguments)
