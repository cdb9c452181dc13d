"""Saving a run, and finding the weights that a config names."""
