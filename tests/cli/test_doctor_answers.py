"""What a deployer types, and what the doctor tells them."""

import json
import sys

import pytest
import torch
from huggingface_hub import constants

from mla_dispatch.cli.doctor.verify import _jobs
from mla_dispatch.matrix.options import Options
from mla_dispatch.model_config import PRESETS
from mla_dispatch.probing import libraries
from mla_dispatch.runtime.planner import Request, decide_request
from mla_dispatch.spec import ModelSpec
from tests.cli.test_doctor import NO_VENDORS, backends, save
from tests.environments.test_advice import machine
from tests.release.frozen import read

ESCAPE = "\x1b]0;owned\x07\x9b2J\r"


@pytest.fixture
def recorded(tmp_path):
    return lambda *arguments: save(tmp_path / "machine.json", machine(*arguments).model_dump(mode="json"))


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    folder, commit = tmp_path / "models--a-lab--a-model", "0" * 40
    (folder / "snapshots" / commit).mkdir(parents=True)
    (folder / "refs").mkdir()
    (folder / "refs" / "main").write_text(commit)
    save(folder / "snapshots" / commit / "config.json", PRESETS["glm-5"])


@pytest.mark.usefixtures("hub_cache")
def test_a_model_id_is_read_through_the_hub_and_offline_says_so(doctor):
    question = doctor("--model", "a-lab/a-model", "--json")["question"]
    assert (question["model"], question["spec"]["index_heads"]) == ("a-lab/a-model", 32)
    [line] = doctor("--model", "a-lab/another", status=2).splitlines()
    assert "a-lab/another" in line
    assert "offline" in line
    assert "cannot read configs/glm.json" in doctor("--model", "configs/glm.json", status=2)


@pytest.mark.parametrize(
    ("text", "count"), [("128k", 131072), ("128K", 131072), ("1M", 1 << 20), ("1.5k", 1536), ("131,072", 131072)]
)
def test_counts_as_people_type_them(doctor, text, count):
    assert doctor("--max-context", text, "--json")["question"]["max_context"] == count


@pytest.mark.parametrize("text", ["0", "0k", "1.5", "1,5k", "k", "1G", "1e6", "9" * 5000], ids=lambda text: text[:9])
def test_what_is_no_count_is_refused(doctor, text):
    assert "such as 4096, 128k or 1M" in doctor("--max-context", text, status=2)


def test_a_gpu_is_supposed_by_its_name(doctor):
    gpu = doctor("--arch", "NVIDIA GeForce RTX 4090", "--json")["environment"]["gpu"]
    assert (gpu["name"], gpu["sm"]) == ("supposed RTX 4090", 89)


