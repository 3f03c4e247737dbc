"""Measures ops beside their peers and the hardware floor."""
