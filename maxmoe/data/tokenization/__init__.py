"""Loads tokenizers, and runs them behind one interface."""
