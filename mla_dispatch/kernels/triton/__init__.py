"""Our Triton kernels, each in one file with its tiles, `variants` and `bind`."""
