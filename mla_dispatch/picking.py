"""Which keys a token sees, and how its picks become slots. Both are fixed for a plan, so kernels compile them in."""

from typing import TYPE_CHECKING, NamedTuple, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

SLOT_ALIGNMENT = 128  # of a row that has grown to hold a tail, as in the engines

Rows = TypeVar("Rows", int, "Tensor")


class Visibility(NamedTuple):
    """How many rows stand for a request's first n tokens, where `span` of every `period`, from `start` on, add one.

    With m = max(n - lag, 0), that is m // period * span + clamp(m % period - start, 0, span).
    """

    period: int = 1
    start: int = 0
    span: int = 1
    lag: int = 0

    @classmethod
    def every(cls, ratio: int, lag: int = 0) -> "Visibility":
        """A row for each complete group of `ratio` tokens."""
        return cls(ratio, ratio - 1, 1, lag)

    def count(self, tokens: "Tensor") -> "Tensor":  # type: ignore[override]
        if self == EVERY_TOKEN:
            return tokens.clamp(min=0)
        shifted = (tokens.clamp(min=0) - self.lag).clamp(min=0)
        return shifted // self.period * self.span + (shifted % self.period - self.start).clamp(0, self.span)

    def position(self, rows: Rows) -> Rows:
        """Of the token that adds each row."""
        return rows // self.span * self.period + rows % self.span + self.start + self.lag


EVERY_TOKEN = Visibility()


class Picking(NamedTuple):
    """A row of `width` slots: those of the picks, then the tail, then -1.

    A pick stands for `group` tokens in a row. With groups, the tail is every token after the last visible group.
    """

    count: int  # type: ignore[assignment]
    width: int
    visibility: Visibility = EVERY_TOKEN
    first: int = 0  # the first and last keys that a token sees are among its picks, whatever their scores
    last: int = 0
    group: int = 1
