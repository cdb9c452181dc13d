"""LoRA and frozen weights: which weights of a model train, and the adapters that stand beside the others."""
