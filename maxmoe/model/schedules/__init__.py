"""The order in which training runs a model's layers, and what it keeps of each for the backward pass."""
