"""Reads back what went into a report's decision, for `doctor --env`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveInt

from mla_dispatch.cli.doctor.question import Question
from mla_dispatch.documents import read_object
from mla_dispatch.probing.environment import Environment, Record, require_version

REPORT_VERSION = 1

Bands = Annotated[list[tuple[PositiveInt | None, str]], Field(max_length=1024)]


class Recording(Record):
    """A bare environment has none of the rest."""

    environment: Environment
    question: Question | None = None
    tuning: dict[str, Bands] = Field(default_factory=dict)
    vllm: str | None = None
    sglang: str | None = None
    mla_dispatch: str | None = None
    matrix_digest: str | None = None
    unknown_keys: tuple[str, ...] = ()


def read_recording(path: Path) -> Recording:
    document = read_object(path, "Record one with `mla-dispatch doctor --json`")
    require_version(document, REPORT_VERSION, str(path))
    environment = Environment.from_document(document, str(path))
    if "environment" not in document:
        document = {"environment": document}
    recording = Recording.parse({**document, "environment": environment}, str(path))
    known = recording.model_dump(mode="json", include={"environment", "question"})
    unknown = (key for part in known for key in _unknown_keys(document.get(part), known[part], part))
    return recording.model_copy(update={"unknown_keys": tuple(dict.fromkeys(unknown))})


def _unknown_keys(given: object, known: object, place: str) -> Iterator[str]:
    if isinstance(given, dict) and isinstance(known, dict):
        for key, value in given.items():
            yield from _unknown_keys(value, known[key], f"{place}.{key}") if key in known else [f"{place}.{key}"]
    elif isinstance(given, list) and isinstance(known, list):
        for item, kept in zip(given, known, strict=False):
            yield from _unknown_keys(item, kept, place)
