"""Compares an installed engine with the one that a plugin was written for, by parsing its source.

Importing an engine takes many seconds, loads its kernels, and may fail on the very machine that is being diagnosed.
"""

import ast
from collections.abc import Iterator, Mapping
from importlib import metadata, util
from pathlib import Path
from typing import NamedTuple

# For each module, what a plugin calls or overrides. A function must have exactly these parameters,
# since a new one is a feature that we would ignore. A class must have at least these members.
Known = Mapping[str, Mapping[str, str]]

SHOWN_MISMATCHES = 4


class Installed(NamedTuple):
    version: str
    mismatches: list[str]

    def describe(self, engine: str, tested: str, switch: str, command: str) -> str:
        """What doctor shows, and what the plugin says at start-up."""
        if self.mismatches:
            return (
                f"{engine} {self.version} has signatures that the mla-dispatch plugin does not know: "
                f"{'; '.join(self.mismatches)}. Install {engine.lower()}=={tested}, or leave {switch} unset"
            )
        same = self.version.partition("+")[0] == tested
        fit = "fits" if same else f"was tested with {tested} only, and knows the signatures of"
        return f"the mla-dispatch plugin {fit} {engine} {self.version}. Serve with: {switch}=1 {command}"


def find_engine(package: str, known: Known) -> Installed | None:
    spec = util.find_spec(package)
    if spec is None or spec.origin is None:  # a folder of that name is no installation
        return None
    try:
        version = metadata.version(package)
    except metadata.PackageNotFoundError:
        version = "(of unknown version)"
    found = list(_mismatches(package, Path(spec.origin).parent, known))
    if len(found) > SHOWN_MISMATCHES:
        found[SHOWN_MISMATCHES:] = [f"and {len(found) - SHOWN_MISMATCHES} more"]
    return Installed(version, found)


def _mismatches(package: str, root: Path, known: Known) -> Iterator[str]:
    for module, symbols in known.items():
        try:
            tree = ast.parse(root.joinpath(*module.split(".")).with_suffix(".py").read_bytes())
        except (OSError, SyntaxError, ValueError):
            yield f"{package}.{module} is missing or unreadable"
            continue
        for symbol, names in symbols.items():
            if difference := _difference(tree, symbol, names.split()):
                yield f"{package}.{module}.{symbol} {difference}"


def _difference(tree: ast.Module, symbol: str, expected: list[str]) -> str | None:
    node: ast.AST | None = tree
    for name in symbol.split("."):
        node = _members(node).get(name)
    if isinstance(node, ast.FunctionDef):
        arguments = (*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs)
        actual = [argument.arg for argument in arguments if argument.arg not in ("self", "cls")]
    elif isinstance(node, ast.ClassDef):
        actual = [name for name in expected if name in _members(node)]
    else:
        return "is missing"
    changes = [f"lacks {name}" for name in expected if name not in actual]
    changes += [f"has a new parameter {name}" for name in actual if name not in expected]
    return None if actual == expected else ", ".join(changes) or "takes its parameters in another order"


def _members(node: ast.AST | None) -> dict[str, ast.AST]:
    members: dict[str, ast.AST] = {}
    for child in getattr(node, "body", ()):
        if isinstance(child, ast.FunctionDef | ast.ClassDef):
            members[child.name] = child
        elif isinstance(child, ast.Assign | ast.AnnAssign):
            targets = child.targets if isinstance(child, ast.Assign) else [child.target]
            members |= {target.id: child for target in targets if isinstance(target, ast.Name)}
    return members
