"""From files to packed batches. Nothing here imports JAX."""
