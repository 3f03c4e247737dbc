"""We call Triton's compiled launcher directly, which is no public interface, and which its interpreter skips."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import triton

from mla_dispatch.kernels import catalog
from tools.check_architecture import card

PROGRAM = """
from types import SimpleNamespace
import torch, triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaLauncher
from mla_dispatch.kernels.triton import glue_slots, host, launch

utils = SimpleNamespace(
    load_binary=lambda *_: (1, 77, 32, 0, 1024), get_device_properties=lambda _: {"max_shared_mem": 232448}
)
target = GPUTarget("cuda", 90, 32)
triton.runtime.driver.set_active(
    SimpleNamespace(launcher_cls=CudaLauncher, utils=utils, get_current_device=int, get_current_target=lambda: target)
)
torch.cuda.get_device_capability, launch.raw_stream = lambda _: (9, 0), lambda _: 55
tensor = SimpleNamespace(data_ptr=lambda: 4096)
run = launch.load(glue_slots.TOKEN_MAP, torch.device("cuda", 0))
run(3, 2, out=8192, tokens=1, requests=1, step=-9, lengths=host.Integers(tensor, 2))
"""


def test_a_launch_reaches_the_driver_as_it_was_given(tmp_path):
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("with a GPU, every other test calls the real launcher")
    if not shutil.which("gcc") or not Path(sysconfig.get_path("include"), "Python.h").exists():
        pytest.skip("Triton's launcher needs gcc and Python's headers")
    headers, source = Path(triton.__file__).parent / "backends/nvidia/include", Path(__file__).parent
    build = ["gcc", "-shared", "-fPIC", f"-I{headers}", source / "driver_stand_in.c", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, check=True)
    folders = dict.fromkeys(("LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH", "TRITON_CACHE_DIR"), str(tmp_path))
    variables = os.environ | folders | {"TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=variables, capture_output=True, text=True)
    assert done.stdout == "grid 3 2 threads 128 attributes 1 stream 55 function 77 arguments 4096 2 -9\n", done.stderr


def test_a_signature_lists_its_kernels_leading_arguments_in_order():
    for kernel, (program, _) in catalog.variants(card(90)):
        if kernel.startswith("triton."):
            named = [argument.partition(":")[0] for argument in program.signature.split()]
            assert named == program.kernel.arg_names[: len(named)], program.name
            assert set(program.kernel.arg_names[len(named) :]) == {*dict(program.constants), "SM"}, program.name
