"""The SGLang plugin. SGLang calls `register` in each of its processes; nothing here imports SGLang until it is on."""

from importlib import import_module

from mla_dispatch.integrations.common.signatures import Installed, find_engine
from mla_dispatch.integrations.sglang.compatibility import KNOWN, TESTED_VERSION
from mla_dispatch.state import switch

__all__ = ["register", "status"]

SWITCH = "MLA_DISPATCH_SGLANG"


def register() -> None:
    """Takes over SGLang's sparse attention if MLA_DISPATCH_SGLANG=1. Calling it again does nothing more.

    SGLang logs a plugin's Exception and serves without the plugin, so a failure here is a SystemExit.
    """
    if not switch(SWITCH):
        return
    installed = find_engine("sglang", KNOWN)
    if installed is None:
        raise SystemExit(f"{SWITCH} is set, and SGLang is not installed; install sglang=={TESTED_VERSION}")
    if installed.mismatches:
        raise SystemExit(_describe(installed))
    try:
        import_module("mla_dispatch.integrations.sglang.hooks").install()
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise SystemExit(f"the mla-dispatch plugin cannot start ({cause}); mend that, or unset {SWITCH}") from error


def status() -> str | None:
    """Whether the plugin fits the installed SGLang, or None without one. It reads SGLang's source and imports none."""
    installed = find_engine("sglang", KNOWN)
    return None if installed is None else _describe(installed)


def _describe(installed: Installed) -> str:
    return installed.describe("SGLang", TESTED_VERSION, SWITCH, "sglang serve --model-path MODEL")
