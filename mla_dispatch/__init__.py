"""Sparse MLA on the fastest kernels that the GPU and the installed libraries allow."""

from mla_dispatch.errors import MLADispatchError
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.inputs.cache import Cache
from mla_dispatch.inputs.convert import to_fp8_ds_mla
from mla_dispatch.offload.host_cache import HostCache
from mla_dispatch.probing.environment import Environment
from mla_dispatch.probing.machine import probe
from mla_dispatch.runtime.graphs import DecodeGraphs
from mla_dispatch.runtime.merging import merge_attention
from mla_dispatch.runtime.plan import Plan
from mla_dispatch.runtime.planner import plan
from mla_dispatch.spec import ModelSpec

__version__ = "0.1.0"

__all__ = [
    "Batch",
    "Cache",
    "DecodeGraphs",
    "Environment",
    "HostCache",
    "MLADispatchError",
    "ModelSpec",
    "Plan",
    "merge_attention",
    "plan",
    "probe",
    "to_fp8_ds_mla",
]
