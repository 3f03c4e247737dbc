import pytest
import torch

import mla_dispatch as md
from mla_dispatch.backends.per_step import per_step
from tests.conformance.data import ints


class Model:
    """Three layers, whose schedule is a copy of the lengths."""

    def __init__(self):
        self.batch, self.builds = md.Batch.decode(ints([[0], [1]]), ints([5, 6])), 0
        self.layers = [ints([0]) for _ in range(3)]

    def build(self):
        self.builds += 1
        return self.batch.seq_lens.clone()

    def run(self, *layers, key="schedule"):
        return [per_step(self.batch, self.layers[layer], key, self.build) for layer in layers][-1]


def test_once_a_step_for_each_key():
    model = Model()
    model.run(0, 1, 2, 0, 1, 2)
    assert model.builds == 2
    model.run(1, key="another")
    assert model.builds == 3


def test_an_edit_that_torch_cannot_see_is_picked_up_by_the_next_step():
    model = Model()
    model.run(0, 1, 2)
    model.batch.seq_lens.data.add_(1)
    assert model.run(0, 1).tolist() == [6, 7]


@pytest.mark.parametrize("inference", [False, True])
def test_an_edit_between_two_layers_is_picked_up(inference):
    with torch.inference_mode(inference):
        model = Model()
        model.run(0, 1)
        model.batch.seq_lens.add_(1)
        assert model.run(2).tolist() == [6, 7]


@pytest.mark.gpu
def test_each_graph_builds_its_own_once():
    model, graphs, stream = Model(), [], torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        model.run(0)
    for layers in ((1,), (2, 0)):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            graphs.append((graph, model.run(*layers)))
    assert model.builds == 3
    assert model.run(1).tolist() == [5, 6]
    for length, (graph, schedule) in enumerate(reversed(graphs)):
        model.batch.seq_lens.fill_(length)
        graph.replay()
        assert schedule.tolist() == [length, length]
