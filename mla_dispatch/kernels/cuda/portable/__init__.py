"""Kernels that are built for several architectures."""
