"""Everything the library raises or warns about on purpose."""


class MLADispatchError(Exception):
    """Base of every error that the library raises on purpose."""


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


def require_positive_int(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ConfigError(f"{name} must be a positive integer, got {value!r}")
