"""Models and ranks whose pages are not simply a row for each token, and prefixes that the device holds."""

from dataclasses import replace

import pytest
import torch

import mla_dispatch as md
from mla_dispatch.matrix.options import Options
from mla_dispatch.problem import Shard
from mla_dispatch.runtime.planner import Request, decide_request
from tests.offload.support import SPEC, host_for, make_plan, random_caches, scrambled, snapshot

V4_ROWS = replace(SPEC, kv_lora_rank=448, value_dim=512)
TOKENS = list(range(100))


def rank_plan(device, shard):
    """One rank's plan, which needs no group as long as it selects nothing."""
    request = Request(SPEC, Options(), "fp8", page_size=16, max_context=1024, shard=shard)
    return md.Plan(lambda traits: decide_request(request, md.probe(device), traits), device, 1 << 20)


def assert_round_trip(plan, held_tokens, held_pages):
    caches = random_caches(plan, 2, 12)
    host, expected = host_for(plan, caches, 8), snapshot(caches, slice(held_pages))
    assert host.store(TOKENS, caches, range(6)) == held_tokens
    assert host.lookup(TOKENS[: held_tokens - 1]) == held_tokens - held_tokens // held_pages
    assert host.load(TOKENS, scrambled(caches), range(6, 12)) == held_tokens
    assert torch.equal(snapshot(caches, slice(6, 6 + held_pages)), expected)


@pytest.mark.parametrize("spec", [replace(SPEC, index_ratio=4, index_groups="tail"), V4_ROWS], ids=["groups", "fp8_v4"])
def test_pooled_keys_and_padded_pages_are_kept(device, spec):
    assert_round_trip(make_plan(device, spec), 96, 6)


@pytest.mark.parametrize(("shard", "pages"), [(Shard("indexer", 1, 3), 6), (Shard("context", 1, 3, 4), 2)], ids=str)
def test_a_ranks_page_stands_for_the_tokens_of_all_ranks(device, shard, pages):
    assert_round_trip(rank_plan(device, shard), 96, pages)


def test_ranks_whose_pages_end_apart_are_refused(device):
    with pytest.raises(md.errors.ConfigError, match=r"multiple of interleave \(32\)"):
        md.HostCache(rank_plan(device, Shard("context", 0, 2, 32)), 1, 1 << 20)


@pytest.mark.parametrize("rules", [{"index_ratio": 4}, {"index_heads": 0, "topk": 0, "window": 128}], ids=str)
def test_compressed_entries_and_windows_are_refused(device, rules):
    with pytest.raises(md.errors.ConfigError, match=r"DeepSeek-V4.*Prefill it again"):
        md.HostCache(make_plan(device, replace(V4_ROWS, **rules)), 1, 1 << 20)


@pytest.mark.parametrize(("skip", "result"), [(32, 64), (64, 64), (96, 96)])
def test_skipped_pages_are_left_alone(device, skip, result):
    plan = make_plan(device)
    caches = random_caches(plan, 2, 12)
    host, stored = host_for(plan, caches, 8), snapshot(caches, slice(4))
    host.store(TOKENS[:64], caches, range(4))
    expected = snapshot(scrambled(caches))
    expected[6 + skip // 16 : 10] = stored[skip // 16 :]
    assert host.load(TOKENS, caches, [-1, *range(7, 12)], skip=skip) == result
    assert torch.equal(snapshot(caches), expected)
    assert (host.stats.hits, host.stats.hit_tokens) == (result > skip, result - skip)


def test_a_bad_skip_is_refused(device):
    plan = make_plan(device)
    caches = random_caches(plan, 1, 6)
    host = host_for(plan, caches, 8)
    for skip in (-16, 17, 112, 16.0, None, False):
        with pytest.raises(md.errors.InputError, match="skip must be whole pages of 16 tokens, from 0 to 96"):
            host.load(TOKENS, caches, range(6), skip=skip)
    with pytest.raises(md.errors.InputError, match="a page twice"):
        host.load(TOKENS, caches, [0, 1, 2, 3, 4, 0], skip=16)
