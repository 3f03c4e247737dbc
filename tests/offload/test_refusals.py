import pytest
import torch

import mla_dispatch as md
from mla_dispatch.offload.host_cache import HostCache
from tests.offload.support import host_for, make_plan, random_caches, snapshot

BAD_CALLS = {
    "list of 2 caches": lambda plan, caches: {"caches": caches[:1]},
    "got a Cache": lambda plan, caches: {"caches": caches[0]},
    r"caches\[1\] must come from": lambda plan, caches: {"caches": [caches[0], caches[1].kv]},
    "got bf16": lambda plan, caches: {"caches": [caches[0], make_plan(plan.device, dtype="bf16").allocate_cache(4)]},
    "pages of 32": lambda plan, caches: {"caches": [caches[0], make_plan(plan.device, page_size=32).allocate_cache(4)]},
    "and no index": lambda plan, caches: {"caches": [caches[0], plan.allocate_cache(4, index=False)]},
    "the 3 whole pages": lambda plan, caches: {"pages": [3, 2]},
    r"lie in 0\.\.3, got -1": lambda plan, caches: {"pages": [3, 2, -1]},
    r"lie in 0\.\.3, got 2\.\.4": lambda plan, caches: {"pages": [3, 2, 4]},
    r"lie in 0\.\.2": lambda plan, caches: {"caches": [caches[0], plan.allocate_cache(3)]},
    "a page twice": lambda plan, caches: {"pages": [3, 2, 3]},
    "pages must be a flat": lambda plan, caches: {"pages": None},
    "token_ids must be .* got str": lambda plan, caches: {"token_ids": "some text"},
    "token_ids must be .*float": lambda plan, caches: {"token_ids": [0.5] * 48},
    r"token_ids must be .*\[1, 48\]": lambda plan, caches: {"token_ids": torch.arange(48)[None]},
    "namespace must be": lambda plan, caches: {"namespace": 3},
}


@pytest.mark.parametrize("action", ["store", "load"])
@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_is_refused_before_anything_moves(device, action, message):
    plan = make_plan(device)
    caches = random_caches(plan, 2, 4)
    host = host_for(plan, caches, 4)
    host.store(range(32), caches, [0, 1])
    before, stats = snapshot(caches), host.stats
    arguments = {"token_ids": range(48), "caches": caches, "pages": [3, 2, 1]} | BAD_CALLS[message](plan, caches)
    with pytest.raises(md.MLADispatchError, match=message):
        getattr(host, action)(**arguments)
    assert torch.equal(snapshot(caches), before)
    assert host.stats == stats


def test_arbitrary_scales_never_reach_a_cache_declared_power_of_two(device):
    plan = make_plan(device)
    ours = random_caches(plan, 1, 2)
    theirs = [plan.wrap_cache(ours[0].kv, ours[0].index)]
    host = host_for(plan, ours, 2)
    host.store(range(16), theirs, [0])
    with pytest.raises(md.MLADispatchError, match="power-of-two"):
        host.load(range(16), ours, [1])
    assert host.load(range(16), theirs, [1]) == 16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"plan": None}, "plan must come from"),
        ({"num_layers": 0}, "num_layers must be a positive"),
        ({"capacity_bytes": 1e9}, "capacity_bytes must be a positive"),
        ({"capacity_bytes": 1000}, "at least one page of all 2 layers, 25,216 bytes"),
        ({"capacity_bytes": 1 << 60}, "lower capacity_bytes"),
        ({"chunk_tokens": 24}, "multiple of the page size, 16"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(md.MLADispatchError, match=message):
        HostCache(**{"plan": make_plan("cpu"), "num_layers": 2, "capacity_bytes": 1 << 20} | options)


def test_a_store_that_fails_counts_nothing_and_loses_no_room(device, monkeypatch):
    plan = make_plan(device)
    caches = random_caches(plan, 1, 4)
    host = host_for(plan, caches, 4)
    with monkeypatch.context() as patch:
        patch.setattr(host._transfer._pool, "write", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            host.store(range(64), caches, range(4))
    assert host.lookup(range(64)) == 0
    assert host.store(range(64), caches, range(4)) == 64
