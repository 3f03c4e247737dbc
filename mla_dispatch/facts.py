"""The words that a capability matrix is written in. Free of torch, so that the decision stays pure."""

from typing import Literal, NamedTuple

Fact = int | str | bool
Scales = Literal["pow2", "arbitrary"]

FP8_DS_MLA = "fp8_ds_mla"
FP8_V4 = "fp8_v4"
BF16 = "bf16"
CACHE_FORMATS = (FP8_DS_MLA, FP8_V4, BF16)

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
    "scores.candidates": ("scores", "candidates"),  # of any batch, over its candidate blocks alone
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
    "batch_invariant": Feature(("scores", "top_k", "attend"), "a token's bits do not depend on its batch"),
    "other_page_size": Feature(("write", "attend"), "a pool whose pages are not of the plan's size"),
    "other_value_dim": Feature(("attend",), "a V that is not the latent"),
    "sinks": Feature(("attend",), "a sink logit for each head"),
    "window": Feature(("attend",), "a second pool under the same softmax"),
    "visibility": Feature(("scores", "top_k"), "fewer keys than tokens"),
    "groups": Feature(("write", "top_k"), "a key for each group of tokens"),
    "forced": Feature(("top_k",), "first and last keys that are always picked"),
    "candidates": Feature(("scores",), "scores of candidate blocks alone"),
    # Shortcuts. They are never demanded: for a kernel that lacks one, the plan does that work first.
    "split_query": Feature(("attend",), "reads the query's two halves in place"),
    "narrow_slots": Feature(("attend",), "takes slot lists narrower than planned"),
    "positions": Feature(("top_k",), "gives the picks' positions beside their slots"),
    "short_rows": Feature(("top_k",), "reads no score of a row whose keys are all picked"),
    "selects": Feature(("scores",), "picks too, for a batch whose scores might not fit the plan's buffer"),
    "device_map": Feature(("scores",), "scores a ragged batch whose query lengths the host does not know"),
    "by_shape": Feature(
        ("scores", "attend"), "prepares itself for each token count and cache, so warm-up runs them all"
    ),
}

# All that a version 1 matrix could speak of, and so all that one offers.
VERSION_1_FEATURES = ("deterministic", "arbitrary_scales", "strided_pages", "padded_rows")
VERSION_1_FORMATS = (FP8_DS_MLA, BF16, INDEX_FP8, INDEX_FP4)
