"""Which command to advise. None is better than one that does nothing, cannot resolve or breaks what is installed."""

import shlex

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from mla_dispatch.matrix.schema import Needs
from mla_dispatch.probing.environment import Environment


def install_command(needs: Needs, environment: Environment) -> str | None:
    toolchain = environment.toolchain
    for install in needs.install:
        if (
            (install.torch is None or matches(toolchain.torch, install.torch))
            and (install.cuda is None or matches(toolchain.torch_cuda, install.cuda))
            and not any(_is_installed(text, environment) for text in install.unless)
        ):
            return install.command
    return None


def if_safe(fix: str | None, environment: Environment) -> str | None:
    """Engines pin torch and every library that we use, and vLLM takes an installed DeepGEMM before its own."""
    if fix is None or "pip " not in fix:
        return fix
    try:
        words = shlex.split(fix.partition("pip install ")[2])
    except ValueError:
        words = []
    wanted = [word for word in words if not word.startswith("-")]
    satisfied = wanted and "--force-reinstall" not in words and all(_is_installed(w, environment) for w in wanted)
    return None if satisfied or environment.engines else fix


def is_build(name: str | None, version: str | None, wanted: str, specifier: str) -> bool:
    return canonicalize_name(name or "") == canonicalize_name(wanted) and matches(version, specifier)


def matches(version: str | None, specifier: str) -> bool:
    try:
        return SpecifierSet(specifier).contains(Version(version or "").public, prereleases=True)
    except ValueError:
        return False


def parse_requirement(text: str) -> Requirement | None:
    try:
        return Requirement(text)
    except (ValueError, RecursionError):
        return None


def _is_installed(text: str, environment: Environment) -> bool:
    wanted = parse_requirement(text)
    return wanted is not None and any(
        is_build(*found, wanted.name, str(wanted.specifier)) for found in environment.installed.items()
    )