def test_a_cpu_install_is_supposed_to_have_what_a_cuda_torch_brings(doctor, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(libraries, "locate", lambda module: None)
    report = doctor("--arch", "H100", "--json")
    assert (backends(report, "write"), backends(report, "top_k"), report["cudagraph"]) == (["triton"], ["cuda"], True)
    assert "supposed, as a CUDA build of torch brings it" in doctor("--arch", "H100")
    assert backends(doctor("--arch", "H100", "--disable", "cuda", "--json"), "top_k") == ["triton"]


def test_one_screen_leaves_out_other_cards_and_slower_kernels(doctor, recorded):
    file = recorded("flashinfer-0.6.13", 120)
    brief, verbose = doctor("--env", file), doctor("--env", file, "--verbose")
    assert len(brief.splitlines()) <= 48
    assert "does not take kv_scale_format" in brief
    for routine in ("deepgemm-sm90", "torch-attend", "ranks below", "this GPU is SM120"):
        assert routine not in brief
        assert routine in verbose
        assert routine in json.dumps(doctor("--env", file, "--json"))


def test_only_an_install_that_would_change_a_kernel_is_advised(doctor, recorded):
    def advice(sm, *options):
        text = doctor("--env", recorded("no-vendors", sm), "--kv-cache-dtype", "fp8", *options)
        assert ("triton-candidate-scores" in text) == ("--verbose" in options)
        return [line.split("  # ")[0].strip() for line in text.splitlines() if "pip install" in line]

    assert advice(90, "--tp", 8) == []
    assert len(advice(90, "--tp", 8, "--verbose")) == 2
    assert advice(120) == ["pip install sgl-deep-gemm==0.1.5.post3", 'pip install "flashinfer-python>=0.7.6"']


def test_a_gpu_that_is_too_old_is_told_so(doctor):
    assert "SM75 is older" in doctor("--arch", "T4", *NO_VENDORS, "--json")["warnings"][0]


def test_attention_on_torch_is_warned_of(doctor):
    warnings = doctor("--arch", "sm89", "--disable", "cuda,triton", *NO_VENDORS, "--json")["warnings"]
    assert [warning for warning in warnings if warning.startswith("attend falls back to torch")]


def test_flashinfers_rounding_is_named_with_a_way_out_that_works(doctor, recorded):
    file = recorded("flashinfer-0.7.8", 120)
    report = doctor("--env", file, "--json")
    assert backends(report, "attend") == ["flashinfer"]
    [warning] = report["warnings"]
    assert all(words in warning for words in ("8%", "e4m3", "--backend attend=cuda"))
    assert doctor("--env", file, "--backend", "attend=cuda", "--json")["warnings"] == []
    [advice] = (line for line in doctor("--env", recorded("no-vendors", 120)).splitlines() if "8% off" in line)
    assert "pip install" in advice
    assert "flashinfer" in advice


@pytest.mark.parametrize("dtype", ["bf16", "fp8"])
def test_an_fp8_cache_is_advised_only_to_those_who_lack_one(doctor, recorded, dtype):
    report = doctor("--env", recorded("no-vendors", 80), "--kv-cache-dtype", dtype, "--memory", "1G", "--json")
    [warning] = report["warnings"]
    assert ("lower --max-context" in warning, "FP8" in warning) == (True, dtype == "bf16")


def test_an_engine_on_the_path_silences_install_hints(doctor, tmp_path, monkeypatch):
    (tmp_path / "sglang-1.0.1.dist-info").mkdir()
    (tmp_path / "sglang-1.0.1.dist-info/METADATA").write_text("Name: sglang\nVersion: 1.0.1\n")
    monkeypatch.syspath_prepend(tmp_path)
    text = doctor("--arch", "sm120")
    assert "1.0.1 pins its libraries" in text
    assert "pip install" not in text


def test_verify_gives_top_k_one_long_row():
    decision = decide_request(Request(ModelSpec(16, 64, 2048, 0.1), Options()), machine("no-vendors", 120))
    [job] = (job for job in _jobs(decision, torch.device("cuda", 0)) if job.candidate.rule.id == "cuda-top-k")
    assert max(call.context for call in job.calls if call.tokens == 1) >= 1 << 16


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import ctypes; ctypes.string_at(0)", "Segmentation fault"),
        ("import time; time.sleep(600)", "no answer in 2 s"),
    ],
    ids=["crash", "hang"],
)
def test_a_library_that_dies_on_import_is_named_with_the_way_to_disable_it(
    doctor, tmp_path, monkeypatch, source, cause
):
    (tmp_path / "flashinfer").mkdir()
    (tmp_path / "flashinfer/__init__.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "flashinfer", raising=False)
    report = doctor("--arch", "sm120", "--disable", "flashmla,deepgemm", "--import-timeout", 2, "--json")
    found = {library["backend"]: library for library in report["environment"]["libraries"]}
    assert (found["flashinfer"]["status"], found["triton"]["status"]) == ("broken", "ok")
    assert cause in found["flashinfer"]["error"]
    file = save(tmp_path / "report.json", report)
    assert "First set MLA_DISPATCH_DISABLE=flashinfer" in doctor("--env", file)
    assert "flashinfer does not survive its import" in doctor("--env", file, "--strict", status=1)


def test_control_characters_reach_the_terminal_as_text(doctor, tmp_path):
    report = read("report.json")
    report["environment"]["gpu"]["name"] = report["question"]["model"] = report["vllm"] = ESCAPE
    report["environment"]["notes"] = [ESCAPE]
    report["environment"]["verdicts"][0]["detail"] = ESCAPE
    printed = [
        doctor("--env", save(tmp_path / "report.json", report)),
        doctor("--model", save(tmp_path / f"{ESCAPE}.json", PRESETS["glm-5"])),
        doctor("--model", save(tmp_path / "config.json", {"model_type": ESCAPE}), status=2),
        *(doctor(option, tmp_path / ESCAPE, status=2) for option in ("--model", "--env", "--matrix")),
        doctor(ESCAPE, status=2),
    ]
    for text in printed:
        assert "\\x1b]0;owned" in text
        assert text.replace("\n", "").isprintable()


def test_a_report_with_more_keys_is_read_and_they_are_named(doctor, tmp_path):
    report = read("report.json")
    plain = doctor("--env", save(tmp_path / "report.json", report), "--json")
    environment = report["environment"]
    parts = [
        environment,
        environment["gpu"],
        environment["toolchain"],
        environment["libraries"][0],
        environment["verdicts"][0],
    ]
    for part in (report, report["question"], report["question"]["spec"], *parts):
        part["novelty"] = 1
    replayed = doctor("--env", save(tmp_path / "report.json", report), "--json")
    assert replayed | {"warnings": []} == plain | {"warnings": []}
    assert "environment.gpu.novelty" in "".join(replayed["warnings"])
