"""The vLLM plugin. vLLM calls `register` in each of its processes; nothing here imports vLLM until it is turned on."""

import os

from mla_dispatch.errors import ConfigError
from mla_dispatch.integrations.vllm.compatibility import TESTED_VERSION, Installed, find_vllm

__all__ = ["register", "status"]

SWITCH = "MLA_DISPATCH_VLLM"


def register() -> None:
    """Offers the backend to vLLM if MLA_DISPATCH_VLLM=1. Calling it again does nothing more."""
    if not _turned_on():
        return
    installed = find_vllm()
    if installed is None:
        raise ConfigError(f"{SWITCH} is set, and vLLM is not installed; install vllm=={TESTED_VERSION}")
    if installed.mismatches:
        raise ConfigError(_describe(installed))
    from mla_dispatch.integrations.vllm.hooks import install

    install(_describe(installed))


def status() -> str | None:
    """What the plugin would say at vLLM's start-up, or None without vLLM. It reads vLLM's source and imports none."""
    installed = find_vllm()
    return None if installed is None else _describe(installed)


def _turned_on() -> bool:
    return os.environ.get(SWITCH, "").strip().lower() in ("1", "true", "yes", "on")


def _describe(installed: Installed) -> str:
    if installed.mismatches:
        return (
            f"vLLM {installed.version} has signatures that the mla-dispatch plugin does not know: "
            f"{'; '.join(installed.mismatches)}. Install vllm=={TESTED_VERSION}, or leave {SWITCH} unset"
        )
    same = installed.version.partition("+")[0] == TESTED_VERSION
    fit = "fits" if same else f"was tested with {TESTED_VERSION} only, and knows the signatures of"
    use = "on; choose it with" if _turned_on() else f"off; turn it on with {SWITCH}=1 and"
    return f"the mla-dispatch plugin {fit} vLLM {installed.version}. It is {use} --attention-backend CUSTOM"
