"""The sampler's fused experts: products with packed weights, for the forward pass alone."""
