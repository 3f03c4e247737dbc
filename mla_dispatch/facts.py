"""The words that a capability matrix is written in. Free of torch, so that the decision stays pure."""

from typing import Literal, NamedTuple

Fact = int | str | bool
Scales = Literal["pow2", "arbitrary"]

FP8_DS_MLA = "fp8_ds_mla"
BF16 = "bf16"
CACHE_FORMATS = (FP8_DS_MLA, BF16)

INDEX_FP8 = "fp8"
INDEX_FP4 = "fp4"
INDEX_FORMATS = (INDEX_FP8, INDEX_FP4)

OPS = ("write", "scores", "top_k", "attend")

# Route name -> (op, kind of batch). The fastest indexer depends on the kind, so `scores` is routed once for each.
ROUTES = {
    "write": ("write", "decode"),
    "scores": ("scores", "decode"),
    "scores.speculative": ("scores", "speculative"),
    "scores.ragged": ("scores", "ragged"),
    "top_k": ("top_k", "decode"),
    "attend": ("attend", "decode"),
}


class Feature(NamedTuple):
    """Something that a kernel does only if it says so."""

    ops: tuple[str, ...]  # whose kernels must declare it, where a problem has it
    meaning: str


FEATURES = {
    "deterministic": Feature(OPS, "the same inputs give the same bits"),
    "arbitrary_scales": Feature(("attend",), "FP8 scales that are not powers of two"),
    "strided_pages": Feature(("write", "scores", "attend"), "pages that lie any distance apart"),
    "padded_rows": Feature(("write", "attend"), "rows that keep room for a RoPE part that the model lacks"),
}

# All that a version 1 matrix could speak of, and so all that one offers.
VERSION_1_FEATURES = ("deterministic", "arbitrary_scales", "strided_pages", "padded_rows")
VERSION_1_FORMATS = (FP8_DS_MLA, BF16, INDEX_FP8, INDEX_FP4)
