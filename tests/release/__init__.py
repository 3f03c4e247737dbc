"""Holds the package to what release 0.1.0 offered and wrote. That release wrote `files/`, so never regenerate them."""
