"""The recurrence that Mamba-2, Gated DeltaNet and Kimi's delta attention share, and its kernels."""
