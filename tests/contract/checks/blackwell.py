"""Makes FlashInfer believe that the CPU is a Blackwell GPU."""

import sys
from types import SimpleNamespace

import flashinfer.mla  # noqa: F401 (loads the modules that are patched below)
import pytest
import torch

from tests.contract.checks.supposed import SM, SM_COUNT


def replace_everywhere(patch, name, value):
    """FlashInfer imports its helpers by name, so each module that has one is patched."""
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("flashinfer") and name in vars(module):
            patch.setattr(module, name, value)


@pytest.fixture(autouse=True, scope="module")
def patch():
    with pytest.MonkeyPatch.context() as patch:
        replace_everywhere(patch, "get_compute_capability", lambda device: divmod(SM, 10))
        replace_everywhere(patch, "get_device_sm_count", lambda device: SM_COUNT)
        patch.setattr(torch.version, "cuda", "13.0")
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        properties = SimpleNamespace(multi_processor_count=SM_COUNT, major=SM // 10, minor=SM % 10, name="stand-in")
        patch.setattr(torch.cuda, "get_device_properties", lambda device=None: properties)
        yield patch
