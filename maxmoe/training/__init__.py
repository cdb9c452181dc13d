"""Trains a model: the train step, its optimizer and state, and the loop that runs it."""
