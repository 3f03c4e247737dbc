"""Lists the rules that this machine can run, and makes a plan that uses one of them."""

import functools
from dataclasses import dataclass, fields, replace

import pytest
import torch

import mla_dispatch as md
from mla_dispatch.facts import OPS, ROUTES
from mla_dispatch.matrix.decision import Band
from mla_dispatch.matrix.loading import load_matrix
from mla_dispatch.matrix.names import VENDORS
from mla_dispatch.matrix.obstacles import unmet
from mla_dispatch.matrix.options import Options
from mla_dispatch.probing.cards import CARDS
from mla_dispatch.problem import CacheTraits
from mla_dispatch.runtime.planner import Request, decide_request

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
TOPK = 2048 if ON_GPU else 128
MATRIX = load_matrix()


@dataclass(frozen=True)
class Shape:
    """A model and its cache. Each one costs a compile, so tests share them."""

    heads: int = 16
    index_heads: int = 64
    topk: int = TOPK
    rope: int = 64
    dtype: str = "fp8"
    index_dtype: str = "fp8"
    page: int = 64
    scales: str = "pow2"
    strided: bool = False
    padded: bool = False
    deterministic: bool = False
    sm120_tiles: bool = False
    latent: int = 512
    sinks: bool = False
    window: int = 0
    ratio: int = 1
    groups: str | None = None
    first: int = 0
    last: int = 0
    blocks: int = 0  # candidates, of 8 entries each
    other_pages: bool = False
    invariant: bool = False

    def __str__(self):
        changed = [(f.name, getattr(self, f.name)) for f in fields(self) if getattr(self, f.name) != f.default]
        return ",".join(name if value is True else f"{name}_{value}" for name, value in changed) or "base"

    @property
    def spec(self):
        attention = {"value_dim": 512, "sinks": self.sinks, "window": self.window}
        rules = {"index_ratio": self.ratio, "index_groups": self.groups, "index_first": self.first}
        rules |= {
            "index_last": self.last,
            "candidate_blocks": self.blocks,
            "candidate_block_size": 8 * bool(self.blocks),
        }
        return md.ModelSpec(
            self.heads, self.index_heads, self.topk, 0.1352, self.latent, self.rope, **attention, **rules
        )

    @property
    def group(self):
        return self.ratio if self.groups else 1

    def slots_held(self, tokens):
        return max(tokens, 0) // (self.ratio // self.group)

    def keys_seen(self, tokens):
        return max(tokens - (self.groups == "own"), 0) // self.ratio

    @property
    def traits(self):
        return CacheTraits(self.scales, self.strided, self.padded, self.other_pages)


BASE = Shape()


def gpu_only(*values):
    """Values too large or too many for the interpreter."""
    return list(values) if ON_GPU else []


def op_of(rule):
    return next(op for op in OPS if rule in MATRIX.rules(op))


def is_ours(rule):
    """Only our own kernels promise to survive slots and pages outside the cache."""
    return rule.backend not in VENDORS


@functools.cache
def _environment(sm120_tiles):
    if not sm120_tiles:
        return md.probe(DEVICE)
    probed = _environment(False)
    gpu = probed.gpu.model_copy(update={"shared_memory": CARDS[120][2]})
    return probed.model_copy(update={"gpu": gpu})


@functools.cache
def _decide(op, backend, shape, traits, max_tokens=512, max_context=131072):
    request = Request(
        shape.spec,
        Options(forced={op: backend}),
        shape.dtype,
        shape.index_dtype,
        page_size=shape.page,
        max_tokens=max_tokens,
        max_context=max_context,
        deterministic=shape.deterministic,
        batch_invariant=shape.invariant,
    )
    return decide_request(request, _environment(shape.sm120_tiles), traits)


def serves(rule, shape, kind):
    if shape.sm120_tiles and not (ON_GPU and is_ours(rule) and rule.backend != "torch" and rule in MATRIX.listed(120)):
        return False
    op = op_of(rule)
    route = next(name for name, (of, batch) in ROUTES.items() if of == op and (op != "scores" or batch == kind))
    return any(c.rule == rule for c in _decide(op, rule.backend, shape, shape.traits).candidates.get(route, ()))


def _shapes_for(rule, shapes, kind):
    """A kernel that reads only bf16 gets every shape in bf16. The indexer's ops read no KV cache."""
    if op_of(rule) in ("scores", "top_k"):
        shapes = [replace(shape, dtype="fp8") for shape in shapes]
    elif not serves(rule, BASE, kind):
        shapes = [s if serves(rule, s, kind) else replace(s, dtype="bf16", scales="pow2") for s in shapes]
    return [shape for shape in dict.fromkeys(shapes) if serves(rule, shape, kind)]


def cases(ops, shapes=(BASE,), kind="decode", where=lambda rule: True):
    """Parametrizes `rule` and `shape` over the pairs that can run here. Ids start with the rule's."""
    rules = [rule for op in ops.split() for rule in MATRIX.rules(op) if where(rule)]
    pairs = [pytest.param(r, s, id=f"{r.id}-{s}") for r in rules for s in _shapes_for(r, shapes, kind)]
    return pytest.mark.parametrize(("rule", "shape"), pairs)


def require(rule, shape, kind="decode", tokens=1):
    if not serves(rule, shape, kind) or unmet(rule.when, {"tokens": tokens}):
        pytest.skip(f"the matrix does not offer {rule.id} for a {kind} batch of {tokens} tokens")


def plan_with(rule, shape=BASE, *, max_tokens=512, max_context=131072, score_bytes=32 << 20, check=False):
    """A plan that runs `rule` wherever it can. Other ops take Triton, which compiles only when called, or torch."""

    def rank(candidate):
        return candidate.rule != rule, candidate.rule.backend != "triton", candidate.rule.backend != "torch"

    def decide(traits):
        forced = _decide(op_of(rule), rule.backend, shape, traits, max_tokens, max_context)
        # Stands in for routes that the forced backend lacks, and for an FP4 indexer that nothing here can score.
        spare = _decide("write", "torch", replace(shape, index_dtype="fp8"), traits, max_tokens, max_context)
        best = {route: min(forced.candidates[route] or spare.candidates[route], key=rank) for route in forced.routes}
        return replace(forced, routes={route: (Band(candidate, None),) for route, candidate in best.items()})

    return md.Plan(decide, DEVICE, score_bytes, check)
