"""A module for each op: its arguments object, their checks, the shapes of its results, its samples and its warm-up."""
