"""A config's values, each checked as it is read."""

import math
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from mla_dispatch.errors import ConfigError

MOST = 2**31 - 1
MOST_LAYERS = 4096
FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class Config:
    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = {str(key): value for key, value in values.items() if value is not None}
        self.unhonoured: list[str] = []  # a sentence for each key that the specs leave out

    def __contains__(self, key: str) -> bool:
        return key in self.values

    @property
    def family(self) -> str:
        name = self.values.get("model_type")
        return name[:60] if isinstance(name, str) else ""

    @contextmanager
    def noting_errors(self) -> Iterator[None]:
        """Around a rule without which the rest of the config still describes a layer."""
        try:
            yield
        except ConfigError as error:
            self.unhonoured.append(str(error))

    def refusal(self, key: str, why: str) -> ConfigError:
        return ConfigError(f"the config's {key[:80]} is {shown(self.values.get(key))}, {why}")

    def number(self, key: str) -> float:
        if key not in self:
            raise ConfigError(f"the config has no {key}; add it, or build the ModelSpec by hand")
        return _number(key, self.values[key])

    def whole(self, key: str, default: int | None = None, *, least: int = 1, most: int = MOST) -> int:
        if default is not None and key not in self:
            return default
        self.number(key)
        return _whole(key, self.values[key], least, most)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.values.get(key, default)
        spelling = (value if isinstance(value, str) else shown(value)).strip().lower()
        if spelling not in FLAGS:
            raise ConfigError(f"the config's {key} must be true or false, got {shown(value)}")
        return FLAGS[spelling]

    def section(self, key: str) -> "Config":
        value = self.values.get(key) or {}
        if not isinstance(value, Mapping):
            raise ConfigError(f"the config's {key} must be an object or null, got {shown(value)}")
        if len(value) > MOST_LAYERS:
            raise ConfigError(f"the config's {key} must have at most {MOST_LAYERS} keys, got {len(value)}")
        return Config(value)

    def entries(self, key: str, at_least: int = 0) -> list[Any]:
        value = self.values.get(key, [])
        if not isinstance(value, list | tuple) or len(value) > MOST_LAYERS:
            raise ConfigError(f"the config's {key} must be a list of at most {MOST_LAYERS} entries, got {shown(value)}")
        if key in self and len(value) < at_least:
            raise ConfigError(f"the config's {key} has {len(value)} entries, and the model has {at_least} layers")
        return list(value)

    def wholes(self, key: str, at_least: int = 0, *, least: int = 0) -> list[int]:
        values = [int(value) if isinstance(value, bool) else value for value in self.entries(key, at_least)]
        return [_whole(f"{key}[{place}]", value, least, MOST) for place, value in enumerate(values)]

    def choices(self, key: str, meanings: Mapping[str, str], at_least: int = 0) -> list[str]:
        values = self.entries(key, at_least)
        for value in values:
            if not isinstance(value, str) or value not in meanings:
                raise ConfigError(f"the config's {key} holds {shown(value)}; mla-dispatch knows {', '.join(meanings)}")
        return [meanings[value] for value in values]


def shown(value: object) -> str:
    """Short, whatever the value's size."""
    brief = reprlib.Repr()
    brief.maxlevel = 2
    with suppress(ValueError):  # an int of thousands of digits
        return brief.repr(value)
    return f"a huge {type(value).__name__}"


def _number(key: str, value: Any) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and math.isfinite(number := float(value)):
            return number
    raise ConfigError(f"the config's {key} must be a number, got {shown(value)}")


def _whole(key: str, value: object, least: int, most: int) -> int:
    number = _number(key, value)
    if not number.is_integer() or not least <= number <= most:
        bound = f"at most {most}" if number > most else f"at least {least}"
        raise ConfigError(f"the config's {key} must be a whole number of {bound}, got {shown(value)}")
    return int(number)
