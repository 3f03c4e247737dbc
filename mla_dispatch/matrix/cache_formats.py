"""Turns the spellings of a cache dtype into a format."""

from mla_dispatch.errors import ConfigError
from mla_dispatch.matrix.schema import Matrix


def spelling(dtype: object) -> str:
    return str(dtype).strip().lower().removeprefix("torch.")


def resolve_cache_format(matrix: Matrix, dtype: object, sm: int | None) -> tuple[str, str]:
    """The format, and why."""
    table, name = matrix.cache_formats, spelling(dtype)
    if name == "auto":
        chosen = table.auto_by_sm.get(sm or 0, table.auto)
        return chosen, f"'auto' is {chosen} on {'the CPU' if sm is None else f'SM{sm}'}"
    if name in table.refused:
        raise ConfigError(f"kv_cache_dtype {name} is refused: {table.refused[name]}")
    if name not in table.aliases:
        raise ConfigError(f"kv_cache_dtype {dtype!r} is unknown; use one of auto, {', '.join(table.aliases)}")
    chosen = table.aliases[name]
    return chosen, "as requested" if chosen == name else f"'{name}' is a spelling of {chosen}"


def resolve_index_format(matrix: Matrix, dtype: object) -> str:
    aliases = matrix.cache_formats.index_aliases
    if spelling(dtype) not in aliases:
        raise ConfigError(f"index_cache_dtype {dtype!r} is unknown; use one of {', '.join(aliases)}")
    return aliases[spelling(dtype)]
