import pytest
import torch

from mla_dispatch.inputs.batch import Batch
from mla_dispatch.kernels.triton import top_k
from mla_dispatch.ops.top_k import TopKArgs

SPECIAL = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, -torch.nan, 1e-42, -1e-42])
KINDS = {
    "spread": torch.randn,
    "one narrow band": lambda *shape: 1 + torch.randint(300, shape) * 2.0**-23,
    "zeros of both signs": lambda *shape: torch.randn(shape) * (torch.rand(shape) < 0.01),
    "minus infinity": lambda *shape: torch.full(shape, -torch.inf),
    "special values": lambda *shape: SPECIAL[torch.randint(len(SPECIAL), shape)],
}


def check(binding, kind, lengths, next_n=1):
    device, topk, page_size = binding.device, binding.problem.spec.topk, binding.problem.page_size
    pages = -(-max(lengths) // page_size) + 1
    table = torch.randperm(len(lengths) * pages, dtype=torch.int32).view(pages, -1).T
    scores = KINDS[kind](len(lengths) * next_n, pages * page_size + 1)[:, 1:]
    batch = Batch.decode(table.to(device), torch.tensor(lengths, dtype=torch.int32, device=device), next_n)
    out = torch.full((len(scores), topk), -7, dtype=torch.int32, device=device)
    top_k.bind(binding)(TopKArgs(scores.to(device), batch, out))
    for token, row in enumerate(out.tolist()):
        request = token // next_n
        visible = max(0, lengths[request] - next_n + 1 + token % next_n)
        best = scores[token, :visible].sort(descending=True, stable=True).indices[:topk].sort().values
        slots = table[request, best // page_size] * page_size + best % page_size
        assert row == slots.tolist() + [-1] * (topk - len(best)), token


@pytest.mark.parametrize("kind", KINDS)
def test_the_choice_is_exact_and_lower_positions_win(bind, kind):
    check(bind(topk=2176, page_size=48), kind, [7000])  # several chunks
    binding = bind(topk=192)
    check(binding, kind, [193, 0, 2500], next_n=2)
    if binding.device.type == "cuda":
        check(bind(), kind, [131072, 100, 70001])
        check(binding, kind, [9000] * 300)


def test_pages_that_make_no_slot_give_minus_one(bind, device):
    table = torch.tensor([[3, -1, 2**30, 1]] * 2, dtype=torch.int32, device=device)
    batch = Batch.ragged(table, torch.tensor([7, 99], dtype=torch.int32, device=device), [1, 1])
    out = torch.empty(2, 7, dtype=torch.int32, device=device)
    top_k.bind(bind(topk=7, page_size=2))(TopKArgs(torch.zeros(2, 8, device=device), batch, out))
    assert out.tolist() == [[6, 7, -1, -1, -1, -1, 2]] * 2
