"""Kernels that need what SM90 alone has, such as wgmma."""
