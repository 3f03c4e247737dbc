"""The backends and kernels that a matrix may name."""

import functools
import re
from pathlib import Path

from mla_dispatch.facts import OPS

BACKENDS = ("flashmla", "flashinfer", "deepgemm", "cuda", "triton", "torch")
VENDORS = ("flashmla", "flashinfer", "deepgemm")
LAST_RESORT = "torch"
PACKAGE = Path(__file__).parent.parent


def kernel_names(op: str) -> list[str]:
    """A kernel whose name begins with another op's is that op's."""
    others = tuple(other for other in OPS if other != op)
    return [f"{backend}.{name}" for backend in BACKENDS for name in _defined(backend) if not name.startswith(others)]


@functools.cache
def _defined(backend: str) -> list[str]:
    """Read from the source, since importing a kernel would import its library."""
    modules = PACKAGE.glob(f"kernels/{backend}/**/*.py")
    names = [file.stem for file in modules if re.search(r"^(def bind\(|bind =)", file.read_text("utf-8"), re.M)]
    for file in PACKAGE.glob(f"backends/{backend}_*.py"):
        names += re.findall(r"^def ([a-z]\w*)\(binding", file.read_text("utf-8"), re.M)
    return sorted(names)
