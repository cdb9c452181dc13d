"""Reads what a model has written: its reasoning, its words and its tool calls."""
