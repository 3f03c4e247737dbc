"""Finds a module, and the distribution that it came from, without importing it."""

import importlib.metadata
import importlib.util
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Installation:
    module: str
    folder: Path | None  # None for a module that was made in memory
    site: Path | None  # the entry of sys.path that holds it

    def files(self, *patterns: str) -> list[Path]:
        folder = self.folder
        return [] if folder is None else [file for pattern in patterns for file in sorted(folder.glob(pattern))]

    def distribution(self, pattern: str) -> tuple[str | None, str | None]:
        """The name and version of the distribution that matches `pattern`. Forks share import names."""
        found = distributions(pattern, [str(self.site)]) or distributions(pattern, sys.path)
        stamps = [file.read_text().strip() for file in self.files("VERSION")]
        found.sort(key=lambda entry: entry[1] not in stamps)  # two that were installed over each other
        return found[0] if found else (None, None)


def locate(module: str) -> Installation | None:
    """None when it is not installed. Parent packages are not imported."""
    top, *rest = module.split(".")
    if sys.modules.get(module) is not None and not getattr(sys.modules[module], "__file__", None):
        return Installation(module, None, None)
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    if not rest and spec.origin and spec.submodule_search_locations is None:
        return Installation(module, None, Path(spec.origin).parent)
    for root in map(Path, spec.submodule_search_locations or ()):
        path = root.joinpath(*rest)
        # A folder without __init__.py is a checkout, or what an uninstall left behind.
        if (path / "__init__.py").is_file():
            return Installation(module, path, root.parent)
        if rest and path.with_suffix(".py").is_file():
            return Installation(module, path.parent, root.parent)
    return None


def distributions(pattern: str, sites: list[str]) -> list[tuple[str, str]]:
    """(name, version) of each distribution whose name, spelled with underscores, matches `pattern`."""
    found = []
    for site in sites:
        for path in sorted(Path(site).glob("*-info")):
            name = path.stem.partition("-")[0].lower()
            with suppress(OSError, ValueError, KeyError, TypeError):  # what an interrupted install left behind
                if re.fullmatch(pattern, name) and (version := importlib.metadata.PathDistribution(path).version):
                    found.append((name.replace("_", "-"), version))
    return found
