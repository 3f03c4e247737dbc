"""Our own kernels. Each has one host module, with its arguments, tiling, `variants` and `bind`."""
