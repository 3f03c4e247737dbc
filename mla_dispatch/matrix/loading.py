"""Reads and validates a matrix file."""

import functools
import os
from importlib import resources
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from mla_dispatch.errors import MatrixError
from mla_dispatch.matrix.names import KERNELS
from mla_dispatch.matrix.schema import Matrix

FILE_NAME = "capability_matrix.yaml"


def default_path() -> Path:
    """The wheel's copy, or the checkout's in an editable install."""
    packaged = Path(str(resources.files("mla_dispatch") / FILE_NAME))
    return packaged if packaged.is_file() else packaged.parent.parent / FILE_NAME


def load_matrix(path: str | os.PathLike[str] | None = None) -> Matrix:
    """The matrix at `path`, else at MLA_DISPATCH_MATRIX, else the one that ships."""
    file = Path(path or os.environ.get("MLA_DISPATCH_MATRIX") or default_path())
    try:
        return parse_matrix(file.read_bytes(), str(file))
    except OSError as error:
        raise MatrixError(f"cannot read the matrix {file}: {error.strerror}") from error


@functools.lru_cache(maxsize=8)
def parse_matrix(text: bytes, source: str) -> Matrix:
    try:
        document: Any = yaml.safe_load(text)
        matrix = Matrix.model_validate(document)
    except (yaml.YAMLError, ValidationError) as error:
        raise MatrixError(f"{source}: {error}") from error
    for op, rules in matrix.ops.items():
        for rule in rules:
            if rule.kernel not in KERNELS[op]:
                raise MatrixError(f"{source}: rule {rule.id}: unknown kernel {rule.kernel}")
    return matrix
