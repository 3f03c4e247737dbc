"""Run by test_calls.py, each in a process that has one release on its path.

A stand-in computes from the arguments that the vendor's Python hands it, and restates the checks and the
hazards of the C++ that it replaces. It proves our call, never the kernel.
"""
