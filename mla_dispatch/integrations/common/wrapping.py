"""Puts a hook around one of an engine's functions."""

import functools
from collections.abc import Callable
from typing import Any


def wrap(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """`hook` gets the engine's own function, and then its arguments."""
    stock = getattr(owner, name)
    setattr(owner, name, functools.wraps(stock)(lambda *arguments, **options: hook(stock, *arguments, **options)))
