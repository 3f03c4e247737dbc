"""Adapters for other frameworks. None is imported unless asked for."""
