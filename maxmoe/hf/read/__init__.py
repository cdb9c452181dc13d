"""Reads the weights in a Hugging Face or PEFT folder as a `Source`."""
