"""Reads the JSON files that people hand us: model configs, environments and reports."""

import json
import re
from pathlib import Path
from typing import Any

from mla_dispatch.errors import ConfigError

MAX_BYTES = 64 << 20  # far above any config, and keeps a weights file given by mistake out of memory


def read_object(path: Path, advice: str) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {getattr(error, 'strerror', error)}. {advice}") from error
    if len(text) > MAX_BYTES:
        raise ConfigError(f"{path} is larger than {MAX_BYTES >> 20} MiB. {advice}")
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
    if fenced := re.fullmatch(r"```\w*(.*)```", text.strip(), re.DOTALL):  # as copied from a bug report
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
