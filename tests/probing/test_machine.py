"""The GPU, driver and compiler probes. Stand-ins play the machines that one box cannot be."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pynvml
import pytest
import torch

import mla_dispatch as md
from mla_dispatch.matrix.names import BACKENDS
from mla_dispatch.probing import compilers, gpu, machine
from mla_dispatch.probing.cards import parse_architecture, suppose
from mla_dispatch.probing.driver import Driver, read_driver
from mla_dispatch.probing.environment import Library, Verdict

# As CUDA lists them. NVML has them in another order, and knows the last as an instance of its GPU 3.
CUDA_DEVICES = [
    ("RTX PRO 6000", 12, 188, 101376, "bbbb"),
    ("H100", 9, 132, 232448, "aaaa"),
    ("H100 slice", 9, 16, 232448, "cccc"),
]
NVML_HANDLES = {"GPU-aaaa": 0, "GPU-bbbb": 2, "MIG-cccc": "instance"}


def refuse(code):
    raise pynvml.NVMLError(code)


@pytest.fixture
def mixed_gpus(monkeypatch):
    def properties(index):
        name, major, sm_count, shared, uuid = CUDA_DEVICES[index]
        sizes = {"multi_processor_count": sm_count, "shared_memory_per_block_optin": shared, "total_memory": 1 << 30}
        return SimpleNamespace(name=name, major=major, minor=0, uuid=uuid, **sizes)

    cuda = {"is_available": True, "device_count": len(CUDA_DEVICES), "current_device": 1}
    for name, value in cuda.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    nvml = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "575.57.08",
        "nvmlSystemGetCudaDriverVersion": lambda: 12090,
        "nvmlDeviceGetCount": lambda: 4,
        "nvmlDeviceGetHandleByUUID": lambda uuid: (
            NVML_HANDLES[uuid] if uuid in NVML_HANDLES else refuse(pynvml.NVML_ERROR_NOT_FOUND)
        ),
        "nvmlDeviceGetIndex": lambda handle: handle,
        "nvmlDeviceGetMigMode": lambda handle: refuse(pynvml.NVML_ERROR_NOT_SUPPORTED),
        "nvmlDeviceGetDeviceHandleFromMigDeviceHandle": {"instance": 3}.get,
    }
    for name, function in nvml.items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.setattr(machine, "_driver", read_driver)
    gpu.read_gpu.cache_clear()
    yield
    gpu.read_gpu.cache_clear()


def tool(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho '{text}'\n")
    path.chmod(0o755)
    return path


@pytest.mark.usefixtures("mixed_gpus")
def test_the_named_device_is_probed_and_matched_by_uuid():
    found = [md.probe(device).gpu for device in ("cuda:0", "cuda", 2)]
    assert [(g.sm, g.sm_count, g.nvml_index, g.mig) for g in found] == [
        (120, 188, 2, False),
        (90, 132, 0, False),
        (90, 16, 3, True),
    ]
    environment = md.probe()
    assert environment.gpus == tuple(found)
    assert (environment.toolchain.driver, environment.toolchain.driver_cuda) == ("575.57.08", "12.9")


@pytest.mark.usefixtures("mixed_gpus")
def test_a_gpu_is_still_probed_when_nvml_fails(monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: refuse(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH))
    environment = md.probe("cuda:0")
    assert (environment.gpu.sm, environment.gpu.nvml_index, environment.toolchain.driver) == (120, None, None)


@pytest.mark.usefixtures("mixed_gpus")
@pytest.mark.parametrize(("device", "cause"), [("cuda:3", "3 GPU"), ("meta", "must be"), ("gpu", "must be")])
def test_a_wrong_device(device, cause):
    with pytest.raises(md.MLADispatchError, match=cause):
        md.probe(device)


@pytest.mark.usefixtures("mixed_gpus")
@pytest.mark.parametrize(
    ("text", "sm", "shared"), [("sm80", 80, 166912), ("RTX 4090", 89, 101376), ("12.0", 120, 101376)]
)
def test_a_gpu_is_routed_as_another_card_on_its_own_sms(monkeypatch, text, sm, shared):
    monkeypatch.setenv("MLA_DISPATCH_ROUTE_AS", text)
    found = md.probe("cuda:1").gpu
    assert (found.sm, found.shared_memory, found.sm_count, found.real_sm) == (sm, shared, 132, 90)
    assert md.probe("cpu").gpu is None


@pytest.mark.usefixtures("mixed_gpus")
def test_routing_a_gpu_as_itself_changes_nothing(monkeypatch):
    plain = md.probe("cuda:1")
    monkeypatch.setenv("MLA_DISPATCH_ROUTE_AS", "sm90")
    assert md.probe("cuda:1") == plain


@pytest.mark.usefixtures("mixed_gpus")
@pytest.mark.parametrize("text", ["sm90", "sm80", "sm130", "ampere"])
def test_a_card_that_the_gpu_cannot_imitate_is_refused(monkeypatch, text):
    monkeypatch.setenv("MLA_DISPATCH_ROUTE_AS", text)
    with pytest.raises(md.MLADispatchError, match=f"MLA_DISPATCH_ROUTE_AS .*'{text}'"):
        md.probe("cuda:0")


@pytest.mark.usefixtures("mixed_gpus")
def test_an_amd_gpu_does_not_pass_for_sm90(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert md.probe().gpu is None


@pytest.mark.parametrize(
    ("runtime", "driver", "cause"),
    [
        (None, Driver("580.1", "13.0", 1), "not a CUDA build"),
        ("13.0", Driver(error="Driver Not Loaded"), "no NVIDIA driver answers (Driver Not Loaded)"),
        ("13.0", Driver("570.1", "12.8", 1), "driver 570.1 runs up to 12.8"),
        ("13.0", Driver("580.1", "13.0", 2), "CUDA_VISIBLE_DEVICES='GPU-gone' names none"),
    ],
)
def test_says_why_torch_sees_no_gpu(monkeypatch, runtime, driver, cause):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", runtime)
    monkeypatch.setattr(machine, "_driver", lambda: driver)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-gone")
    assert cause in md.probe().notes[0]
    with pytest.raises(md.MLADispatchError, match="torch sees no CUDA GPU"):
        md.probe("cuda")


def test_nvcc_is_the_one_that_libraries_would_run(monkeypatch, tmp_path):
    tool(tmp_path / "path/nvcc", "Cuda compilation tools, release 12.1, V12.1.105")
    tool(tmp_path / "home/bin/nvcc", "Cuda compilation tools, release 12.9, V12.9.86")
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    monkeypatch.delenv("CUDA_PATH", raising=False)
    for home, release in (("", "12.1"), (tmp_path / "home", "12.9"), (tmp_path / "empty", None)):
        monkeypatch.setenv("CUDA_HOME", str(home))
        assert md.probe("cpu").toolchain.nvcc == release


def test_triton_is_unsupported_where_its_ptxas_lacks_the_target(monkeypatch, tmp_path):
    ptxas = tool(tmp_path / "ptxas", "release 12.4; allowed values: sm_89, sm_90, sm_90a")
    for variable in ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"):
        monkeypatch.setenv(variable, str(ptxas))
    triton = Library(backend="triton", module="triton", status="ok")
    assert compilers.limit_to_ptxas(triton, 90) == triton
    limited = compilers.limit_to_ptxas(triton, 121)
    assert (limited.status, limited.error) == ("unsupported", "its ptxas 12.4 has no target for SM121")
    assert "TRITON_PTXAS" in limited.fix


def test_importing_and_then_forking_works():
    script = """
