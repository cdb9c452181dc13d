"""Updates the weights: the optimizer, its learning-rate schedule, and the adjustments that follow each update."""
