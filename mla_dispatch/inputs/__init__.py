"""The caches and batches that ops take, and the checks on their arguments."""
