import pytest

from mla_dispatch.ops.binding import Binding
from mla_dispatch.ops.workspace import Workspace
from mla_dispatch.probing.cards import CARDS
from mla_dispatch.probing.gpu import read_gpu


def binding_for(problem, device, as_sm=None):
    """With `as_sm`, this GPU takes the tiles and instructions of another, as under MLA_DISPATCH_ROUTE_AS."""
    gpu = read_gpu(device.index) if device.type == "cuda" else None
    if gpu and as_sm not in (None, gpu.sm):
        if gpu.real_sm != 90:
            pytest.skip("only an SM90 stands in for other GPUs here")
        gpu = gpu.model_copy(update={"sm": as_sm, "shared_memory": CARDS[as_sm][2], "routed_from": gpu.real_sm})
    return Binding(problem, device, gpu, None, Workspace(device), True)
