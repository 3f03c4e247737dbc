"""A whole step through the public interface, on the kernels that `md.plan` chooses."""

import torch

import mla_dispatch as md
from tests.conformance import data
from tests.conformance.rules import BASE, DEVICE, TOPK
from tests.conformance.verdicts import assert_attend, assert_select, assert_written

LENGTHS = [2 * TOPK + 5, 70, 9]


def make_plan(shape=BASE, **options):
    options = {"max_tokens": 64, "max_context": 8 * TOPK, "page_size": shape.page, **options}
    return md.plan(shape.spec, shape.dtype, device=DEVICE, **options)


def run_step(plan, cache, batch, targets, latent, rope, key, index_q, weights, q):
    plan.write(cache, latent, rope, key, targets)
    slots = plan.select(cache, index_q, weights, batch)
    return slots, *plan.attend(cache, q, slots, return_lse=True)


class Step:
    """Random inputs, and a cache in which the new tokens' own slots are NaN until they are written."""

    def __init__(self, plan, lengths=LENGTHS, new=1, shape=BASE, cache=None):
        self.plan, self.shape, self.scene = plan, shape, data.requests(shape, lengths, new)
        self.batch, tokens, table = self.scene.batch, len(self.scene.rows), self.scene.table.tolist()
        places = [(request, *divmod(seen - 1, shape.page)) for request, seen in self.scene.rows]
        self.targets = data.ints([table[r][page] * shape.page + at if page >= 0 else -1 for r, page, at in places])
        self.cache = cache or data.poisoned_cache(plan, shape, self.scene.pages)
        earlier = self.scene.slots[~torch.isin(self.scene.slots, self.targets)]
        data.fill_kv(self.cache, shape, earlier)
        data.fill_index(self.cache, shape, earlier)
        self.inputs = *data.new_tokens(shape, tokens), *data.index_queries(shape, tokens), data.queries(shape, tokens)

    def run(self, step=run_step):
        return step(self.plan, self.cache, self.batch, self.targets, *self.inputs)

    def verify(self, results):
        latent, rope, key, index_q, weights, q = (tensor.detach() for tensor in self.inputs)
        assert_written(self.shape, self.cache, latent, rope, key, self.targets, rest_is_poison=False)
        assert_select(self.shape, self.cache, self.scene, index_q, weights, results[0])
        assert_attend(self.shape, self.cache, q, *results)


def stall(seconds):
    """Keeps the current stream busy."""
    torch.cuda._sleep(int(seconds * 2e9))
