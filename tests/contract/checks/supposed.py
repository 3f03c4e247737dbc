"""Plans on the CPU, routed as on the GPU that CONTRACT_SM names."""

import os

import torch

import mla_dispatch as md
from mla_dispatch import reference
from mla_dispatch.probing.cards import suppose
from tests.vendors.cases import spec_of

SM = int(os.environ["CONTRACT_SM"])
SM_COUNT = 132


def plan_on(
    op, backend, dtype="fp8", *, page_size=64, max_tokens=2048, max_context=4096, index_cache_dtype="fp8", **spec
):
    environment = suppose(md.probe("cpu"), SM)
    # No extension runs here, so it does not matter which torch a build was made for.
    environment = environment.model_copy(update={"toolchain": environment.toolchain.model_copy(update={"torch": None})})
    return md.plan(
        spec_of(**spec),
        dtype,
        device="cpu",
        page_size=page_size,
        max_tokens=max_tokens,
        max_context=max_context,
        index_cache_dtype=index_cache_dtype,
        backends={op: backend},
        disable=["triton", "cuda", *({"flashmla", "flashinfer", "deepgemm"} - {backend})],
        environment=environment,
    )


def attend_rows(q, rows, softmax_scale, sink=None):
    """One token against dequantized rows: the output, and a natural-log LSE that leaves the sink out."""
    logits = softmax_scale * q.float() @ rows.float().T
    out, lse = logits.softmax(-1) @ rows[:, :512].float(), logits.logsumexp(-1)
    return out if sink is None else out * (lse - sink).sigmoid()[:, None], lse


def read_rows(kv, slots, exponent_only=False, width=576):
    """Of a cache with an axis for its one head. Like the kernels, it does not stop at the cache's bounds: it fails."""
    kv = kv.flatten(1, 2)
    assert ((slots >= 0) & (slots < kv.shape[0] * kv.shape[1])).all(), "illegal memory access"
    if kv.shape[2] == 584:
        return reference.read_kv(kv, slots, 448, 64)
    rows = kv[slots.long() // kv.shape[1], slots.long() % kv.shape[1]]
    if exponent_only:
        rows[:, 512:528] = (rows[:, 512:528].view(torch.int32) & 0x7F800000).view(torch.uint8)
    return reference.read_kv(rows[None], torch.arange(len(rows)), 512, width - 512)


def with_arbitrary_scales(plan, cache):
    kv = cache.kv.clone()
    kv[1:, :, 512:528] = (kv[1:, :, 512:528].view(torch.float32) * 0.75).view(torch.uint8)
    return plan.wrap_cache(kv, None)
