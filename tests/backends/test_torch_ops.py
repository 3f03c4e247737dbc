import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import mla_dispatch as md
from mla_dispatch import reference
from mla_dispatch.backends import torch_ops
from mla_dispatch.errors import FallbackWarning
from mla_dispatch.facts import OPS
from tests.conformance import data
from tests.conformance.rules import BASE, DEVICE
from tests.runtime.steps import Step, make_plan

ALL_TORCH = dict.fromkeys(OPS, "torch")


class Allocations(TorchDispatchMode):
    """Adds up the new tensors that ops return."""

    largest = total = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and op._schema.returns[0].alias_info is None:
            self.largest, self.total = max(self.largest, result.nbytes), self.total + result.nbytes
        return result


def test_temporaries_are_bounded_by_the_piece_size(monkeypatch):
    piece = 2 * BASE.topk * 592
    monkeypatch.setattr(torch_ops, "PIECE_VALUES", piece)
    step = Step(make_plan(backends=ALL_TORCH), [7 * BASE.topk, 70], [12, 3])
    with Allocations() as allocations:
        results = step.run()
    step.verify(results)
    assert allocations.largest <= 4 * piece


def test_work_does_not_grow_with_the_pool():
    plan, totals = make_plan(backends=ALL_TORCH), []
    for pages in (100, 400):
        step = Step(plan, cache=data.poisoned_cache(plan, BASE, pages))
        with Allocations() as allocations:
            step.run()
        totals.append(allocations.total)
    assert totals[0] == totals[1]


@pytest.mark.parametrize("dtype", ["fp8", "bf16"])
def test_a_geometry_that_no_fast_kernel_takes(dtype):
    spec = md.ModelSpec(3, 2, 5, 0.2, kv_lora_rank=128, rope_dim=6, index_dim=20)
    plan = md.plan(spec, dtype, device=DEVICE, page_size=3, max_context=12)
    cache, table = plan.allocate_cache(4), data.ints([[2, 0, 3]])
    targets = reference.slots_of(table[0], torch.arange(8, device=DEVICE), 3)
    latent, rope = data.randn(8, 128), data.randn(8, 6)
    plan.write(cache, latent, rope, data.randn(8, 20), targets)
    stored = reference.read_kv(cache.kv, targets, 128, 6)
    assert reference.relative_error(stored, torch.cat([latent, rope], 1).double()) < 0.04
    index_q, weights, q = data.randn(1, 2, 20), data.randn(1, 2), data.randn(1, 3, 134)
    slots = plan.select(cache, index_q, weights, md.Batch.decode(table, data.ints([8])))
    scores = reference.score_row(cache.index, table[0], 8, index_q[0], weights[0])
    assert reference.is_exact_top_k(scores, table[0], 3, slots[0])
    assert (
        reference.relative_error(plan.attend(cache, q, slots), reference.attend(cache.kv, q, slots, 0.2, 128)[0]) < 5e-3
    )


def test_the_torch_indexer_warns_once_and_turns_graphs_off():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step = Step(make_plan(disable=["triton", "deepgemm", "cuda"]))
        step.run()
        step.run()
    messages = [str(warning.message) for warning in caught if warning.category is FallbackWarning]
    assert len(messages) == 1
    assert "triton-scores" in messages[0]
    assert not step.plan.cudagraph
