import random

import pytest
import torch

from mla_dispatch.offload.host_cache import HostCacheStats
from tests.offload.support import TINY, contents, fill, host_for, make_plan, random_caches, snapshot

PAGE, CHUNK = 4, 16


class Engine:
    """Computes pages from their prefixes, puts them at random page numbers, and checks all that it gets back."""

    def __init__(self, device, room, num_pages=64):
        plan = make_plan(device, TINY, "bf16", PAGE)
        self.caches = random_caches(plan, 2, num_pages)
        self.width = snapshot(self.caches).shape[1]
        self.host = host_for(plan, self.caches, room, chunk_tokens=CHUNK, staging_bytes=3 * self.width)
        self.random = random.Random(0)

    def pages(self, tokens):
        return self.random.sample(range(self.caches[0].num_pages), len(tokens) // PAGE)

    def store(self, tokens, namespace=""):
        pages = self.pages(tokens)
        fill(self.caches, pages, contents(tokens, PAGE, self.width) ^ len(namespace))
        return self.host.store(tokens, self.caches, pages, namespace=namespace)

    def load(self, tokens, namespace=""):
        pages, expected = self.pages(tokens), snapshot(self.caches).cpu()
        hit = self.host.load(tokens, self.caches, pages, namespace=namespace)
        expected[pages[: hit // PAGE]] = contents(tokens[:hit], PAGE, self.width) ^ len(namespace)
        assert torch.equal(snapshot(self.caches).cpu(), expected)
        return hit


def text(first, length):
    return list(range(first, first + length))


def test_a_partial_tail_keeps_growing_past_its_chunk(device):
    engine = Engine(device, room=20)
    for length, held in [(3, 0), (22, 20), (23, 20), (27, 24), (32, 32), (39, 36)]:
        assert engine.store(text(0, length)) == held
        assert engine.load(text(0, 60)) == held
        assert engine.host.stats.stored_tokens == held


def test_a_branch_keeps_the_pages_that_it_shares_with_a_chunk(device):
    engine = Engine(device, room=20)
    engine.store(text(0, 24))
    engine.store(text(0, 32))
    assert engine.load(text(0, 25) + text(100, 20)) == 24
    assert engine.load(text(0, 9)) == 8


def test_the_key_is_the_whole_prefix_and_the_namespace(device):
    engine = Engine(device, room=40)
    engine.store(text(0, 32), "tenant")
    engine.store(text(100, 16), "tenant")
    assert engine.load(text(100, 16) + text(16, 16), "tenant") == 16
    assert engine.load([1 << 32, *text(1, 31)], "tenant") == 0
    assert engine.load(text(0, 32)) == engine.load(text(0, 32), "other") == 0
    assert engine.load(text(0, 32), "tenant") == 32


def test_eviction_takes_the_end_of_the_least_recently_used_prefix(device):
    engine = Engine(device, room=18)
    first, second = text(0, 32), text(100, 40)
    engine.store(first)
    engine.store(second)
    engine.load(first)
    assert engine.host.lookup(second) == 40  # which is no use of it
    engine.store(text(200, 4))
    assert [engine.host.lookup(tokens) for tokens in (first, second)] == [32, 32]
    engine.store(text(300, 8))
    assert [engine.host.lookup(tokens) for tokens in (first, second)] == [32, 16]
    engine.load(text(400, 8))
    assert engine.host.stats == HostCacheStats(
        hits=1, misses=1, hit_tokens=32, stored_tokens=60, capacity_tokens=72, evictions=2, evicted_tokens=24
    )


def test_a_prefix_longer_than_the_pool_keeps_its_start(device):
    engine = Engine(device, room=5)
    engine.store(text(0, 8))
    assert engine.store(text(0, 100)) == engine.load(text(0, 100)) == 20


def test_clear_forgets_everything_and_frees_the_room(device):
    engine = Engine(device, room=4)
    engine.store(text(0, 16))
    engine.host.clear()
    assert engine.load(text(0, 16)) == 0
    assert engine.store(text(50, 16)) == engine.load(text(50, 16)) == 16
    assert engine.host.stats.evictions == 0


def test_no_turn_of_seven_conversations_recomputes_a_page_that_an_earlier_turn_had(device):
    engine, rng = Engine(device, room=7 * 100, num_pages=100), random.Random(7)
    system_prompt = text(0, 22)
    conversations = [list(system_prompt) for _ in range(7)]
    had = [0] * 7
    for turn, speaker in enumerate(rng.sample(list(range(7)) * 11, 77)):
        tokens = conversations[speaker]
        tokens += [1000 + turn] * rng.randint(1, 12)
        known = max(had[speaker], len(system_prompt) if turn else 0)
        assert engine.load(tokens) == known // PAGE * PAGE
        tokens += [2000 + turn] * rng.randint(1, 20)
        engine.store(tokens)
        had[speaker] = len(tokens)
    assert (engine.host.stats.hits, engine.host.stats.evictions) == (76, 0)


class Model:
    """Every stored page as its whole prefix, with the time of its last use."""

    def __init__(self, room):
        self.room, self.used, self.time, self.evictions = room, {}, 0, 0

    def prefixes(self, tokens, namespace):
        return [(namespace, tuple(tokens[:end])) for end in range(PAGE, len(tokens) + 1, PAGE)]

    def load(self, tokens, namespace):
        self.time += 1
        found = [prefix for prefix in self.prefixes(tokens, namespace) if prefix in self.used]
        self.used.update(dict.fromkeys(found, self.time))
        return len(found) * PAGE

    def store(self, tokens, namespace):
        self.time += 1
        wanted = self.prefixes(tokens, namespace)[: self.room]
        self.used.update(dict.fromkeys(wanted, self.time))
        while len(self.used) > self.room:
            oldest = min(self.used.values())
            chunks = {prefix: (len(prefix[1]) - 1) // CHUNK for prefix, time in self.used.items() if time == oldest}
            for prefix, chunk in chunks.items():
                if chunk == max(chunks.values()):
                    del self.used[prefix]
            self.evictions += 1
        return len(wanted) * PAGE


@pytest.mark.parametrize("seed", range(6))
def test_random_traffic_under_eviction_matches_a_simple_model(device, seed):
    rng = random.Random(seed)
    room = rng.randint(3, 30)
    engine, model, seen = Engine(device, room), Model(room), [[]]
    for _ in range(200):
        base = rng.choice(seen[-8:])
        kept = rng.choice([len(base), rng.randint(0, len(base))])
        tokens = (base[:kept] + [rng.randrange(3) for _ in range(rng.randint(0, 24))])[:90]
        seen.append(tokens)
        action, namespace = rng.choice(["store", "load"]), rng.choice(["", "", "", "adapter"])
        assert getattr(engine, action)(tokens, namespace) == getattr(model, action)(tokens, namespace)
        stats = engine.host.stats
        assert (stats.stored_tokens, stats.evictions) == (len(model.used) * PAGE, model.evictions)
    assert stats.evictions > 10
    assert stats.hits > 10
