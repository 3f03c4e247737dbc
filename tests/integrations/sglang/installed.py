"""The real SGLang, with the plugin found and loaded as a server would."""

import os
import sys
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

if not os.environ.get("MLA_DISPATCH_TEST_SGLANG"):
    pytest.skip("needs the real SGLang, a large install: run tools/test-sglang.sh", allow_module_level=True)

import transformers  # noqa: F401 (it must not see the stand-in below)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    assert not any(map(find_spec, ("deep_gemm", "flash_mla"))), "these tests show that the plugin needs neither"
    for name in ("", ".io", ".transforms", ".transforms.functional", ".transforms.v2"):  # only images need it
        sys.modules[f"torchvision{name}"] = mock.MagicMock(__spec__=SimpleNamespace())

from sglang.kernels.jit.utils.compile import ninja  # noqa: E402
from sglang.srt.plugins import load_plugins  # noqa: E402

if DEVICE == "cpu":
    ninja.build = mock.Mock(side_effect=AssertionError("SGLang began to compile CUDA"))
load_plugins()


class Unpinned(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        return function(*arguments, **{name: value for name, value in (options or {}).items() if name != "pin_memory"})


def seeming_cuda():
    """SGLang's Triton kernels for metadata run in the interpreter, but their launchers insist on a GPU."""
    return mock.patch.object(torch.Tensor, "is_cuda", True)


def as_on_gpu(monkeypatch, sm):
    """SGLang takes the branches that it takes on a card, and there asks for the vendors' schedules."""
    if DEVICE == "cuda":
        return
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: divmod(sm, 10))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(multi_processor_count=8))
    for module in ("dsa_backend", "deepseek_v4_backend", "dsa.dsa_indexer_kpool", "dsa.kpool_plan"):
        monkeypatch.setattr(f"sglang.srt.layers.attention.{module}.is_cuda", lambda: True)
    monkeypatch.setattr("sglang.srt.layers.attention.dsa.kpool_fp8_index._is_cuda", True)
