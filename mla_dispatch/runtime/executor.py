"""Runs ops whose arguments have been checked: lays tensors out as kernels want them, and cuts long batches."""

import torch
from torch import Tensor

from mla_dispatch.backends.workspace import Workspace
from mla_dispatch.formats import VECTOR_BYTES
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.matrix.decision import Decision
from mla_dispatch.runtime.routing import Kernels

SCORE_ALIGNMENT = VECTOR_BYTES // 4


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.data_ptr() % VECTOR_BYTES


def _dense(tensor: Tensor) -> Tensor:
    return tensor if _is_dense(tensor) else tensor.detach().clone(memory_format=torch.contiguous_format)


def _dense_fp32(tensor: Tensor) -> Tensor:
    return _dense(tensor if tensor.dtype is torch.float32 else tensor.float())  # a needless .float() costs 1 us


def _dense_rows(tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is None or tensor.is_contiguous() or tensor.stride(-1) == 1 else tensor.contiguous()


def _if_dense(out: Tensor | None) -> Tensor | None:
    return out if out is not None and _is_dense(out) else None


def _deliver(result: Tensor, out: Tensor | None) -> Tensor:
    return result if out is None or result is out else out.copy_(result)


def _score_stride(width: int) -> int:
    return -(-width // SCORE_ALIGNMENT) * SCORE_ALIGNMENT


class Executor:
    def __init__(self, decision: Decision, device: torch.device, workspace: Workspace, score_bytes: int) -> None:
        problem = decision.problem
        self.kernels = Kernels(decision, device, workspace)
        self._problem = problem
        self._device = device
        self._workspace = workspace
        row = _score_stride(problem.max_pages * problem.page_size)
        rows = max(1, min(problem.max_tokens, score_bytes // (4 * row)))
        with torch.inference_mode(False):
            self._score_buffer = workspace.hold("scores", 4 * rows * row).view(torch.float32)
        self._score_view = self._score_buffer

    def rows_per_piece(self, pages: int) -> int:
        """How many tokens `select` scores at once, for a block table this wide."""
        rows = self._score_buffer.shape[0] // _score_stride(pages * self._problem.page_size)
        return min(rows, self._problem.max_tokens)

    def write(
        self,
        kv: Tensor | None,
        index: Tensor | None,
        latent: Tensor | None,
        rope: Tensor | None,
        index_key: Tensor | None,
        slots: Tensor,
    ) -> None:
        if tokens := slots.numel():
            kernel = self.kernels.write(tokens)
            kernel(kv, index, _dense_rows(latent), _dense_rows(rope), _dense_rows(index_key), _dense(slots))

    def scores(self, index: Tensor, q: Tensor, weights: Tensor, batch: Batch, out: Tensor | None) -> Tensor:
        tokens, width = batch.num_tokens, batch.block_table.shape[1] * self._problem.page_size
        if not tokens or not width:
            return q.new_empty((tokens, width), dtype=torch.float32) if out is None else out
        target = None if width % SCORE_ALIGNMENT else _if_dense(out)
        scores = self.kernels.scores[batch.kind](tokens)(index, _dense(q), _dense_fp32(weights), batch, target)
        if self._problem.deterministic:  # kernels leave these columns as they found them
            unseen = torch.arange(width, device=self._device) >= batch.visible(width)[:, None]
            scores.masked_fill_(unseen, -torch.inf)
        return _deliver(scores, out)

    def top_k(self, scores: Tensor, batch: Batch, out: Tensor | None) -> Tensor:
        slots = self._slots_for(batch, out)
        if not batch.num_tokens or not scores.shape[1] or not batch.block_table.shape[1]:
            slots.fill_(-1)
        else:
            self.kernels.top_k(batch.num_tokens)(_dense_rows(scores), batch, slots)
        return _deliver(slots, out)

    def select(self, index: Tensor, q: Tensor, weights: Tensor, batch: Batch, out: Tensor | None) -> Tensor:
        slots = self._slots_for(batch, out)
        width = batch.block_table.shape[1] * self._problem.page_size
        if not batch.num_tokens or not width:
            return _deliver(slots.fill_(-1), out)
        rows = self.rows_per_piece(batch.block_table.shape[1])
        with self._workspace:
            if batch.num_tokens <= rows:
                self._select_piece(index, q, weights, batch, width, slots)
            else:
                for tokens, piece in batch.chunks(rows):
                    target = _dense(slots[tokens])
                    self._select_piece(index, q[tokens], weights[tokens], piece, width, target)
                    if target.data_ptr() != slots[tokens].data_ptr():
                        slots[tokens] = target
        return _deliver(slots, out)

    def attend(
        self, kv: Tensor, q: Tensor, slots: Tensor, out: Tensor | None, want_lse: bool
    ) -> tuple[Tensor, Tensor | None]:
        if tokens := q.shape[0]:
            result, lse = self.kernels.attend(tokens)(kv, _dense(q), _dense(slots), _if_dense(out), want_lse)
            return _deliver(result, out), lse
        spec = self._problem.spec
        result = q.new_empty((0, spec.num_heads, spec.kv_lora_rank)) if out is None else out
        return result, q.new_empty((0, spec.num_heads), dtype=torch.float32)

    def _select_piece(self, index: Tensor, q: Tensor, weights: Tensor, batch: Batch, width: int, out: Tensor) -> None:
        tokens = batch.num_tokens
        if self._score_view.shape != (tokens, width):  # every layer of a step wants the same view
            self._score_view = self._score_buffer.as_strided((tokens, width), (_score_stride(width), 1))
        kernel = self.kernels.scores[batch.kind](tokens)
        scores = kernel(index, _dense(q), _dense_fp32(weights), batch, self._score_view)
        self.kernels.top_k(tokens)(scores, batch, out)

    def _slots_for(self, batch: Batch, out: Tensor | None) -> Tensor:
        if out is not None and _is_dense(out):
            return out
        return torch.empty((batch.num_tokens, self._problem.spec.topk), dtype=torch.int32, device=self._device)
