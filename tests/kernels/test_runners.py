import functools
from pathlib import Path

import jax
import numpy as np
import pytest

import maxmoe
from maxmoe.io.errors import InputError
from maxmoe.kernels.quant.formats import QUANT_FORMATS
from maxmoe.kernels.runners import selection
from maxmoe.kernels.runners.cpu import CpuRunner
from maxmoe.kernels.runners.fused import fuse, prepare, run_experts
from maxmoe.parallel.target import Target
from tests.kernels.builds import BUILDS, load
from tests.kernels.packed_formula import FORMULAS

CPU = Target("cpu", "cpu")
ACTIVATION = maxmoe.load_config(mlp_activations_limit=2.5, swiglu_alpha=1.7, swiglu_up_offset=1).mlp
ROWS = 12


@functools.cache
def case(format):
    """Four experts with outliers, all-zero blocks, tiny blocks and an all-zero matrix, in awkward sizes."""
    multiple, generator = QUANT_FORMATS[format].multiple, np.random.default_rng(0)
    width, hidden = (-(-size // multiple) * multiple for size in (141, 70))
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    arrays = {name: np.float32(generator.normal(0, 0.1, (4, *shape))) for name, shape in shapes.items()}
    for array in arrays.values():
        array[:, :32, 3], array[:, 5, 7] = 0, 4.1
        array[:, 32:64, 9] *= 1e-4
    arrays["down"][3] = 0
    arrays |= {f"{name}_bias": np.float32(generator.normal(0, 0.3, (4, shape[1]))) for name, shape in shapes.items()}
    rows = np.float32(generator.normal(size=(ROWS, width)))
    rows[1, 3], rows[2, :128] = 31, 0
    fused = jax.jit(lambda arrays: prepare(arrays, QUANT_FORMATS[format], "cpu"))(arrays)
    return arrays, rows, np.float32(generator.random(ROWS)), fused


@functools.cache
def expected(format, sizes):
    (arrays, rows, weights, _), (of_weights, of_rows) = case(format), FORMULAS[format]
    experts, hidden = np.repeat(range(4), sizes), []
    # Gate and up are one matrix, but no block spans the two.
    parts = [[arrays["gate"][e].T, arrays["up"][e].T] for e in range(4)]
    gate_up = [
        np.concatenate([of_weights(x) for x in pair]) if format == "fp8_block" else of_weights(np.concatenate(pair))
        for pair in parts
    ]
    for expert, row in zip(experts, of_rows(rows[: len(experts)]), strict=True):
        gate, up = np.split(gate_up[expert] @ row, 2)
        gate, up = (
            np.minimum(gate + arrays["gate_bias"][expert], 2.5),
            np.clip(up + arrays["up_bias"][expert], -2.5, 2.5),
        )
        hidden.append(gate / (1 + np.exp(-1.7 * gate)) * (up + 1))
    out, down = np.zeros(rows.shape), [of_weights(matrix.T) for matrix in arrays["down"]]
    for index, (expert, row) in enumerate(zip(experts, of_rows(np.array(hidden)), strict=True)):
        out[index] = weights[index] * (down[expert] @ row + arrays["down_bias"][expert])
    return out


def check(runner, format):
    _, rows, weights, fused = case(format)
    run = jax.jit(functools.partial(run_experts, runner, QUANT_FORMATS[format], ACTIVATION))
    for sizes in ((7, 0, 2, 1), (0, 1, 0, 0), (3, 4, 5, 0)):
        spare = np.arange(ROWS)[:, None] >= sum(sizes)
        found = run(fused, np.where(spare, np.nan, rows), weights, np.int32(sizes))
        # One hidden value may round the other way. A wrong scale is hundreds of times worse.
        np.testing.assert_allclose(found, expected(format, sizes), atol=5e-4)


@pytest.mark.parametrize(
    ("name", "format"), [(name, format) for name, x in selection.RUNNERS.items() for format in x.formats]
)
def test_each_runner_follows_the_formula_in_each_format(name, format):
    check(selection.RunnerChoice(CPU, name, format).build(name), format)


@pytest.mark.slow
@pytest.mark.parametrize("build", [name for name in BUILDS if name in ("avx2", "portable")])
@pytest.mark.parametrize("format", ["float32", "nvfp4", "mxfp8", "w4a8"])
def test_the_builds_with_decoders_of_their_own_decode_alike(build, format):
    check(CpuRunner(load(build)), format)


@pytest.mark.parametrize("format", [name for name in QUANT_FORMATS if name not in ("float32", "bf16")])
def test_packed_experts_are_small(format):
    arrays = dict.fromkeys(["gate", "up", "down"], jax.ShapeDtypeStruct((4, 1024, 1024), "float32"))
    packed = jax.tree.leaves(jax.eval_shape(lambda arrays: prepare(arrays, QUANT_FORMATS[format], "cpu"), arrays))
    share = sum(x.size * x.dtype.itemsize for x in packed) / (3 * 4 * 1024 * 1024 * 2)
    assert share <= (0.53 if QUANT_FORMATS[format].weights.element == "e4m3" else 0.30)


def test_each_device_fuses_its_own_halves():
    gates, ups = np.split(np.arange(1, 5), 2), np.split(np.arange(5, 9), 2)
    assert np.concatenate([fuse([gate, up], 3) for gate, up in zip(gates, ups, strict=True)]).tolist() == [
        1,
        2,
        0,
        5,
        6,
        0,
        3,
        4,
        0,
        7,
        8,
        0,
    ]


def test_one_formats_pack_cannot_reach_another():
    _, rows, weights, fused = case("w4a16")
    with pytest.raises(TypeError, match="were prepared as"):
        run_experts(
            selection.run_xla, QUANT_FORMATS["humming"], ACTIVATION, fused, rows, weights, np.int32([1, 0, 0, 0])
        )


def test_a_named_runner_says_why_it_cannot_serve():
    with pytest.raises(InputError, match=r"The pallas runner takes only .* not nvfp4"):
        selection.RunnerChoice(CPU, "pallas", "nvfp4").usable()
    with pytest.raises(InputError, match="does not run on a GPU"):
        selection.RunnerChoice(Target("gpu", "H100"), "cpu", "bf16").usable()
    assert selection.RunnerChoice(CPU, "auto", "bf16").usable() == ["cpu", "xla"]


def support_table():
    lines = [
        ["`moe_quant`", *(f"`{name}` ({', '.join(x.platforms).upper()})" for name, x in selection.RUNNERS.items())],
        ["---"] * (1 + len(selection.RUNNERS)),
    ]
    for format in QUANT_FORMATS:
        label = "empty, with `dtype=float32`" if format == "float32" else f"`{format}`"
        lines.append([label, *(x.proven if format in x.formats else "refused" for x in selection.RUNNERS.values())])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def test_the_docs_hold_the_generated_support_table():
    assert support_table() in (Path(__file__).parents[2] / "docs/sampling.md").read_text()
