"""Where verdicts and tuning results are kept between runs."""

import os
from pathlib import Path


def state_directory() -> Path:
    if home := os.environ.get("MLA_DISPATCH_HOME"):
        return Path(os.path.expanduser(home))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "mla-dispatch"


def write_atomically(path: Path, text: str) -> None:
    """Ranks start together, so none may see another's half-written file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.urandom(8).hex()}.partial")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
