"""A whole step of each kind of layer through the public interface, over tensors that a graph can keep."""

from dataclasses import replace

import torch

from mla_dispatch import reference
from tests.conformance import data
from tests.conformance.models import GLM_FLASH, HY4, HY4_FLASH, LONGCAT, V4, V41, long_enough
from tests.conformance.rules import BASE, DEVICE, ON_GPU
from tests.conformance.verdicts import assert_attend, assert_select
from tests.runtime.steps import make_plan

FAMILIES = {
    "v3.2": BASE,
    "v4-window": replace(V4, index_heads=0, topk=0, ratio=1),
    "v4-ratio-4": V4,
    "v4-ratio-128": replace(V4, index_heads=0, ratio=128, page=2, topk=64),
    "v4-bf16": replace(V4, dtype="bf16"),
    "v4.1": replace(V41, topk=min(V41.topk, V41.blocks - 1)),
    "glm-5.3-flash": GLM_FLASH,
    "hy4": HY4,
    "hy4-flash": HY4_FLASH,
    "longcat": LONGCAT,
}
NEAR_PAGE = 256


class Layer:
    """Every request has a full row of filled pages, and the lengths say how many count."""

    def __init__(self, shape, new, **options):
        self.shape, self.new = shape, new
        self.longest = long_enough(shape) if shape.index_heads else 700
        self.plan = make_plan(
            shape, **{"max_context": self.longest + 300, "max_tokens": 256 if ON_GPU else 16} | options
        )
        self.scene = data.requests(shape, [self.longest] * 3, new, spare_columns=0)
        self.batch, tokens = self.scene.batch, len(self.scene.rows)
        self.far = data.poisoned_cache(self.plan, shape, self.scene.pages) if shape.index_heads else None
        self.far = self.far or data.poisoned_pool(self.plan, shape, self.scene.pages, shape.page)
        data.fill_kv(self.far, shape, self.scene.slots)
        if shape.index_heads:
            data.fill_index(self.far, shape, self.scene.slots)
        if shape.window:
            self.window = data.requests(replace(BASE, page=NEAR_PAGE), [self.longest] * 3, new)
            self.window.batch.seq_lens = self.batch.seq_lens
            self.near = data.poisoned_pool(self.plan, shape, self.window.pages, NEAR_PAGE)
            data.fill_kv(self.near, shape, self.window.slots)
        self.rows, self.q = data.new_tokens(shape, tokens), data.queries(shape, tokens)
        self.index_inputs = data.index_queries(shape, tokens)
        self.sink = data.randn(shape.heads, dtype=torch.float32) + 4 if shape.sinks else None

    def move_to(self, lengths):
        counts = [self.new] * 3 if isinstance(self.new, int) else self.new
        self.batch.seq_lens.copy_(data.ints(lengths))
        self.scene.rows = reference.visible_lengths(lengths, counts)
        for tensor in (*self.rows, self.q, *self.index_inputs):
            if tensor is not None:
                tensor.copy_(tensor.roll(1, -1))

    def step(self):
        plan, shape, (latent, rope, key) = self.plan, self.shape, self.rows
        slots = window = later = None
        if shape.window:
            plan.write(self.near, latent, rope, None, plan.new_slots(self.window.batch, ratio=1, page_size=NEAR_PAGE))
            window = self.near, plan.recent(self.window.batch, shape.window, page_size=NEAR_PAGE)
        if shape.topk:
            plan.write(self.far, latent, rope, key if shape.index_heads else None, plan.new_slots(self.batch))
        if shape.blocks:
            slots, blocks = plan.select(self.far, *self.index_inputs, self.batch, return_candidates=True)
            later = plan.select(self.far, *self.index_inputs, self.batch, candidates=blocks)
        elif shape.index_heads:
            slots = plan.select(self.far, *self.index_inputs, self.batch)
        elif shape.topk:
            slots = plan.recent(self.batch)
        return slots, later, *plan.attend(self.far, self.q, slots, sink=self.sink, window=window, return_lse=True)

    def verify(self, results):
        shape, (slots, later, out, lse) = self.shape, results
        if shape.topk:
            self._assert_stored(self.far, self.scene, shape.ratio // shape.group)
        if not shape.index_heads:
            slots = self._last(self.scene, shape.page, shape.ratio, shape.topk)
        # With the same query and more blocks than picks, the best entries all lie in the best blocks.
        for picks in [slots, *([later] if shape.blocks else [])] if shape.index_heads else []:
            assert_select(shape, self.far, self.scene, *self.index_inputs, picks)
        window = None
        if shape.window:
            self._assert_stored(self.near, self.window, 1)
            window = self.near, self._last(self.window, NEAR_PAGE, 1, shape.window)
        assert_attend(shape, self.far, self.q, slots, out, lse, sink=self.sink, window=window)

    def _last(self, scene, page_size, ratio, width):
        slots = torch.full((len(self.q), width), -1, device=DEVICE)
        for token, (request, seen) in enumerate(self.scene.rows):
            rows = torch.arange(max(0, seen // ratio - width), seen // ratio, device=DEVICE)
            slots[token, : len(rows)] = reference.slots_of(scene.table[request], rows, page_size)
        return slots

    def _assert_stored(self, cache, scene, ratio):
        shape = self.shape
        for token, (request, seen) in enumerate(self.scene.rows):
            if seen and not seen % ratio:
                slot = reference.slots_of(scene.table[request], data.ints([seen // ratio - 1]), cache.kv.shape[1])
                stored = reference.read_kv(cache.kv, slot, shape.latent, shape.rope)[0, : shape.latent]
                assert reference.relative_error(stored, self.rows[0][token].double()) < 0.04
