"""Turns a decision into a Plan, and runs it."""
