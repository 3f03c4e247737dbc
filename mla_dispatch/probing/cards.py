"""Cards that are not here: those that `doctor --arch` supposes, and those that MLA_DISPATCH_ROUTE_AS imitates."""

import os
import re

from packaging.version import Version

from mla_dispatch.errors import ConfigError
from mla_dispatch.probing.compilers import find_ptxas, release_of
from mla_dispatch.probing.environment import FATAL_ON_IMPORT, SUPPOSED, Environment, Gpu, Library

ROUTE_AS = "MLA_DISPATCH_ROUTE_AS"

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
# SM version -> other cards, by name. They are supposed to have the typical card's size.
OTHER_NAMES = {
    75: "RTX 2080, Titan RTX",
    80: "A800, A30",
    86: "A16, A40, RTX A4000, RTX A5000, RTX A6000, RTX 3060, RTX 3070, RTX 3080, RTX 3090",
    89: "L4, L20, L40, RTX 4000 Ada, RTX 5000 Ada, RTX 6000 Ada, RTX 4060, RTX 4070, RTX 4080, RTX 4090",
    90: "H20, H200, H800, GH200",
    100: "B100, GB200",
    103: "GB300",
    120: "RTX PRO 4000, RTX PRO 4500, RTX PRO 5000, RTX 6000D, RTX 5060, RTX 5070, RTX 5080, RTX 5090",
    121: "DGX Spark",
}
HOPPER = 90
CUDA = "13.0"
DRIVER = "580"  # the first series that runs that CUDA


def parse_architecture(text: str, option: str = "--arch") -> int:
    """120, from sm120, SM_120, sm_120a, 120, 12.0 or "NVIDIA GeForce RTX 5090"."""
    if found := re.fullmatch(r"(?:sm|compute)?[_ -]?([5-9]|[1-9]\d)\.?(\d)[af]?", text.strip().lower()):
        return int(found[1] + found[2])
    named = {sm for sm in CARDS for name in _names(sm) if _mentions(text, name)}
    if len(named) != 1:
        raise ConfigError(
            f"{option} must be an SM version such as sm80, sm90 or sm120, or one GPU such as A100, 'RTX 4090' or "
            f"'DGX Spark', got {text!r}. `nvidia-smi --query-gpu=compute_cap --format=csv` gives any card's version"
        )
    return named.pop()


def _names(sm: int) -> list[str]:
    return [CARDS.get(sm, UNKNOWN_CARD)[0], *filter(None, OTHER_NAMES.get(sm, "").split(", "))]


def _mentions(text: str, name: str) -> bool:
    """People leave out "RTX" and spaces, and nvidia-smi adds words on both sides."""
    words = r"[ _-]?".join(name.removeprefix("RTX ").split())
    return bool(re.search(rf"(?<![a-z\d])(rtx)?{words}(?!\d)", text, re.IGNORECASE))


def supposed_gpu(sm: int, called: str = "") -> Gpu:
    name, sm_count, shared_memory = CARDS.get(sm, UNKNOWN_CARD)
    name = next((other for other in _names(sm) if _mentions(called, other)), name)
    return Gpu(name=f"supposed {name}", sm=sm, sm_count=sm_count, shared_memory=shared_memory)


def suppose(environment: Environment, sm: int, called: str = "") -> Environment:
    """Keeps the libraries. The driver and nvcc become ones that suit the GPU, and a CPU build of torch a CUDA one."""
    gpu, found = supposed_gpu(sm, called), environment.toolchain
    cuda = max(found.torch_cuda or CUDA, CUDA, key=Version)
    fitting = {
        "torch_cuda": found.torch_cuda or CUDA,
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
        packages=environment.packages,
        supposed=True,
    )


def with_cuda_torch(environment: Environment) -> Environment:
    """Beside a CPU build of torch, adds the libraries that a CUDA build would have brought."""
    if environment.toolchain.torch_cuda:
        return environment
    libraries = tuple(
        Library(backend=copy.backend, module=copy.module, status="ok", features=(SUPPOSED,))
        if copy.backend in ("cuda", "triton") and copy.status != "ok" and FATAL_ON_IMPORT not in copy.features
        else copy
        for copy in environment.libraries
    )
    return environment.model_copy(update={"libraries": libraries})


def routed(gpu: Gpu) -> Gpu:
    """The GPU as MLA_DISPATCH_ROUTE_AS has plans see it: another card's version and shared memory, on its own SMs."""
    text = os.environ.get(ROUTE_AS, "").strip()
    sm = parse_architecture(text, ROUTE_AS) if text else gpu.sm
    if sm == gpu.sm:
        return gpu
    # Our kernels for later cards use no instruction that SM90 lacks. Those for SM90 run nowhere else.
    possible = [
        n for n, card in CARDS.items() if n != HOPPER and min(n, HOPPER) <= gpu.sm and card[2] <= gpu.shared_memory
    ]
    if sm not in possible:
        raise ConfigError(
            f"{ROUTE_AS} is {text!r}, and this SM{gpu.sm} can run only the kernels of "
            f"{', '.join(f'sm{n}' for n in sorted({*possible, gpu.sm}))}; name one of those, or unset it"
        )
    return gpu.model_copy(update={"sm": sm, "shared_memory": CARDS[sm][2], "routed_from": gpu.sm})
