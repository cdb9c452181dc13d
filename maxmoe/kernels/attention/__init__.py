"""Causal attention within segments: one interface, and a kernel for each kind of hardware."""
