"""The flags that every run gives XLA's GPU compiler. `xla_flags` and XLA_FLAGS override them."""

import importlib.util

_FLAGS = (
    # XLA would compile and time dozens of Triton kernels for each dense product, to match cuBLAS at best.
    "--xla_gpu_enable_triton_gemm=false",
    # Timing its choices also makes a start slow, and lets a resumed run sum in another order than the first did.
    "--xla_gpu_autotune_level=0",
)


def default_xla_flags() -> tuple[str, ...]:
    """None without a GPU plugin, since libtpu reads the same variable, and ends the process over an unknown flag."""
    return _FLAGS if importlib.util.find_spec("jax_plugins") else ()
