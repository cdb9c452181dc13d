"""Paged attention, for the generation engine: one interface, and a kernel for each kind of hardware."""
