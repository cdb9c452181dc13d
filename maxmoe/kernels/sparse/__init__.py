"""Sparse attention, in which each token attends to its own list of keys, and the indexer that chooses them."""
