"""The mixers that attend to a few chosen keys, and the indexers that choose them."""
