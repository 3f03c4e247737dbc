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

from mla_dispatch.streams import raw_stream

FIRST_SM_WITH_OVERLAP = 90
_INTERPRETER = threading.Lock()  # it keeps the running block in a global

# (blocks along x, blocks along y, **the arguments in the signature)
Launch = Callable[..., None]


@dataclass(frozen=True)
class Program:
    """A kernel with its constants fixed.

    `signature` lists `name:type` for the runtime arguments, which come first. `name:type/n` promises a multiple of n
    (bytes, for a pointer). Every kernel also gets the constant SM, which is 0 in the interpreter.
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
    names = program.kernel.arg_names
    types, hints = dict.fromkeys(names, "constexpr"), {}
    for argument in program.signature.split():
        name, _, description = argument.partition(":")
        types[name], _, multiple = description.partition("/")
        if multiple:
            hints[names.index(name),] = [["tt.divisibility", int(multiple)]]
    source = ASTSource(program.kernel, types, dict(program.constants, SM=sm), hints)
    options = {"num_warps": program.warps, "maxnreg": program.registers, "launch_pdl": sm >= FIRST_SM_WITH_OVERLAP}
    return triton.compile(source, target=GPUTarget("cuda", sm, 32), options=options)


def is_interpreted(kernel: Any) -> bool:
    return not isinstance(kernel, triton.JITFunction)


@functools.cache
def load(program: Program, device: torch.device) -> Launch:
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
            major, minor = torch.cuda.get_device_capability(device)
            binary = compile_program(program, 10 * major + minor)
            loaded = binary.run, binary.function, binary.packed_metadata, binary
        run, function, metadata, _ = loaded
        run(x, y, 1, raw_stream(index), function, metadata, None, None, None, *in_order(arguments), *constants)

    return launch


def _interpret(program: Program, x: int, y: int, /, **arguments: Any) -> None:
    with _INTERPRETER, np.errstate(all="ignore"):
        program.kernel[x, y](**arguments, **dict(program.constants), SM=0)
