"""Our own kernels. Tile choices are data, kept apart from the kernels."""
