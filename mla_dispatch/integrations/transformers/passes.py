"""Takes a step's tokens through one layer."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mla_dispatch.integrations.transformers.layer import AttentionLayer, Projected
from mla_dispatch.integrations.transformers.picks import Picks, through_hooks
from mla_dispatch.integrations.transformers.replay import Replay
from mla_dispatch.integrations.transformers.rotation import Rotations
from mla_dispatch.integrations.transformers.step import Chunk
from mla_dispatch.integrations.transformers.survey import has_hooks

ALL = slice(None)


def run(layer: AttentionLayer, hidden: Tensor, replay: Replay | None, given_picks: Any) -> tuple[Tensor, Any]:
    """The output, and the picks as stock has them if a hook may read them."""
    step, number = layer.step, layer.module.layer_idx
    surveyed, following = step.layers[number], step.layers.get(number + 1)
    if surveyed.hooked_parts or surveyed.shows_picks:
        return _hooked(layer, hidden, given_picks, surveyed.hooked_parts)

    selection = None
    if layer.plan.spec.index_heads and layer.indexer is None:
        assert step.selection is not None
        selection = step.selection.to(layer.device)
    elif layer.module.family.passes_picks and following and following.module.indexer is None:
        shape = step.tokens, layer.plan.spec.slot_width
        selection = step.selection = torch.empty(shape, dtype=torch.int32, device=layer.device)

    def attend(inputs: Projected, chunk: Chunk, turns: Rotations, slots: Tensor | None) -> Tensor:
        layer.store(inputs, chunk)
        if layer.indexer is not None:
            slots = layer.select(inputs, chunk, out=slots)
        return layer.project_out(layer.attend(inputs, chunk, slots, turns))

    chunks, flat = step.chunks(layer.plan), hidden.flatten(0, 1)
    if len(chunks) == 1 and not step.padded:  # every decode step: its layers share the rotations, and copy nothing
        turns = step.once(("rotations", layer.device, layer.dtype, layer.angles), lambda: layer.rotations(ALL))
        if replay is None or layer.columns > 1:
            return attend(layer.project(flat, turns), chunks[0], turns, selection).view_as(hidden), None
        with replay.lock:
            return attend(replay.project(layer, flat, turns), chunks[0], turns, selection).view_as(hidden), None
    output = flat.new_zeros(flat.shape, dtype=layer.dtype)
    for chunk in chunks:
        turns, slots = layer.rotations(chunk.source), None if selection is None else selection[chunk.span]
        output[chunk.source] = attend(layer.project(flat[chunk.source], turns), chunk, turns, slots)
    return output.view_as(hidden), None


def _hooked(layer: AttentionLayer, hidden: Tensor, picks: Any, whole: bool) -> tuple[Tensor, Any]:
    """Selects for all tokens before any attends. With `whole`, each part is called once, with stock's shapes."""
    step, plan, flat = layer.step, layer.plan, hidden.flatten(0, 1)
    chunks = step.chunks(plan)
    everything = layer.project(hidden, layer.rotations(ALL)) if whole or len(chunks) == 1 else None

    def each_chunk() -> Iterator[tuple[Projected, Chunk, Rotations]]:
        for chunk in chunks:
            turns = layer.rotations(chunk.source)
            yield everything.at(chunk.source) if everything else layer.project(flat[chunk.source], turns), chunk, turns

    positions = None
    if layer.indexer is not None:
        positions = torch.empty((step.tokens, plan.spec.slot_width), dtype=torch.int32, device=layer.device)
        for inputs, chunk, _ in each_chunk():
            layer.store(inputs, chunk)
            positions[chunk.span] = layer.select(inputs, chunk, return_positions=True)[1]
        picks = Picks(layer).as_stock(positions)
        if everything and has_hooks(layer.indexer):
            picks = through_hooks(layer.indexer, picks, hidden, everything.query_latent.unflatten(0, hidden.shape[:2]))
            positions = Picks(layer).as_ours(picks)
    elif plan.spec.index_heads:
        positions = Picks(layer).as_ours(picks)

    output = flat.new_zeros((len(flat), layer.mixed_width if whole else flat.shape[1]), dtype=layer.dtype)
    for inputs, chunk, turns in each_chunk():
        if layer.indexer is None:
            layer.store(inputs, chunk)
        slots = None if positions is None else plan.slots_at(positions[chunk.span], chunk.batch(plan, layer.paging))
        mixed = layer.attend(inputs, chunk, slots, turns)
        output[chunk.source] = mixed if whole else layer.project_out(mixed)
    output = output.unflatten(0, hidden.shape[:2])
    return layer.project_out(output) if whole else output, picks
