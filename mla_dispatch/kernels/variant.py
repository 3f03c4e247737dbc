"""One compiled form of one of our kernels."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Variant:
    kernel: str  # as the matrix names it
    name: str  # tells it from the kernel's other variants
    compile: Callable[[], int]  # builds it with no GPU, and returns the bytes of shared memory that a block needs
