"""Compiles a kernel for a fixed signature, and launches it on torch's current stream.

Triton's own `kernel[grid](...)` specializes on the values and addresses of its arguments, so a new length or
stride could stall a server on a compile. Here only the constants of a `Program` make a new binary.
"""

import functools
import operator
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from mla_dispatch.kernels.triton.host import TUPLES
from mla_dispatch.probing.environment import Gpu
from mla_dispatch.streams import raw_stream

FIRST_SM_WITH_OVERLAP = 90
LAST_SM_WITHOUT_WGMMA = 89
FIRST_CONSUMER_BLACKWELL = 120
TENSOR_MEMORY_COLUMNS = 512
_INTERPRETER = threading.Lock()  # it keeps the running block in a global

# (blocks along x, blocks along y, **the arguments in the signature)
Launch = Callable[..., None]


@dataclass(frozen=True)
class Program:
    """A kernel with its constants fixed.

    `signature` lists `name:type` for the runtime arguments, which come first. `name:type/n` promises a multiple of n
    (bytes, for a pointer). A type may be one of `host.TUPLES`, and `name:type,type` is a plain tuple. Every kernel
    also gets the constant SM, which is 0 in the interpreter.
    """

    kernel: Any
    signature: str
    constants: tuple[tuple[str, Any], ...] = ()
    warps: int = 4
    registers: int | None = None

    @property
    def name(self) -> str:
        return "-".join([self.kernel.__name__, *(f"{name.lower()}={value}" for name, value in self.constants)])


def program(kernel: Any, signature: str, *, warps: int = 4, registers: int | None = None, **constants: Any) -> Program:
    return Program(kernel, signature, tuple(constants.items()), warps, registers)


def compile_program(program: Program, sm: int) -> Any:
    """Needs no GPU."""
    names, hints = program.kernel.arg_names, {}

    def type_of(description: Any, path: tuple[int, ...]) -> Any:
        parts = tuple(description.split(",")) if "," in description else TUPLES.get(description)
        if parts is not None:
            found = [type_of(part, (*path, place)) for place, part in enumerate(parts)]
            return getattr(parts, "_make", tuple)(found)
        name, _, multiple = description.partition("/")
        if multiple:
            hints[path] = [["tt.divisibility", int(multiple)]]
        return name

    types = dict.fromkeys(names, "constexpr")
    for name, description in (argument.split(":") for argument in program.signature.split()):
        types[name] = type_of(description, (names.index(name),))
    source = ASTSource(program.kernel, types, dict(program.constants, SM=sm), hints)
    options = {
        "num_warps": program.warps,
        "maxnreg": program.registers,
        "launch_pdl": sm >= FIRST_SM_WITH_OVERLAP,
        "enable_fp_fusion": True,  # Triton's default is about to change
    }
    return triton.compile(source, target=GPUTarget("cuda", sm, 32), options=options)


def _compile_for(program: Program, device: torch.device, gpu: Gpu | None) -> Any:
    """A GPU that is routed as another runs that one's PTX, or SM89's for SM120, which has the same products."""
    major, minor = torch.cuda.get_device_capability(device)
    real = 10 * major + minor
    supposed = real if gpu is None else gpu.sm
    if supposed != real and supposed >= FIRST_CONSUMER_BLACKWELL:
        supposed = LAST_SM_WITHOUT_WGMMA
    if supposed >= real or supposed > LAST_SM_WITHOUT_WGMMA:
        return compile_program(program, real)
    binary = compile_program(program, supposed)
    binary.kernel = binary.asm["ptx"].encode()  # the driver assembles it
    return binary


def blocks_that_fit(program: Program, sm: int, wanted: int) -> int:
    """On an SM, by tensor memory. Only SM100 has any, and how much a kernel takes depends on Triton's release."""
    columns = compile_program(program, sm).metadata.tmem_size if sm // 10 == 10 else 0
    return min(wanted, TENSOR_MEMORY_COLUMNS // max(columns or 0, 1))


def is_interpreted(kernel: Any) -> bool:
    return not isinstance(kernel, triton.JITFunction)


@functools.cache
def load(program: Program, device: torch.device, gpu: Gpu | None = None) -> Launch:
    """The first launch compiles, so a plan pays only for the variants that it uses."""
    if is_interpreted(program.kernel):
        return functools.partial(_interpret, program)
    index, names = device.index, program.kernel.arg_names
    in_order = operator.itemgetter(*names[: len(program.signature.split())])
    constants = (None,) * (len(program.constants) + 1)  # the launcher wants a place for each, and reads none
    loaded = None

    def launch(x: int, y: int, /, **arguments: Any) -> None:
        nonlocal loaded
        if loaded is None:
            binary = _compile_for(program, device, gpu)
            loaded = binary.run, binary.function, binary.packed_metadata, binary
        run, function, metadata, _ = loaded
        run(x, y, 1, raw_stream(index), function, metadata, None, None, None, *in_order(arguments), *constants)

    return launch


def _interpret(program: Program, x: int, y: int, /, **arguments: Any) -> None:
    with _INTERPRETER, np.errstate(all="ignore"):
        program.kernel[x, y](**arguments, **dict(program.constants), SM=0)
