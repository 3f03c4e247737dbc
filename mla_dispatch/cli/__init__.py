"""The `mla-dispatch` command."""
