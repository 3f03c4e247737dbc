"""Reads the files that people hand us: model configs, matrices, environments and reports."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mla_dispatch.errors import ConfigError

MAX_BYTES = 64 << 20  # far above any config, and keeps a weights file given by mistake out of memory


def read_bounded(path: Path, limit: int, refusal: Callable[[str], ConfigError]) -> bytes:
    try:
        # Opening a named pipe that nobody writes to would wait for good.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            os.set_blocking(file.fileno(), True)
            content = file.read(limit + 1)
    except (OSError, ValueError) as error:
        raise refusal(str(getattr(error, "strerror", error))) from error
    if len(content) > limit:
        raise refusal(f"it is larger than {limit >> 20} MiB")
    return content


def read_object(path: Path, advice: str) -> dict[str, Any]:
    text = read_bounded(path, MAX_BYTES, lambda cause: ConfigError(f"cannot read {path}: {cause}. {advice}"))
    return parse_object(text, str(path))


def parse_object(text: str | bytes, source: str) -> dict[str, Any]:
    if isinstance(text, bytes):
        # Only ASCII keys and numbers matter, so a name saved in a legacy code page need not stop us.
        text = text.decode(json.detect_encoding(text), errors="replace")
    if not isinstance(text, str):
        raise ConfigError(f"{source} must be JSON text, got {type(text).__name__}")
    text = text.removeprefix("\ufeff")
    if not text.strip():
        raise ConfigError(f"{source} is empty")
    if text.startswith("version https://git-lfs"):
        raise ConfigError(f"{source} is a Git LFS pointer; fetch the file with `git lfs pull`")
    if fenced := re.fullmatch(r"```\w*+(.*)```", text.strip(), re.DOTALL):  # as copied from a bug report
        text = fenced[1]
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        near = text[max(0, error.pos - 20) : error.pos + 20]
        raise ConfigError(f"{source} is not valid JSON: {error}, near {near!r}") from error
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{source} is not valid JSON: {error}") from error
    if not isinstance(document, dict):
        raise ConfigError(f"{source} must hold a JSON object, got a {type(document).__name__}")
    return document


def expand_home(path: str | os.PathLike[str]) -> Path:
    try:
        return Path(os.path.expanduser(os.fsdecode(path)))
    except ValueError as error:  # a NUL in a user's name
        raise ConfigError(f"cannot read {path!r}: {error}") from error
