"""One thin module per backend, each imported only when a plan chooses it."""
