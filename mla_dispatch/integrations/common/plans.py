"""Plans that all of an engine's layers of one kind share."""

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch

from mla_dispatch.runtime.plan import Plan
from mla_dispatch.runtime.planner import plan as make_plan
from mla_dispatch.spec import ModelSpec

_plans: WeakValueDictionary[tuple[object, ...], Plan] = WeakValueDictionary()


def shared_plan(spec: ModelSpec, kv_cache_dtype: str, prepare: Callable[[Plan], None], **options: Any) -> Plan:
    """`prepare` sees each plan once, when it is new. `options` are those of `plan`."""
    key = (spec, kv_cache_dtype, *sorted(item for item in options.items() if item[0] != "share_workspace"))
    if (plan := _plans.get(key)) is None:
        engines_dtype = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)  # an engine changes this, and the device, while it builds a model
        try:
            with torch.device("cpu"):
                plan = make_plan(spec, kv_cache_dtype, **options)
                prepare(plan)
        finally:
            torch.set_default_dtype(engines_dtype)
        _plans[key] = plan
    return plan
