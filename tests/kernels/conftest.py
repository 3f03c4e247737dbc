import pytest
import torch

from mla_dispatch.backends.interface import Binding
from mla_dispatch.backends.workspace import Workspace
from mla_dispatch.probing.environment import Gpu
from mla_dispatch.problem import Problem
from mla_dispatch.spec import ModelSpec

SM120_SHARED_MEMORY = 101376


@pytest.fixture(params=["own tiles", pytest.param("SM120's tiles", marks=pytest.mark.gpu)])
def bind(request, device):
    """Makes a Binding. The kernels are called directly, so that no rule can route a case elsewhere."""
    torch.manual_seed(0)
    gpu = None
    if device.type == "cuda":
        found = torch.cuda.get_device_properties(device)
        own = request.param == "own tiles"
        gpu = Gpu(
            name=found.name,
            sm=10 * found.major + found.minor,
            sm_count=found.multi_processor_count,
            shared_memory=found.shared_memory_per_block_optin if own else SM120_SHARED_MEMORY,
        )

    def make(cache_format="fp8_ds_mla", heads=16, index_heads=64, topk=2048, rope_dim=64, **options):
        problem = Problem(ModelSpec(heads, index_heads, topk, 0.1352, rope_dim=rope_dim), cache_format, **options)
        return Binding(problem, device, gpu, None, Workspace(device), True)

    return make
