import json
import os

import pytest
import torch

import mla_dispatch as md
from mla_dispatch.cli import COMMANDS, main
from mla_dispatch.cli import doctor as command
from mla_dispatch.facts import OPS
from mla_dispatch.matrix.loading import default_path
from mla_dispatch.model_config import PRESETS
from mla_dispatch.runtime.tuning import save_tuning

SMALL = {**PRESETS["glm-5"], "num_attention_heads": 16, "index_topk": 64}
NO_VENDORS = ("--disable", "flashmla,flashinfer,deepgemm")
DECISION_KEYS = ("cache_format", "cudagraph", "ops", "batch_routes", "rejected")

# Loaded by the child of --verify: each torch kernel fails in a way of its own.
SABOTAGE = """
import os, time
from mla_dispatch.backends import torch_ops

def crash(*arguments):
    os.write(2, b"device-side assert")
    os.abort()

torch_ops.write = lambda binding: crash
torch_ops.scores = lambda binding: lambda *arguments: time.sleep(600)
torch_ops.top_k = lambda binding: lambda args: args.out.zero_()
torch_ops.attend = lambda binding: lambda *arguments: {}["undefined symbol"]
"""


@pytest.fixture
def model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SMALL))
    return tmp_path / "config.json"


def save(path, document):
    path.write_text(json.dumps(document))
    return path


def backends(report, op):
    return [band["backend"] for band in report["ops"][op]]


def test_reports_the_decision_that_plan_makes(doctor, model, device):
    report = doctor("--json", "--model", model, "--tp", 2, "--kv-cache-dtype", "FP8")
    plan = md.plan(md.ModelSpec.from_config(model, 2), "FP8", device=device)
    assert (report["version"], report["ok"], report["cache_format"]) == (1, True, "fp8_ds_mla")
    assert (report["ops"], report["cudagraph"]) == (plan._decision.to_dict()["ops"], plan.cudagraph)
    assert md.Environment.from_json(json.dumps(report)) == md.probe()


def test_the_text_names_every_choice_and_reason(doctor):
    report, text = doctor("--arch", "sm120", "--json"), doctor("--arch", "sm120", "--verbose")
    for entry in report["rejected"]:
        assert entry["reason"] in text
        assert (entry["fix"] or "") in text
    assert all(band["rule"] in text for bands in report["ops"].values() for band in bands)
    assert "'auto' is fp8_ds_mla on SM120" in text
    assert "ran on this architecture" not in text


@pytest.mark.parametrize("sm", [80, 86, 89, 120, 121, 130])
def test_triton_alone_serves_every_gpu(doctor, sm):
    report = doctor("--arch", f"sm{sm}", "--disable", "cuda", *NO_VENDORS, "--json", "--strict")
    assert all(set(backends(report, op)) == {"triton"} for op in OPS)
    assert report["cudagraph"]
    if sm == 130:
        assert {band["checked"] for op in OPS for band in report["ops"][op]} == {"unchecked"}


def test_exit_codes(doctor):
    doctor("--device", "cpu")
    assert "--strict needs a GPU" in doctor("--device", "cpu", "--strict", status=1)
    without_kernels = ("--arch", "sm90", "--disable", "triton,cuda", *NO_VENDORS)
    assert "torch indexer" in doctor(*without_kernels)
    assert "no kernel can run scores" in doctor(*without_kernels, "--strict", status=1)
    assert not doctor("--arch", "sm120", "--backend", "attend=flashmla", "--json", status=1)["ok"]
    assert "no kernel can run scores" in doctor("--device", "cpu", "--index-cache-dtype", "fp4", status=1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--tp", 3], "do not divide"),
        (["--kv-cache-dtype", "fp8_e5m2"], "e5m2"),
        (["--arch", "blackwell"], "--arch must be"),
        (["--arch", "sm90", "--verify"], "cannot go with"),
        (["--env", "missing.json"], "cannot read missing.json"),
        (["--backend", "triton"], "OP=NAME"),
        (["--disable", "tritan"], "unknown backend"),
    ],
)
def test_bad_input_gets_one_line(doctor, arguments, cause):
    [line] = doctor(*arguments, status=2).splitlines()
    assert cause in line


def test_a_models_caveats_are_in_the_report(doctor, model):
    [warning] = doctor("--model", save(model, {**SMALL, "index_kpool": 3}), "--device", "cpu", "--json")["warnings"]
    assert "index_kpool" in warning


