"""The installed libraries, as if beside another GPU."""

import re

from packaging.version import Version

from mla_dispatch.errors import ConfigError
from mla_dispatch.probing.compilers import find_ptxas, release_of
from mla_dispatch.probing.environment import Environment, Gpu

# SM version -> a typical card, its SM count, and the shared memory that one block may opt in to.
CARDS = {
    70: ("V100", 80, 98304),
    75: ("T4", 40, 65536),
    80: ("A100", 108, 166912),
    86: ("A10", 72, 101376),
    89: ("L40S", 142, 101376),
    90: ("H100", 132, 232448),
    100: ("B200", 148, 232448),
    103: ("B300", 148, 232448),
    120: ("RTX PRO 6000", 188, 101376),
    121: ("GB10", 48, 101376),
}
UNKNOWN_CARD = ("GPU", 128, 101376)
CUDA = "13.0"
DRIVER = "580"  # the first series that runs that CUDA


def parse_architecture(text: str) -> int:
    """120, from sm120, SM_120, sm_120a, 120 or 12.0."""
    found = re.fullmatch(r"(?:sm|compute)?[_ -]?([5-9]|[1-9]\d)\.?(\d)[af]?", text.strip().lower())
    if not found:
        raise ConfigError(f"--arch must be an SM version such as sm90, sm100 or sm120, got {text!r}")
    return int(found[1] + found[2])


def suppose(environment: Environment, sm: int) -> Environment:
    """Keeps the libraries. The driver, CUDA runtime and nvcc become ones that suit the GPU."""
    name, sm_count, shared_memory = CARDS.get(sm, UNKNOWN_CARD)
    gpu = Gpu(name=f"supposed {name}", sm=sm, sm_count=sm_count, shared_memory=shared_memory)
    found = environment.toolchain
    cuda = max(found.torch_cuda or CUDA, CUDA, key=Version)
    fitting = {
        "torch_cuda": cuda,
        "driver_cuda": cuda,
        "nvcc": cuda,
        "driver": DRIVER,
        "ptxas": release_of(find_ptxas(sm)[0]),
    }
    return Environment(
        gpu=gpu,
        gpus=(gpu,),
        toolchain=found.model_copy(update=fitting),
        libraries=environment.libraries,
        supposed=True,
    )
