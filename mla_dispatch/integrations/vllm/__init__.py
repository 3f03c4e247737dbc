"""The vLLM plugin. vLLM calls `register` in each of its processes; nothing here imports vLLM until it is turned on."""

import functools
import sys
from typing import Any

from mla_dispatch.errors import ConfigError
from mla_dispatch.integrations.common.signatures import Installed, find_engine
from mla_dispatch.integrations.vllm.compatibility import KNOWN, SWITCH, TESTED_VERSION
from mla_dispatch.state import switch

__all__ = ["register", "status"]


def register() -> None:
    """Takes over vLLM's sparse attention if MLA_DISPATCH_VLLM=1. Calling it again does nothing more."""
    if not switch(SWITCH):
        _name_the_switch_when_custom_is_missing()
        return
    installed = find_engine("vllm", KNOWN)
    if installed is None:
        raise ConfigError(f"{SWITCH} is set, and vLLM is not installed; install vllm=={TESTED_VERSION}")
    if installed.mismatches:
        raise ConfigError(_describe(installed))
    from mla_dispatch.integrations.vllm.hooks import install

    install(_describe(installed))


def status() -> str | None:
    """Whether the plugin fits the installed vLLM, or None without one. It reads vLLM's source and imports none."""
    installed = find_engine("vllm", KNOWN)
    return None if installed is None else _describe(installed)


def _describe(installed: Installed) -> str:
    return installed.describe("vLLM", TESTED_VERSION, SWITCH, "vllm serve MODEL")


def _name_the_switch_when_custom_is_missing() -> None:
    """All that the plugin does while off, on any vLLM: it adds a sentence to an error."""
    backends: Any = getattr(sys.modules.get("vllm.v1.attention.backends.registry"), "AttentionBackendEnum", None)
    if (stock := getattr(backends, "get_path", None)) is None or hasattr(stock, "__wrapped__"):
        return

    @functools.wraps(stock)
    def get_path(backend: Any, *arguments: Any, **options: Any) -> str:
        try:
            return stock(backend, *arguments, **options)
        except ValueError as error:
            raise ValueError(f"{error}. If you meant mla-dispatch, set {SWITCH}=1 on every node") from None

    backends.get_path = get_path
