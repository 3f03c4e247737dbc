"""What the two kinds of patched attention have in common: one layer's work in one pass."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mla_dispatch.inputs.cache import Cache
from mla_dispatch.integrations.transformers.cache import Ledger, PagedLayer
from mla_dispatch.integrations.transformers.rotation import Rotations
from mla_dispatch.integrations.transformers.step import Chunk, Paging, Step
from mla_dispatch.integrations.transformers.survey import has_hooks, indexer_of, rewired


class Projected(NamedTuple):
    """What a layer computes from its weights, for each token. It has None for those that it lacks."""

    query_latent: Tensor
    q: Tensor
    latent: Tensor
    rope: Any
    index_q: Any = None
    index_key: Any = None  # or the values and gates that are pooled into keys
    index_weights: Any = None
    gate: Any = None  # of the output
    ungrouped: Any = None  # the values and gates that are pooled into entries

    def at(self, tokens: slice | Tensor) -> "Projected":
        return Projected(*(None if part is None else part[tokens] for part in self))  # type: ignore[arg-type]


class AttentionLayer(ABC):
    reads_live_weights = True  # and no copy of them, so that a graph of `project` stays right when they change
    pool: Cache  # that `select` picks from
    paging: Paging
    mixed_width: int  # of what `attend` gives
    angles: Hashable  # equal in layers that rotate alike

    def __init__(self, module: Any, step: Step, hidden: Tensor, tables: Any) -> None:
        self.module = module
        self.step = step
        self.sequences, self.columns, _ = hidden.shape
        self.device = device = hidden.device
        self.dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else hidden.dtype
        self.indexer = indexer_of(module)
        self.plan = step.plan(module.layer_idx, device)
        self.sink = module.sinks.float() if self.plan.spec.sinks else None
        self.stored = PagedLayer(Ledger(), first=False) if step.cache is None else step.cache.layers[module.layer_idx]
        self.stored.is_initialized = True
        self.tables = tables
        self.prepare()

    @abstractmethod
    def prepare(self) -> None:
        """Reserves its pages."""

    @abstractmethod
    def rotations(self, tokens: slice | Tensor) -> Rotations: ...

    @abstractmethod
    def project(self, hidden: Tensor, turns: Rotations) -> Projected:
        """From [..., hidden_size] to [T, ...]."""

    @abstractmethod
    def store(self, inputs: Projected, chunk: Chunk) -> None:
        """Writes all that `select` reads."""

    def select(self, inputs: Projected, chunk: Chunk, **options: Any) -> Any:
        batch = chunk.batch(self.plan, self.paging)
        return self.plan.select(self.pool, inputs.index_q, inputs.index_weights, batch, **options)

    @abstractmethod
    def attend(self, inputs: Projected, chunk: Chunk, slots: Tensor | None, turns: Rotations) -> Tensor:
        """[T, heads x value], ready for `project_out`."""

    @abstractmethod
    def project_out(self, mixed: Tensor) -> Tensor: ...

    def table_rows(self, table: Tensor, tokens: slice | Tensor) -> Tensor:
        """From one of the model's tables of cosines or sines, which its sequences may share."""
        return table.to(self.device, self.dtype).expand(self.sequences, self.columns, -1).flatten(0, 1)[tokens]


def is_stock_norm(norm: Any) -> bool:
    kind = type(norm)
    return kind.__module__.startswith("transformers.models.") and kind.__name__.endswith("RMSNorm")


def normalize(norm: Any, values: Tensor) -> Tensor:
    """One launch where the stock module takes eight, if it is plain and its weight is like the values."""
    if not is_stock_norm(norm) or has_hooks(norm) or rewired(norm):
        return norm(values)
    weight = norm.weight
    if weight.dtype != values.dtype or weight.device != values.device:
        return norm(values)
    return torch.rms_norm(values, weight.shape, weight, norm.variance_epsilon)
