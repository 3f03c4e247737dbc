"""The plans of one model: one for each kind of layer and device. Those of a device share their workspace."""

import inspect
from dataclasses import replace
from typing import Any

import torch

import mla_dispatch as md
from mla_dispatch.errors import ConfigError, require_positive_int

NOT_OPTIONS = ("spec", "device", "group", "shard", "interleave", "share_workspace")


class Plans:
    def __init__(self, max_context: int, options: dict[str, Any]) -> None:
        known = [name for name in inspect.signature(md.plan).parameters if name not in NOT_OPTIONS]
        if unknown := [name for name in options if name not in known]:
            raise ConfigError(f"patch has no option {unknown[0]}; it takes {', '.join(known)}")
        require_positive_int("max_context", max_context)
        self._max_context = max_context
        self._options = options
        self._by_device: dict[torch.device, dict[md.ModelSpec, md.Plan]] = {}

    def on(self, device: torch.device, spec: md.ModelSpec, context: int = 0) -> md.Plan:
        """Stock models run past their nominal context, so a plan that is outgrown gives way to one twice as long."""
        plans = self._by_device.setdefault(device, {})
        plan = plans.get(spec)
        if plan is None or plan.max_context < context:
            max_context = self._max_context
            while max_context < context:
                max_context *= 2
            sees_all = spec.topk and not spec.index_heads
            sized = replace(spec, topk=max(1, max_context // spec.index_ratio)) if sees_all else spec
            other = next(iter(plans.values()), None)
            plan = md.plan(sized, device=device, max_context=max_context, share_workspace=other, **self._options)
            plans[spec] = plan
        return plan

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model plans anew."""
        return {**vars(self), "_by_device": {}}
