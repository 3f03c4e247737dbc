"""Runs the sparse MLA models of transformers on mla-dispatch. See docs/transformers.md."""

from mla_dispatch.integrations.transformers.patching import patch, unpatch

__all__ = ["patch", "unpatch"]
