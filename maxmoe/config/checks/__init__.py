"""Checks of combinations of keys: those that are impossible, and those that leave a key without effect."""
