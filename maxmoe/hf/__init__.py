"""Hugging Face models: the families, and reading and writing their folders and PEFT's."""
