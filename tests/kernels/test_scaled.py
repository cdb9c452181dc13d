import subprocess
import sys
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest

from maxmoe.kernels.quant.formats import FP8_BLOCK, dequantize, quantize
from maxmoe.kernels.quant.scaled import BLOCK, Quantizer, narrowed
from maxmoe.planning.compiling import gpus


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_the_cast_rounds_every_tie_and_its_neighbours_as_numpy_does(name):
    dtype = getattr(ml_dtypes, name)
    ties = np.arange(2**16, dtype=np.uint32) << 16
    x = np.concatenate([ties, ties + 1, ties - 1]).view(np.float32)
    x = x[np.abs(x) <= float(ml_dtypes.finfo(dtype).max)]
    found = np.asarray(jax.jit(narrowed, static_argnums=1)(np.append(x, np.float32("nan")), name))
    np.testing.assert_array_equal(found[:-1].view(np.uint8), x.astype(dtype).view(np.uint8))
    assert np.isnan(found[-1])


def there_and_back(x):
    """Rounds as training does, and as the sampler does."""
    return Quantizer("float8_e4m3fn")(x, (1, BLOCK)).dequantized(), dequantize(quantize(x, FP8_BLOCK))


def test_on_a_gpu_a_barrier_parts_each_rounding_from_its_widening():
    traced = jax.jit(there_and_back).trace(jax.ShapeDtypeStruct((128, 128), "float32"))
    barriers = [traced.lower(lowering_platforms=(x,)).as_text().count("optimization_barrier") for x in ("cuda", "cpu")]
    assert barriers == [2, 0]


@pytest.mark.slow
@pytest.mark.skipif(not gpus.has_compiler(), reason="needs JAX's CUDA plugin")
def test_the_gpu_compiler_keeps_each_rounding():
    script = r"""
import re, jax
from maxmoe.parallel.hardware import parse_topology
from maxmoe.planning.compiling.gpus import absent_gpus
from tests.kernels.test_scaled import there_and_back
on_card = jax.NamedSharding(jax.sharding.Mesh(absent_gpus(parse_topology("h100-80gb-1"), 1), ["x"]), jax.P())
text = jax.jit(there_and_back).lower(jax.ShapeDtypeStruct((128, 128), "float32", sharding=on_card)).compile().as_text()
assert len(re.findall(r"= f8e4m3fn\S* convert", text)) == 2, text"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)
