"""Generates text with the training model's own blocks, on a mesh and weights of its own."""
