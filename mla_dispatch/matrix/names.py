"""The ops, backends and kernels that a matrix may name."""

OPS = ("write", "scores", "top_k", "attend")
BACKENDS = ("flashmla", "flashinfer", "deepgemm", "cuda", "triton", "torch")
VENDORS = ("flashmla", "flashinfer", "deepgemm")
LAST_RESORT = "torch"

# The fastest indexer depends on the kind of batch, so `scores` is routed once for each.
# Route name -> (op, kind of batch).
ROUTES = {
    "write": ("write", "decode"),
    "scores": ("scores", "decode"),
    "scores.speculative": ("scores", "speculative"),
    "scores.ragged": ("scores", "ragged"),
    "top_k": ("top_k", "decode"),
    "attend": ("attend", "decode"),
}

# Kernel "x.y" is made by the function `y` of the module `mla_dispatch.backends.x_ops`.
KERNELS = {
    "write": ("triton.write", "torch.write"),
    "scores": ("deepgemm.scores", "cuda.scores", "triton.scores", "torch.scores"),
    "top_k": ("cuda.top_k", "triton.top_k", "torch.top_k"),
    "attend": (
        "flashinfer.packed_decode",
        "flashinfer.trtllm_decode",
        "flashmla.sparse_decode",
        "flashmla.sparse_prefill",
        "cuda.attend",
        "cuda.attend_wide",
        "cuda.attend_slim",
        "triton.attend",
        "torch.attend",
    ),
}
