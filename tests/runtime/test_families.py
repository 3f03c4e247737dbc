import pytest
import torch

from tests.conformance.rules import ON_GPU
from tests.runtime.families import FAMILIES, Layer

EVERY_FAMILY = pytest.mark.parametrize("shape", FAMILIES.values(), ids=FAMILIES)
PREFILL = [150 if ON_GPU else 7, 1, 4]


def lengths_for(layer):
    return [[layer.longest, 128, 7], [129, 0, layer.longest - 3]]


@EVERY_FAMILY
@pytest.mark.parametrize("new", [1, 3, PREFILL], ids=["decode", "draft", "prefill"])
def test_a_step_matches_the_reference(shape, new):
    layer = Layer(shape, new, check=not ON_GPU)
    layer.move_to(lengths_for(layer)[0])
    layer.verify(layer.step())


@pytest.mark.gpu
@EVERY_FAMILY
@pytest.mark.parametrize("new", [1, 3], ids=["decode", "draft"])
def test_a_graph_replays_with_new_lengths(shape, new):
    layer, graph = Layer(shape, new, strict=True), torch.cuda.CUDAGraph()
    layer.plan.warmup(max_next_n=new)
    with torch.cuda.graph(graph):
        results = layer.step()
    for lengths in lengths_for(layer):
        layer.move_to(lengths)
        graph.replay()
        layer.verify(results)


@pytest.mark.parametrize("family", ["v4-ratio-128", "v4.1"])
def test_a_step_compiles_to_one_graph(family):
    layer = Layer(FAMILIES[family], 2)
    layer.move_to(lengths_for(layer)[0])
    torch.compiler.reset()
    layer.verify(torch.compile(layer.step, fullgraph=True, backend="aot_eager")())
