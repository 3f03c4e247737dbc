"""The byte layout of every cache: a class for each."""

from mla_dispatch.formats.base import IndexLayout, KVLayout
from mla_dispatch.formats.bf16 import Bf16
from mla_dispatch.formats.fp8_ds_mla import Fp8DsMla
from mla_dispatch.formats.fp8_v4 import WIDTHS, Fp8V4
from mla_dispatch.formats.index import IndexFp4, IndexFp8

KV_LAYOUTS: dict[str, type[KVLayout]] = {Fp8DsMla.name: Fp8DsMla, Fp8V4.name: Fp8V4, Bf16.name: Bf16}
INDEX_LAYOUTS: dict[str, type[IndexLayout]] = {IndexFp8.name: IndexFp8, IndexFp4.name: IndexFp4}


def format_for(name: str, latent_dim: int, rope_dim: int) -> str:
    """The engines say fp8_ds_mla for DeepSeek-V4's rows too."""
    return Fp8V4.name if name == Fp8DsMla.name and (latent_dim, rope_dim) == WIDTHS else name
