import pytest
import torch

from mla_dispatch.problem import Problem
from mla_dispatch.spec import ModelSpec
from tests.kernels.bindings import binding_for


@pytest.fixture(params=["own tiles", pytest.param("SM120's tiles", marks=pytest.mark.gpu)])
def bind(request, device):
    """Makes a Binding. The kernels are called directly, so that no rule can route a case elsewhere."""
    torch.manual_seed(0)
    as_sm = None if request.param == "own tiles" else 120

    def make(cache_format="fp8_ds_mla", heads=16, index_heads=64, topk=2048, **options):
        of_spec = {name: options.pop(name) for name in ModelSpec.__dataclass_fields__ if name in options}
        problem = Problem(ModelSpec(heads, index_heads, topk, 0.1352, **of_spec), cache_format, **options)
        return binding_for(problem, device, as_sm)

    return make
