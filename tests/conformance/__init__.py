"""The one contract, held against every rule that this machine can run."""
