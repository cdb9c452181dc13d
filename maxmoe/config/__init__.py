"""The config: its keys, their defaults and checks, and the specs that follow from them. Nothing here imports JAX."""
