"""Reads the GPU, the toolchain and the installed libraries into an Environment."""
