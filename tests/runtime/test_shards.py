import json
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from mla_dispatch.errors import ConfigError
from tests.conformance.models import HY4
from tests.launching import torchrun
from tests.runtime import shard_cases
from tests.runtime.families import Layer
from tests.runtime.steps import make_plan

CASES = [
    *("context", "context with ties", "context in blocks"),
    *("indexer in prefill", "indexer with candidates", "indexer with groups"),
]
REFUSED = ["shard", "interleave", "topk", "max_tokens", "batch_invariant", "window", "index_ratio", "index_first"]


def test_two_three_and_four_ranks_give_what_one_would(tmp_path):
    """One test, since starting the ranks takes most of its time. With a GPU, they all share it."""
    torchrun(shard_cases.__file__, tmp_path, ranks=4)
    outcomes = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(4)]
    assert {outcomes[3][f"{case} on {world}"] for case in CASES for world in (2, 3, 4)} == {"passed"}
    for option in REFUSED:
        (message,) = {outcome[option] for outcome in outcomes}
        assert message.startswith("ConfigError")
        assert option in message


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard": "context"}, "pass group="),
        ({"shard": "heads"}, "shard must be"),
        ({"interleave": 4}, "needs shard='context'"),
        ({"shard": "context", "interleave": 0}, "interleave must be"),
    ],
)
def test_options_that_cannot_shard_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        make_plan(**options)


@pytest.fixture
def one_nccl_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.mark.gpu
@pytest.mark.parametrize("shard", ["context", "indexer"])
def test_a_sharded_step_is_captured_under_nccl(shard, one_nccl_rank):
    layer, graph = Layer(replace(HY4, heads=16), 6, group=one_nccl_rank, shard=shard), torch.cuda.CUDAGraph()
    assert layer.plan.cudagraph
    layer.plan.warmup(max_next_n=6)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        results = layer.step()
    for lengths in ([layer.longest, 0, 70], [9, layer.longest - 1, 2049]):
        layer.move_to(lengths)
        graph.replay()
        layer.verify(results)
    graph.reset()  # NCCL waits for its graphs to go before it ends
