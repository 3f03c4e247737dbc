"""The attention of DeepSeek-V4: a window of tokens, and compressed entries under the same softmax."""

from typing import Any

import torch
from torch import Tensor

from mla_dispatch.integrations.transformers.cache import REWIND
from mla_dispatch.integrations.transformers.layer import AttentionLayer, Projected, normalize
from mla_dispatch.integrations.transformers.pooling import Groups, Pooling
from mla_dispatch.integrations.transformers.rotation import Pairing, Rotations, rotations, turned
from mla_dispatch.integrations.transformers.step import Chunk
from mla_dispatch.integrations.transformers.weights import loaded

PAIRING = Pairing(interleaved=True, index_interleaved=True, index_rope_last=True)


class CompressedLayer(AttentionLayer):
    def prepare(self) -> None:
        plan, spec, stored = self.plan, self.plan.spec, self.stored
        self._compressor = self.module.compressor
        self._index_dim = spec.index_dim if spec.index_heads else 0
        self.mixed_width = spec.num_heads * spec.value_dim
        self.angles = self.module.rope_layer_type, self._index_dim
        ring = spec.window + max(plan.max_tokens, REWIND)
        self._window_paging = self.step.paging(plan, ring=ring)
        self._window = stored.window.reserve(plan, self.sequences, self._window_paging.pages_each, False, ring)
        self.pool = self._window
        if self._compressor is not None:
            self.paging = self.step.paging(plan, spec.index_ratio)
            self.pool = stored.pages.reserve(plan, self.sequences, self.paging.pages_each, self.indexer is not None)

    def rotations(self, tokens: slice | Tensor) -> Rotations:
        return self._rotations(*(self.table_rows(table, tokens) for table in self.tables[self.module.rope_layer_type]))

    def _rotations(self, cos: Tensor, sin: Tensor) -> Rotations:
        repeats = 2 * cos.shape[1] // self.plan.spec.rope_dim  # later releases hold each angle twice
        return rotations(cos[:, ::repeats], sin[:, ::repeats], self._index_dim, PAIRING)

    def project(self, hidden: Tensor, turns: Rotations) -> Projected:
        module, indexer, spec, tokens = self.module, self.indexer, self.plan.spec, len(turns.entries)
        query_latent = normalize(module.q_a_norm, module.q_a_proj(hidden)).to(self.dtype)
        by_head = module.q_b_proj(query_latent).unflatten(-1, (spec.num_heads, -1))
        q = module.q_b_norm(by_head.transpose(-3, -2)).transpose(-3, -2).reshape(tokens, spec.num_heads, -1)
        q_pass, q_turned = q.split_with_sizes((spec.kv_lora_rank, spec.rope_dim), 2)
        q = torch.cat([q_pass, torch.bmm(q_turned, turns.main)], 2).bfloat16()
        row = normalize(module.kv_norm, module.kv_proj(hidden)).reshape(tokens, -1)
        inputs = Projected(query_latent.reshape(tokens, -1), q, *self._split(row, turns))
        if self._compressor is not None:
            inputs = inputs._replace(ungrouped=_values_and_gates(self._compressor, hidden))
        if indexer is None:
            return inputs
        index_q = indexer.q_b_proj(query_latent).reshape(tokens, spec.index_heads, -1)
        return inputs._replace(
            index_q=torch.bmm(index_q, turns.index).bfloat16(),
            index_key=_values_and_gates(indexer, hidden),
            index_weights=indexer.scorer.weights_proj(hidden).reshape(tokens, -1).float(),
        )

    def _split(self, rows: Tensor, turns: Rotations) -> tuple[Tensor, Tensor]:
        latent, rope = rows.split_with_sizes((self.plan.spec.kv_lora_rank, self.plan.spec.rope_dim), 1)
        return latent.bfloat16(), turned(rope, turns.main)

    def store(self, inputs: Projected, chunk: Chunk) -> None:
        if self._compressor is None:
            return
        entries, groups = self._compress("compressor", self._compressor, inputs.ungrouped, chunk)
        keys = None if self.indexer is None else self._compress("indexer", self.indexer, inputs.index_key, chunk)[0]
        if groups is None or entries is None:
            return

        def place() -> tuple[Tensor, Rotations]:
            tables = self._compressor.rotary_emb(entries, position_ids=groups.starts[None], layer_type="compress")
            turns = self._rotations(*(table[0].to(self.dtype) for table in tables))
            return chunk.new_slots(self.plan, self.paging)[groups.last], turns

        slots, turns = chunk.once(("entries", self.paging, self.angles), place)
        keys = None if keys is None else turned(keys, turns.index)
        self.plan.write(self.pool, *self._split(entries, turns), keys, slots)

    def _compress(self, name: str, owner: Any, states: Tensor, chunk: Chunk) -> tuple[Tensor | None, Groups | None]:
        pooling = Pooling(name, self.plan.spec.index_ratio, overlaps=self.indexer is not None)
        with loaded(owner):
            pooled = pooling.advance(self.stored, self.sequences, chunk, states, owner.position_bias)
        rows = None if pooled is None else normalize(owner.kv_norm, pooled)
        return rows, pooling.groups(chunk, self.sequences, self.device)

    def attend(self, inputs: Projected, chunk: Chunk, slots: Tensor | None, turns: Rotations) -> Tensor:
        plan, spec, ring = self.plan, self.plan.spec, self._window_paging
        plan.write(self._window, inputs.latent, inputs.rope, None, chunk.new_slots(plan, ring))
        near = chunk.once(("window", ring, spec.window), lambda: plan.recent(chunk.batch(plan, ring), spec.window))
        if self._compressor is not None and self.indexer is None:
            slots = chunk.once(("all", self.paging), lambda: plan.recent(chunk.batch(plan, self.paging)))
        attended = plan.attend(self.pool, inputs.q, slots, sink=self.sink, window=(self._window, near)).to(self.dtype)
        # V is the whole key, so its RoPE part is turned back by the query's position.
        attended[..., -spec.rope_dim :] = torch.bmm(attended[..., -spec.rope_dim :], turns.main.mT)
        return attended.flatten(1)

    def project_out(self, mixed: Tensor) -> Tensor:
        module = self.module
        return module.o_b_proj(module.o_a_proj(mixed.unflatten(-1, (module.config.o_groups, -1))).flatten(-2))


def _values_and_gates(owner: Any, hidden: Tensor) -> Tensor:
    return torch.cat([owner.kv_proj(hidden), owner.gate_proj(hidden)], -1).flatten(0, -2)
