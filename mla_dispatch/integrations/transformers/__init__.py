"""Runs the DeepSeek-V3.2 and GLM-5 models of transformers on mla-dispatch. See docs/transformers.md."""

from mla_dispatch.integrations.transformers.patching import patch, unpatch

__all__ = ["patch", "unpatch"]