import os, sys, torch, mla_dispatch as md
assert not {"flashinfer", "deep_gemm", "flash_mla", "pynvml"} & (set(sys.modules) - set(before))
assert not torch.cuda.is_initialized()
if os.fork() == 0:
    found = md.probe()
    os._exit(int(torch.zeros(1, device="cuda" if found.gpu else "cpu")))
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    subprocess.run([sys.executable, "-c", f"import sys, torch; before = [*sys.modules]{script}"], check=True)


@pytest.mark.gpu
def test_the_real_gpu_is_the_one_that_nvidia_smi_reports():
    environment = md.probe("cuda:0")
    query = ["nvidia-smi", f"--id={environment.gpu.nvml_index}", "--format=csv,noheader"]
    answer = subprocess.check_output([*query, "--query-gpu=compute_cap,driver_version"], text=True)
    assert answer.strip() == f"{environment.gpu.sm / 10}, {environment.toolchain.driver}"


def test_an_environment_round_trips():
    verdict = Verdict(rule="r", module="m", passed=False, detail="é", shape={"topk": 1, "deterministic": True})
    environment = suppose(md.probe("cpu"), 120).with_verdicts(verdict)
    assert md.Environment.from_json(environment.to_json()) == environment
    assert md.Environment.from_json(environment.to_json().encode("utf-16")) == environment
    assert md.Environment.from_json(f"```json\n{environment.to_json()}\n```\n") == environment


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ({"version": 2, "accelerator": {}}, "format version 2.*upgrade"),
        ({"model_type": "llama"}, "no 'gpu' key"),
        ({"gpu": {"name": "x", "sm": 90, "sm_count": 0, "shared_memory": 1}}, "gpu.sm_count"),
        ({"environment": 3}, "is not what"),
    ],
)
def test_a_bad_environment_names_its_cause(document, cause):
    with pytest.raises(md.MLADispatchError, match=cause):
        md.Environment.from_json(json.dumps(document))


