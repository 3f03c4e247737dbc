"""A YAML file, read strictly, that remembers the line of each value."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import yaml
from yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from mla_dispatch.errors import MatrixError

Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
Place = tuple[str | int, ...]  # keys and list positions, from the top of the file

INTEGER_TAG = "tag:yaml.org,2002:int"
DECIMAL = re.compile(r"[-+]?(0|[1-9][0-9_]*)")
MAX_DEPTH = 32
MAX_EXPANDED = 1 << 18  # values and their characters, with every alias written out


class Mistake(NamedTuple):
    place: Place
    text: str
    line: int | None = None


class YamlSource:
    """`mistakes` holds what YAML accepts in silence: a repeated key, or a number read in another base."""

    def __init__(self, text: bytes, source: str) -> None:
        try:
            _require_bounds(text, source)
            self._root: Node | None = yaml.compose(text, Loader)
            self.data: Any = yaml.load(text, Loader)
        except MatrixError:
            raise
        except RecursionError as error:
            raise MatrixError(f"{source}: its aliases refer to each other too deeply") from error
        except yaml.MarkedYAMLError as error:
            raise MatrixError(_syntax_error(error, text, source)) from error
        except yaml.YAMLError as error:
            raise MatrixError(f"{source}: not UTF-8 text: {' '.join(str(error).split())}") from error
        # A scalar that looks like a date or a number, or is tagged as one, and is not.
        except (ValueError, LookupError, AttributeError, OverflowError) as error:
            raise MatrixError(f"{source}: not valid YAML: {error}; put that value in quotes") from error
        self.mistakes = list(_silent_mistakes(self._root, (), set())) if self._root else []

    def line_of(self, place: Sequence[str | int]) -> int:
        """Of the value at `place`, or of the nearest one above it that the file spells out."""
        node, line = self._root, 0
        for step in place:
            if isinstance(node, SequenceNode) and isinstance(step, int) and step < len(node.value):
                node = node.value[step]
                line = node.start_mark.line
            elif isinstance(node, MappingNode) and (pairs := [p for p in node.value if p[0].value == str(step)]):
                key, node = pairs[-1]
                line = key.start_mark.line
            else:
                break
        return line + 1


def _require_bounds(text: bytes, source: str) -> None:
    """Before anything is built: a few nested aliases can stand for billions of values."""
    size, sizes = 0, dict[str | None, int]()
    unfinished: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, Loader):
        if isinstance(event, yaml.AliasEvent):
            size += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = 1 + len(event.value)
            size += sizes[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            unfinished.append((event.anchor, size))
            size += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unfinished.pop()
            sizes[anchor] = size - before
        where = f"{source}:{event.start_mark.line + 1}" if event.start_mark else source
        if len(unfinished) > MAX_DEPTH:
            raise MatrixError(f"{where}: values are nested more than {MAX_DEPTH} deep")
        if size > MAX_EXPANDED:
            raise MatrixError(f"{where}: too large: over {MAX_EXPANDED:,} characters once its aliases are written out")


def _syntax_error(error: yaml.MarkedYAMLError, text: bytes, source: str) -> str:
    problem = ", ".join(filter(None, (error.context, error.problem)))
    lines = text.decode(json.detect_encoding(text), errors="replace").splitlines()
    line = error.problem_mark.line if error.problem_mark else len(lines)
    if line >= len(lines):
        return f"{source}: not valid YAML: {problem}"
    # Escaped, because the culprit is often invisible: a tab, or a no-break space.
    return f"{source}:{line + 1}: not valid YAML: {problem}, in {lines[line][:120]!a}"


def _silent_mistakes(node: Node, place: Place, visited: set[int]) -> Iterator[Mistake]:
    if id(node) in visited:  # an alias
        return
    visited.add(id(node))
    if isinstance(node, ScalarNode):
        if node.tag == INTEGER_TAG and not DECIMAL.fullmatch(node.value):
            yield Mistake(place, f"YAML does not read {node.value} as a decimal number", node.start_mark.line + 1)
    elif isinstance(node, SequenceNode):
        for position, child in enumerate(node.value):
            yield from _silent_mistakes(child, (*place, position), visited)
    else:
        first_lines: dict[str, int] = {}
        for key, child in node.value:
            name, line = str(key.value), key.start_mark.line + 1
            if name in first_lines:
                yield Mistake((*place, name), f"duplicate key, first given on line {first_lines[name]}", line)
            first_lines.setdefault(name, line)
            yield from _silent_mistakes(key, place, visited)
            yield from _silent_mistakes(child, (*place, name), visited)
