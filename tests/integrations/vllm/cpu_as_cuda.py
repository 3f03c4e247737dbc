"""What is not vLLM's own in these tests. It must be imported before the rest of vLLM.

The compiled CUDA extension is an empty module, and the platform is the CPU one with the CUDA one's backend selection,
since the CPU one refuses sparse attention. Triton kernels are interpreted.
"""

# ruff: noqa: E402
import os
import sys
import types

import pytest
import torch

if not os.environ.get("MLA_DISPATCH_TEST_VLLM"):
    pytest.skip("needs the real vLLM, a large install: run tools/test-vllm.sh", allow_module_level=True)

import vllm.platforms
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability

sys.modules["vllm._C_stable_libtorch"] = types.ModuleType("vllm._C_stable_libtorch")
from vllm.platforms.cuda import CudaPlatformBase


class Platform(CpuPlatform):
    capability = DeviceCapability(9, 0)
    get_attn_backend_cls = CudaPlatformBase.__dict__["get_attn_backend_cls"]

    @classmethod
    def get_device_capability(cls, device_id=0):
        return cls.capability

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """The CPU platform would impose the block size of its own MLA backend."""


vllm.platforms.current_platform = Platform()

torch.cuda.is_current_stream_capturing = lambda: False  # vLLM asks, and a CPU build of torch cannot say
torch.cuda.Event = object

from vllm.model_executor.layers.quantization.utils import fp8_utils


def quantize_rows(rows, group_size, **_):
    """For the indexer's query. vLLM's kernel has a program for each row, and the interpreter takes 20 ms for one."""
    scales = (rows.float().abs().amax(1, keepdim=True) / 448).log2().ceil().exp2()
    return (rows / scales).to(torch.float8_e4m3fn), scales


fp8_utils.per_token_group_quant_fp8 = quantize_rows
