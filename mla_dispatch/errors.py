"""Everything the library raises or warns about on purpose."""


class MLADispatchError(Exception):
    """Base of every error that the library raises on purpose."""

    def __str__(self) -> str:
        return printable(super().__str__(), keep="\n")


class ConfigError(MLADispatchError, ValueError):
    """A model config, an option or a stored file is wrong."""


class MatrixError(ConfigError):
    """A capability matrix is malformed."""


class InputError(MLADispatchError, ValueError):
    """An argument of an op is wrong. Nothing has been written."""


class NoKernelError(MLADispatchError, RuntimeError):
    """No kernel that the options allow can run an op."""


class CaptureError(MLADispatchError, RuntimeError):
    """Something that cannot be replayed was called during CUDA graph capture."""


class FallbackWarning(UserWarning):
    """A plan uses the torch indexer, which is slow and cannot be captured."""


def printable(text: str, keep: str = "") -> str:
    """With control characters spelled out, so that a name from a file cannot drive the terminal."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def require_positive_int(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ConfigError(f"{name} must be a positive integer, got {value!r}")