def test_spellings_of_an_architecture():
    assert {parse_architecture(text) for text in ("sm120", "SM_120", "sm_120a", "120", "12.0")} == {120}
    assert {parse_architecture(text) for text in ("sm90", "9.0", "90a")} == {90}
    for text in ("hopper", "12", "sm9", "", "RTX 6000", "A1000", "A100 or H100", "MI300X"):
        with pytest.raises(md.MLADispatchError, match="--arch"):
            parse_architecture(text)


@pytest.mark.parametrize(
    ("sm", "names"),
    [
        (80, ["a100", "NVIDIA A100-SXM4-80GB", "A800"]),
        (86, ["A10G", "RTX A6000", "3090 Ti", "NVIDIA A40"]),
        (89, ["RTX 4090", "rtx4090", "4090D", "NVIDIA GeForce RTX 4090", "L4", "L40S", "RTX 6000 Ada Generation"]),
        (90, ["H100", "NVIDIA H100 80GB HBM3", "h200", "H20", "GH200"]),
        (100, ["B200", "GB200"]),
        (120, ["RTX PRO 6000", "NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtx-pro-6000", "RTX 5090"]),
        (121, ["DGX Spark", "dgx-spark", "NVIDIA GB10"]),
    ],
)
def test_names_of_gpus(sm, names):
    assert [parse_architecture(name) for name in names] == [sm] * len(names)


@pytest.mark.parametrize(
    ("rule", "name"),
    [("return knobs.ptxas_blackwell if arch >= 100 else knobs.ptxas", "ptxas"), ("if arch < 90:", "ptxas-blackwell")],
    ids=["triton 3.6", "triton 3.9"],
)
def test_the_ptxas_is_the_one_that_this_triton_runs_on_sm90(monkeypatch, tmp_path, rule, name):
    for each in ("ptxas", "ptxas-blackwell"):
        tool(tmp_path / "bin" / each, "release 13.0")
    (tmp_path / "compiler.py").write_text(f"def get_ptxas(arch: int):\n    {rule}\n")
    monkeypatch.setattr(compilers, "_triton_tools", lambda: tmp_path / "bin")
    assert compilers.find_ptxas(90)[0].name == name


def test_nvrtc_12_8_is_enough(monkeypatch):
    for minor, status in ((8, "ok"), (6, "unsupported")):
        monkeypatch.setattr("cuda.bindings.nvrtc.nvrtcVersion", lambda minor=minor: (0, 12, minor))
        assert md.probe("cpu").copies("cuda")[0].status == status


def test_damaged_metadata_does_not_stop_the_probe(monkeypatch, tmp_path):
    for name in ("sglang-1.0.1", "vllm-0.35.0"):
        (tmp_path / f"{name}.dist-info").mkdir()
    (tmp_path / "vllm-0.35.0.dist-info/METADATA").write_bytes(b"\xff")
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert machine.probe_without(torch.device("cpu"), frozenset(BACKENDS)).packages == {}
