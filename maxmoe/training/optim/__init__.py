"""The optimizer, its learning-rate schedule, and the adjustments that follow each update."""
