from mla_dispatch.ops.binding import Binding
from mla_dispatch.ops.workspace import Workspace
from mla_dispatch.probing.gpu import read_gpu

SM120_SHARED_MEMORY = 101376


def binding_for(problem, device, shared_memory=None):
    """With `shared_memory`, this GPU takes the tiles of one that has so much."""
    gpu = read_gpu(device.index) if device.type == "cuda" else None
    if gpu and shared_memory:
        gpu = gpu.model_copy(update={"shared_memory": shared_memory})
    return Binding(problem, device, gpu, None, Workspace(device), True)
