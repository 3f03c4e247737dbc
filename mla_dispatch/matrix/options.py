"""What the user asked of the decision."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from mla_dispatch.errors import ConfigError
from mla_dispatch.facts import OPS
from mla_dispatch.matrix.names import BACKENDS

# Route name -> (the most tokens, or None for the rest; rule id), in rising order of tokens.
Tuning = Mapping[str, Sequence[tuple[int | None, str]]]


@dataclass(frozen=True)
class Options:
    forced: Mapping[str, str] = field(default_factory=dict)  # op -> backend
    disabled: Mapping[str, str] = field(default_factory=dict)  # backend -> what disabled it
    strict: bool = False
    tuning: Tuning = field(default_factory=dict)

    @classmethod
    def from_arguments(
        cls,
        backends: Mapping[str, str] | None = None,
        disable: Iterable[str] | None = (),
        strict: bool = False,
    ) -> Self:
        """Checks the names, and adds those in MLA_DISPATCH_DISABLE."""
        if backends is not None and not isinstance(backends, Mapping):
            raise ConfigError(f"backends must be a dict such as {{'attend': 'triton'}}, got {backends!r}")
        if not isinstance(disable, Iterable | None):
            raise ConfigError(f"disable must be a list such as ['flashmla'], got {disable!r}")
        forced = {}
        for op, backend in (backends or {}).items():
            if op not in OPS:
                raise ConfigError(f"backends names the unknown op {op!r}; the ops are {', '.join(OPS)}")
            forced[op] = _backend_name(backend, "backends")
        disabled = {}
        variable = "MLA_DISPATCH_DISABLE"
        for origin, names in (("disable=", disable or ()), (variable, os.environ.get(variable, ""))):
            for name in names.replace(",", " ").split() if isinstance(names, str) else names:
                disabled[_backend_name(name, origin)] = origin
        return cls(forced, disabled, strict)


def _backend_name(name: object, origin: str) -> str:
    cleaned = str(name).strip().lower()
    if cleaned not in BACKENDS:
        raise ConfigError(f"{origin} names the unknown backend {name!r}; the backends are {', '.join(BACKENDS)}")
    return cleaned
