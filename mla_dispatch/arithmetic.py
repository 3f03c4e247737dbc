"""Whole-number helpers."""

from collections.abc import Iterator


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def pieces(start: int, stop: int, most: int) -> Iterator[slice]:
    return (slice(first, min(first + most, stop)) for first in range(start, stop, most))
