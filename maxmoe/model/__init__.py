"""The decoder, built from one block."""
