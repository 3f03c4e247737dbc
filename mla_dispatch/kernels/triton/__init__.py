"""Our Triton kernels: one file for each op, and the tile choices apart from them."""
