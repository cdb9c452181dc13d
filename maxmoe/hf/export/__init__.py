"""Writes a model as a Hugging Face folder, a tensor at a time."""
