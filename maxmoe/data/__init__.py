"""Turns data files into packed batches. Nothing here imports JAX.

A record passes the subpackages in this order: `sources` finds its file, `formats` parses it, `records` takes its
document, `encoding` tokenizes that with `chat` and `tokenization`, `cache` stores the ids, and `order` places them in
rows. `dataset.Dataset` is the entry point.
"""
