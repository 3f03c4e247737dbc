"""What lasts beyond a call: the folder of verdicts and tunings, and the switches in the environment."""

import os
from pathlib import Path


def switch(name: str, default: bool = False) -> bool:
    value = os.environ.get(name, "").strip().lower()
    return value not in ("0", "false", "no", "off") if value else default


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
