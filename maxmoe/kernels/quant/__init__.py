"""8-bit number formats, their scales, and the recipes for training with them."""
