"""Reads parameter names from Python functions, from pybind docstrings, and from source that cannot be imported."""

import ast
import inspect
import re
from collections.abc import Iterable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

Symbols = dict[str, tuple[str, ...]]


def from_module(module: object, names: Iterable[str]) -> Symbols:
    """Those of the dotted `names` that the module has."""
    found = {}
    for name in names:
        submodule, _, function = name.rpartition(".")
        value = getattr(_submodule(module, submodule) if submodule else module, function, None)
        if callable(value):
            try:
                found[name] = tuple(inspect.signature(value).parameters)
            except (TypeError, ValueError):
                found[name] = _from_docstring(value.__doc__ or "")
    return found


def _submodule(package: Any, name: str) -> object:
    """A package need not import its submodules itself."""
    if not hasattr(package, name) and hasattr(package, "__path__") and find_spec(f"{package.__name__}.{name}"):
        import_module(f"{package.__name__}.{name}")
    return getattr(package, name, None)


def _from_docstring(text: str) -> tuple[str, ...]:
    """pybind begins a docstring with `name(a: type, b: type = default) -> type`."""
    return tuple(re.findall(r"(?:\(|, )(\w+): ", text.partition("\n")[0]))


def from_source(files: Iterable[Path], names: Iterable[str]) -> Symbols:
    """Those of `names` that the files define. One that is only imported from an extension has no known parameters."""
    found = Symbols()
    for file in files:
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.alias):
                found.setdefault(node.asname or node.name, ())
            elif isinstance(node, ast.FunctionDef) and not found.get(node.name):
                given = node.args
                parameters = [*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg]
                found[node.name] = tuple(parameter.arg for parameter in parameters if parameter)
    return {name: found[name] for name in names if name in found}
