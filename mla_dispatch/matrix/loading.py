"""Reads a matrix file. Every mistake in it is reported at once, with its line and its rule."""

import functools
import os
import reprlib
from collections.abc import Mapping
from importlib import resources
from itertools import islice
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError

from mla_dispatch.documents import expand_home, read_bounded
from mla_dispatch.errors import MatrixError, printable
from mla_dispatch.matrix import schema, version1
from mla_dispatch.matrix.consistency import inconsistencies, unknown
from mla_dispatch.matrix.schema import MATRIX_VERSION, Matrix
from mla_dispatch.matrix.yaml_source import Mistake, Place, YamlSource

FILE_NAME = "capability_matrix.yaml"
MAX_BYTES = 1 << 20
MISTAKES_SHOWN = 10
MISTAKES_SOUGHT = 200  # each costs a search for its line and for a likely spelling
LONGEST_LINE = 400
LABELLED = ((("kernels", "ops"), 3, "rule", "id"), (("known_bad",), 2, "known_bad entry", "distribution"))

# By pydantic's type of error. Its own messages speak of tuples and instances.
EXPECTED = {
    "tuple_type": "a list, such as [90, 100]",
    "dict_type": "a mapping",
    "model_type": "a mapping",
    "string_type": "text, in quotes if it looks like a number",
    "int_type": "a whole number",
    "bool_type": "true or false",
}


def default_path() -> Path:
    """The wheel's copy, or the checkout's in an editable install."""
    packaged = Path(str(resources.files("mla_dispatch") / FILE_NAME))
    return packaged if packaged.is_file() else packaged.parent.parent / FILE_NAME


def load_matrix(path: str | os.PathLike[str] | None = None) -> Matrix:
    """The matrix at `path`, else at MLA_DISPATCH_MATRIX, else the one that ships."""
    if not isinstance(path, str | os.PathLike | None):
        raise MatrixError(f"matrix must be the path of a YAML file, got {type(path).__name__}")
    file = expand_home(path or os.environ.get("MLA_DISPATCH_MATRIX") or default_path())
    origin = " (from MLA_DISPATCH_MATRIX)" if not path and os.environ.get("MLA_DISPATCH_MATRIX") else ""
    text = read_bounded(file, MAX_BYTES, lambda cause: MatrixError(f"cannot read the matrix {file}{origin}: {cause}"))
    return parse_matrix(text, str(file))


@functools.lru_cache(maxsize=8)
def parse_matrix(text: bytes, source: str) -> Matrix:
    document = YamlSource(text, source)
    model = version1.File if _version(document.data, source) == 1 else Matrix
    try:
        file = model.model_validate(document.data)
    except ValidationError as error:
        errors = error.errors()[:MISTAKES_SOUGHT]
        raise _refusal(document, source, [_translate(model, entry) for entry in errors]) from None
    found = inconsistencies(file) if isinstance(file, Matrix) else version1.inconsistencies(file)
    mistakes = list(islice(found, MISTAKES_SOUGHT))
    if mistakes or document.mistakes:
        raise _refusal(document, source, mistakes)
    return file if isinstance(file, Matrix) else version1.migrate(file)


def _version(data: object, source: str) -> int:
    """First, because a newer file may differ in any way."""
    if not isinstance(data, dict):
        raise MatrixError(f"{source} is not a capability matrix: it must map version, kernels and architectures")
    version = data.get("version")
    if type(version) is int and version > MATRIX_VERSION:
        raise MatrixError(
            f"{source} is a version {version} matrix, and this release reads up to version {MATRIX_VERSION}; "
            "upgrade mla-dispatch"
        )
    # A wrong version is reported as such, and not as every key of the other version.
    return version if version in (1, MATRIX_VERSION) else 1 if "ops" in data else MATRIX_VERSION


def _translate(model: type[schema.Node], error: Mapping[str, Any]) -> Mistake:
    place, kind, given = tuple(error["loc"]), error["type"], error["input"]
    if kind == "missing":
        return Mistake(place, "is missing")
    if kind == "extra_forbidden":
        fields = _node_at(model, place[:-1]).model_fields
        return Mistake(place, unknown("key", place[-1], (field.alias or name for name, field in fields.items())))
    if place[-1] == "[key]":
        place = place[:-1]
        if kind == "literal_error":
            return Mistake(place, unknown("fact", given, get_args(schema.FactName)))
    if "in" in place[:-1] and isinstance(place[-1], str):  # one error for each type that a value may have
        return Mistake(place[:-1], f"must be a whole number, a name, true or false, got {reprlib.repr(given)}")
    if kind == "model_type" and _node_at(model, place) is schema.Condition:
        return Mistake(place, f"must be a condition such as [32, 64] or {{min: 1, max: 64}}, got {reprlib.repr(given)}")
    demand = f"must be {EXPECTED[kind]}" if kind in EXPECTED else error["msg"].replace("Input should", "must")
    return Mistake(place, f"{demand}, got {'nothing' if given is None else reprlib.repr(given)}")


def _node_at(model: type[schema.Node], place: Place) -> type[schema.Node]:
    """The part of the schema that describes the mapping at `place`."""
    match place:
        case ():
            return model
        case ("known_bad", *_):
            return schema.KnownBad
        case ("cache_formats", *_):
            return schema.CacheFormats
        case ("ops", _, _):
            return version1.Rule
        case ("kernels", _, _):
            return schema.Rule
        case ("architectures", _, _, _):
            return schema.Choice
        case ("ops", _, _, "needs"):
            return version1.Needs
        case ("kernels", _, _, "needs"):
            return schema.Needs
        case ("kernels", _, _, "needs", "install", _):
            return schema.Install
    return schema.Condition


def _refusal(document: YamlSource, source: str, mistakes: list[Mistake]) -> MatrixError:
    located = {
        (mistake.line or document.line_of(mistake.place), f"{_name(document.data, mistake.place)}: {mistake.text}")
        for mistake in (*document.mistakes[:MISTAKES_SOUGHT], *mistakes)
    }
    lines = [f"{source}:{line}: {printable(text[:LONGEST_LINE])}" for line, text in sorted(located)]
    if len(lines) > MISTAKES_SHOWN:
        lines[MISTAKES_SHOWN:] = [f"and {len(lines) - MISTAKES_SHOWN} more"]
    return MatrixError("\n".join(lines))


def _name(data: Any, place: Place) -> str:
    """`place` for a reader, who knows a rule by its id and a known-bad build by its distribution."""
    for sections, depth, noun, key in LABELLED:
        if place and place[0] in sections and len(place) >= depth and isinstance(position := place[depth - 1], int):
            try:
                label = functools.reduce(lambda node, step: node[step], place[:depth], data)[key]
            except (LookupError, TypeError):
                label = None
            if not label or not isinstance(label, str):
                label = f"number {position + 1} of {place[depth - 2]}"
            return ": ".join(filter(None, (f"{noun} {label}", ".".join(map(str, place[depth:])))))
    return ".".join(map(str, place))
