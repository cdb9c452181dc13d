"""Helpers that our Pallas kernels share, for TPUs, Mosaic GPU and Triton."""
