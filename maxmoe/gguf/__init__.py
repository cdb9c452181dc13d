"""Writes a model as one GGUF file for llama.cpp. It needs the extra `gguf`."""
