"""The grouped matmul for Hopper and Blackwell, in Mosaic GPU."""
