"""The grouped matmul: one interface, one VJP, and a back end for each kind of hardware."""
