"""What kernels of several architectures share."""