def test_help_lists_every_command(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--help"])
    assert {*COMMANDS} <= {*capsys.readouterr().out.split()}


def test_what_a_library_prints_stays_out_of_the_json(doctor, monkeypatch):
    def noisy(*arguments, probe=command.probe_without):
        print("INFO from Python")
        os.write(1, b"INFO from C\n")
        return probe(*arguments)

    monkeypatch.setattr(command, "probe_without", noisy)
    assert doctor("--json")["ok"]


def test_a_report_reproduces_elsewhere(doctor, model, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("MLA_DISPATCH_DISABLE", "cuda")
        options = ("--kv-cache-dtype", "fp8", "--page-size", 16, "--deterministic", "--backend", "write=torch")
        report = doctor("--arch", "sm100", "--model", model, "--tp", 2, *options, "--json")
    model.unlink()
    file = save(tmp_path / "report.json", report)
    assert doctor("--env", file, "--json") == report
    assert doctor("--env", file, "--tp", 4, "--json")["question"]["spec"]["num_heads"] == 4
    bare = doctor("--env", save(tmp_path / "bare.json", report["environment"]), "--json")
    assert (bare["environment"], bare["question"]["model"]) == (report["environment"], "deepseek-v3.2")
    assert "upgrade" in doctor("--env", save(file, {**report, "version": 2}), status=2)
    assert "question.spec" in doctor("--env", save(file, {**report, "question": {"model": "m"}}), status=2)


def test_a_report_carries_its_verdicts_and_tuning(doctor, tmp_path):
    report = doctor("--arch", "sm90", "--disable", "cuda", *NO_VENDORS, "--json")
    failure = {"rule": report["ops"]["top_k"][0]["rule"], "module": "triton", "passed": False, "detail": "hung"}
    report["environment"]["verdicts"] = [failure]
    report["tuning"] = {"attend": [[4, "torch-attend"]]}
    replayed = doctor("--env", save(tmp_path / "report.json", report), "--json")
    assert (backends(replayed, "top_k"), backends(replayed, "attend")) == (["torch"], ["torch", "triton"])
    assert set(backends(doctor("--env", tmp_path / "report.json", "--tp", 2, "--json"), "attend")) == {"triton"}


def test_stored_tuning_reaches_plan_and_doctor(doctor, model, device):
    spec = md.ModelSpec.from_config(model)
    problem = md.plan(spec, device=device)._decision.problem
    save_tuning(md.probe(device), problem, {"attend": [(None, "torch-attend")]})
    assert "tuned" in md.plan(spec, device=device).explain()
    assert doctor("--model", model, "--json")["ops"]["attend"][0]["tuned"]


def test_a_report_from_another_matrix_says_so(doctor, tmp_path):
    matrix = tmp_path / "matrix.yaml"
    matrix.write_text(default_path().read_text().replace("torch-write", "own-write"))
    file = save(tmp_path / "report.json", doctor("--matrix", matrix, "--json"))
    assert "another capability matrix" in doctor("--env", file)
    assert "another capability matrix" not in doctor("--env", file, "--matrix", matrix)


def test_verify_finds_each_kind_of_failure_and_plan_honours_it(doctor, model, tmp_path, monkeypatch):
    spec, arguments = md.ModelSpec.from_config(model), ("--model", model, "--device", "cpu", "--json")
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE)
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        report = doctor(*arguments, "--verify", "--timeout", 4, status=1)
    details = {outcome["op"]: outcome["detail"] for outcome in report["verify"] if outcome["passed"] is False}
    assert "(Aborted): device-side assert" in details["write"]
    assert "no answer in 4 s" in details["scores"]
    assert "wrong values" in details["top_k"]
    assert details["attend"] == "KeyError: 'undefined symbol'"

    later = doctor(*arguments, status=1)
    assert [later[key] for key in DECISION_KEYS] == [report[key] for key in DECISION_KEYS]
    with pytest.raises(md.MLADispatchError, match="undefined symbol"):
        md.plan(spec, device="cpu")

    assert [outcome["passed"] for outcome in doctor(*arguments, "--verify")["verify"]] == [True] * 4
    assert md.plan(spec, device="cpu").device == torch.device("cpu")
    assert doctor(*arguments[:-1]).count("verified here") == 4
    assert doctor(*arguments[:-1], "--tp", 2).count("verified here") == 3


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["fp8", "bf16"])
def test_every_candidate_on_this_gpu_verifies(doctor, dtype):
    report = doctor("--verify", "--tp", 2, "--kv-cache-dtype", dtype, "--json")
    verified = {outcome["rule"] for outcome in report["verify"] if outcome["passed"]}
    assert verified >= {band["rule"] for bands in report["ops"].values() for band in bands}
