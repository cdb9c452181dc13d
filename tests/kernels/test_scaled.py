import jax
import ml_dtypes
import numpy as np
import pytest

from maxmoe.kernels.quant.scaled import narrowed


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_the_cast_rounds_every_tie_and_its_neighbours_as_numpy_does(name):
    dtype = getattr(ml_dtypes, name)
    ties = np.arange(2**16, dtype=np.uint32) << 16
    x = np.concatenate([ties, ties + 1, ties - 1]).view(np.float32)
    x = x[np.abs(x) <= float(ml_dtypes.finfo(dtype).max)]
    found = np.asarray(jax.jit(narrowed, static_argnums=1)(np.append(x, np.float32("nan")), name))
    np.testing.assert_array_equal(found[:-1].view(np.uint8), x.astype(dtype).view(np.uint8))
    assert np.isnan(found[-1])
