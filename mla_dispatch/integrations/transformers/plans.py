"""The plans of one model: one for each device, shared by the layers there."""

import inspect
from typing import Any

import torch

import mla_dispatch as md
from mla_dispatch.errors import ConfigError

NOT_OPTIONS = ("spec", "device", "group")


class Plans:
    def __init__(self, spec: md.ModelSpec, max_context: int, options: dict[str, Any]) -> None:
        known = [name for name in inspect.signature(md.plan).parameters if name not in NOT_OPTIONS]
        if unknown := [name for name in options if name not in known]:
            raise ConfigError(f"patch has no option {unknown[0]}; it takes {', '.join(known)}")
        self._spec = spec
        self._max_context = max_context
        self._options = options
        self._by_device: dict[torch.device, md.Plan] = {}

    def on(self, device: torch.device, context: int = 0) -> md.Plan:
        """Stock models run past their nominal context, so a plan that is outgrown gives way to one twice as long."""
        plan = self._by_device.get(device)
        if plan is None or plan.max_context < context:
            max_context = self._max_context
            while context and max_context < context:
                max_context *= 2
            plan = md.plan(self._spec, device=device, max_context=max_context, **self._options)
            self._by_device[device] = plan
        return plan

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model plans anew."""
        return {**vars(self), "_by_device": {}}
