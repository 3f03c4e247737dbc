"""The attention of DeepSeek-V3.2, GLM-5, Hy4 and GLM-5.3-Flash, with kv_b_proj absorbed."""

import functools
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from mla_dispatch.integrations.transformers.families import GLM_NEXT, HY4, V32, Family
from mla_dispatch.integrations.transformers.layer import AttentionLayer, Projected, normalize
from mla_dispatch.integrations.transformers.pooling import Pooling
from mla_dispatch.integrations.transformers.rotation import Pairing, Rotations, rotations, turned
from mla_dispatch.integrations.transformers.step import Chunk
from mla_dispatch.integrations.transformers.weights import loaded, up_projection


@functools.cache
def _pairing(family: Family) -> Pairing:
    if family != HY4:
        return Pairing(interleaved=True, index_interleaved=family != V32, index_rope_last=False)
    interleaved = hasattr(import_module(family.source), "apply_rotary_pos_emb_interleave")  # from 5.25 on
    return Pairing(interleaved, interleaved, index_rope_last=True)


class LatentLayer(AttentionLayer):
    angles = None

    def prepare(self) -> None:
        module, indexed = self.module, self.indexer is not None
        self.paging = self.step.paging(self.plan)
        self.pool = self.stored.pages.reserve(self.plan, self.sequences, self.paging.pages_each, indexed)
        self._keys, self._values = up_projection(module, self.dtype, self.device)
        self.mixed_width = module.num_heads * module.v_head_dim
        self.reads_live_weights = self._keys.data_ptr() == module.kv_b_proj.weight.data_ptr()

    def rotations(self, tokens: slice | Tensor) -> Rotations:
        spec = self.plan.spec
        if not spec.rope_dim:
            return Rotations(self._keys.new_empty((self.sequences * self.columns, 0))[tokens], 0, 0)
        cos, sin = (self.table_rows(table[..., : spec.rope_dim // 2], tokens) for table in self.tables)
        return rotations(cos, sin, spec.index_dim, _pairing(self.module.family))

    def project(self, hidden: Tensor, turns: Rotations) -> Projected:
        module, keys, rope_dim = self.module, self._keys, self.plan.spec.rope_dim
        tokens, (heads, key_dim, rank) = len(turns.entries), keys.shape
        query_latent = normalize(module.q_a_layernorm, module.q_a_proj(hidden))
        q_pass, q_turned = module.q_b_proj(query_latent).reshape(tokens, heads, -1).split((key_dim, rope_dim), 2)
        q = keys.new_empty((tokens, heads, rank + rope_dim))
        q_latent, q_rope = q.split_with_sizes((rank, rope_dim), 2)
        torch.bmm(q_pass.transpose(0, 1), keys, out=q_latent.transpose(0, 1))

        latent, rope = module.kv_a_proj_with_mqa(hidden).split_with_sizes((rank, rope_dim), -1)
        latent = normalize(module.kv_a_layernorm, latent).reshape(tokens, rank).bfloat16()
        if rope_dim:
            torch.bmm(q_turned, turns.main, out=q_rope)
            rope = turned(rope.reshape(tokens, rope_dim), turns.main)
        return Projected(
            query_latent.reshape(tokens, -1),
            q.bfloat16(),
            latent,
            rope if rope_dim else None,
            *self._project_index(hidden, query_latent, turns),
            gate=module.gate_proj(hidden).reshape(tokens, -1) if module.family == HY4 else None,
        )

    def _project_index(self, hidden: Tensor, query_latent: Tensor, turns: Rotations) -> tuple[Any, Any, Any]:
        indexer, spec, tokens = self.indexer, self.plan.spec, len(turns.entries)
        if indexer is None:
            return None, None, None
        index_q = indexer.wq_b(query_latent).reshape(tokens, spec.index_heads, -1)
        key, norm = indexer.wk(hidden), indexer.k_norm
        key = norm(key.to(norm.weight.dtype) if self.module.family == HY4 else key).reshape(tokens, -1)
        # Stock also scales the scores by positive constants, which change no ranking.
        weights = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype)).reshape(tokens, -1).float()
        if self.module.family != GLM_NEXT:
            return torch.bmm(index_q, turns.index).bfloat16(), turned(key, turns.index), weights
        if not spec.index_groups:
            return index_q.bfloat16(), key.bfloat16(), weights
        with loaded(indexer):
            gates = linear(hidden, indexer.index_kpool_compress_gate).reshape(tokens, -1)
        return index_q.bfloat16(), torch.cat([key, gates], 1), weights

    def store(self, inputs: Projected, chunk: Chunk) -> None:
        plan, slots = self.plan, chunk.new_slots(self.plan, self.paging)
        if self.indexer is None or not plan.spec.index_groups:
            plan.write(self.pool, inputs.latent, inputs.rope, inputs.index_key, slots)
            return
        plan.write(self.pool, inputs.latent, inputs.rope, None, slots)
        pooling = Pooling("indexer", plan.spec.index_ratio, overlaps=False)
        with loaded(self.indexer):
            bias = self.indexer.index_kpool_compress_ape
            keys = pooling.advance(self.stored, self.sequences, chunk, inputs.index_key, bias)
        if (groups := pooling.groups(chunk, self.sequences, self.device)) and keys is not None:
            key_slots = chunk.once(("keys", self.paging), lambda: slots[groups.last] // pooling.ratio)
            plan.write(self.pool, None, None, keys.bfloat16(), key_slots)

    def attend(self, inputs: Projected, chunk: Chunk, slots: Tensor | None, turns: Rotations) -> Tensor:
        attended, values = self.plan.attend(self.pool, inputs.q, slots, sink=self.sink), self._values
        mixed = values.new_empty((*attended.shape[:2], values.shape[2]))
        torch.bmm(attended.to(values.dtype).transpose(0, 1), values, out=mixed.transpose(0, 1))
        return mixed.flatten(1) if inputs.gate is None else mixed.flatten(1) * inputs.gate.sigmoid()

    def project_out(self, mixed: Tensor) -> Tensor:
        return self.module.o_proj(mixed)
