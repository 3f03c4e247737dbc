"""Each test holds a stream up, so that a missing dependency shows as wrong bytes every time."""

import pytest
import torch

from mla_dispatch.errors import CaptureError
from tests.offload.support import host_for, make_plan, parts_of, random_caches, snapshot

pytestmark = pytest.mark.gpu

PAGES, LAYERS = 12, 3
LOW, HIGH = list(range(PAGES)), list(range(PAGES, 2 * PAGES))
FIRST, SECOND = range(16 * PAGES), range(1, 16 * PAGES + 1)


@pytest.fixture(params=[[], ["triton"]], ids=["triton", "torch"])
def plan(request, device):
    return make_plan(device, disable=request.param)


@pytest.fixture
def caches(plan):
    return random_caches(plan, LAYERS, 2 * PAGES)


@pytest.fixture(params=[100_000, 1 << 20], ids=["pieces", "one piece"])
def host(request, plan, caches):
    """Room for one prefix. Everything has run once, since loading a kernel would wait for the stall."""
    host = host_for(plan, caches, PAGES, staging_bytes=request.param)
    host.store(FIRST, caches, LOW)
    host.load(FIRST, caches, LOW)
    host.clear()
    paint(random_caches(plan, 1, 2 * PAGES), slice(PAGES), 0)
    snapshot(caches, slice(PAGES))
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    return host


def stall(stream):
    """Returns an event that completes when the stall is over."""
    with torch.cuda.stream(stream):
        torch.cuda._sleep(1_000_000_000)
    return stream.record_event()


def paint(caches, pages, value):
    for part in parts_of(caches):
        part[pages].fill_(value)


def test_store_sees_writes_that_are_still_queued(host, caches):
    stalled = stall(torch.cuda.current_stream())
    paint(caches, slice(PAGES), 7)
    host.store(FIRST, caches, LOW)
    host.load(FIRST, caches, HIGH)
    assert not stalled.query()
    assert (snapshot(caches) == 7).all()


def test_pages_may_be_overwritten_right_after_store(host, caches):
    expected = snapshot(caches, LOW)
    stalled = stall(host._transfer._stream)
    host.store(FIRST, caches, LOW)
    paint(caches, slice(PAGES), 7)
    assert not stalled.query()
    host.load(FIRST, caches, HIGH)
    assert torch.equal(snapshot(caches, HIGH), expected)


def test_pages_may_be_read_right_after_load(host, caches):
    host.store(FIRST, caches, LOW)
    stalled = stall(host._transfer._stream)
    host.load(FIRST, caches, HIGH)
    seen = snapshot(caches, slice(PAGES, None))
    assert not stalled.query()
    assert torch.equal(seen, snapshot(caches, LOW))


def test_load_waits_for_earlier_readers_of_its_pages(host, caches):
    host.store(FIRST, caches, LOW)
    expected = snapshot(caches, HIGH)
    stalled = stall(torch.cuda.current_stream())
    seen = snapshot(caches, slice(PAGES, None))
    host.load(FIRST, caches, HIGH)
    assert not stalled.query()
    assert torch.equal(seen, expected)


def test_the_pool_may_be_reused_from_another_stream_while_a_load_reads_it(plan, host, caches):
    target, other = random_caches(plan, LAYERS, 2 * PAGES), torch.cuda.Stream()
    host.store(FIRST, caches, LOW)
    torch.cuda.synchronize()
    stalled = stall(torch.cuda.current_stream())
    host.load(FIRST, target, LOW)
    with torch.cuda.stream(other):
        host.store(SECOND, caches, HIGH)
    host.load(SECOND, target, HIGH)
    assert not stalled.query()
    assert host.lookup(FIRST) == 0
    assert torch.equal(snapshot(target), snapshot(caches))


def test_caches_may_be_freed_right_after_a_store_from_another_stream(plan, host, caches):
    doomed, other = random_caches(plan, LAYERS, PAGES), torch.cuda.Stream()
    expected = snapshot(doomed)
    torch.cuda.synchronize()
    stall(other)
    with torch.cuda.stream(other):
        host.store(FIRST, doomed, LOW)
    del doomed
    zeroed = [plan.allocate_cache(PAGES) for _ in range(4 * LAYERS)]
    host.load(FIRST, caches, HIGH)
    assert torch.equal(snapshot(caches, HIGH), expected)
    assert not snapshot(zeroed).any()


def test_many_calls_queue_up_without_a_sync_and_each_keeps_its_own_page_numbers(host, caches):
    expected = snapshot(caches, LOW)
    stalled = stall(torch.cuda.current_stream())
    torch.cuda.set_sync_debug_mode("error")
    try:
        for page in LOW:
            host.store([page] * 16, caches, [page])
        for page in LOW:
            host.load([page] * 16, caches, [PAGES + page])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not stalled.query()
    assert torch.equal(snapshot(caches, HIGH), expected)


def test_device_memory_stays_within_the_staging_buffer(plan):
    caches = random_caches(plan, 8, 512)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    host = host_for(plan, caches, 512, staging_bytes=4 << 20)
    host.store(range(512 * 16), caches, range(512))
    host.load(range(512 * 16), caches, range(512))
    assert torch.cuda.max_memory_allocated() - before < 5 << 20


def test_capture_is_refused(host, caches):
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        paint(caches, slice(1), 0)
        with pytest.raises(CaptureError, match="outside the capture"):
            host.store(FIRST, caches, LOW)
    assert host.stats.stored_tokens == 0
