"""The capability matrix and the pure decision over it. Nothing here imports torch."""
