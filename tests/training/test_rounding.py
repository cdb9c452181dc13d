"""bfloat16 weights learn as float32 ones do."""

import jax
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import maxmoe
from maxmoe.training.optim.optimizer import Optimizer
from maxmoe.training.optim.rounding import round_stochastically
from tests.support import read_metrics, run_command, saved_arrays
from tests.training.runs import RUN, train, write_data

rounded = jax.jit(round_stochastically, static_argnums=1)


@given(value=st.floats(-(2.0**100), 2.0**100, width=32, allow_subnormal=False), step=st.integers(0, 2**31 - 1))
def test_a_value_becomes_one_of_its_two_neighbours_and_is_kept_on_average(value, step):
    found = np.float64(rounded(np.full((128, 128), value, np.float32), "w", step))
    gap = 2.0 ** (np.frexp(value)[1] - 8)
    assert set(found.ravel()) <= {np.floor(value / gap) * gap, np.ceil(value / gap) * gap}
    assert abs(found.mean() - value) < 0.02 * gap  # That is five standard deviations.


def test_what_is_not_finite_stays_so():
    values = np.uint32([0x7F800000, 0xFF800000, 0x7FFFFFFF, 0xFFFFFFFF]).view(np.float32)
    np.testing.assert_equal(np.float32(rounded(values, "w", 0)), [np.inf, -np.inf, np.nan, np.nan])


def test_the_bits_differ_by_step_and_name_and_not_by_mesh():
    halfway = np.full((8, 32, 32), 1 + 2**-8, np.float32)
    first = np.array(rounded(halfway, "w", 0))
    for other in (rounded(halfway, "w", 1), rounded(halfway, "v", 0), np.roll(first, 1)):
        assert 0.47 < np.mean(np.array(other) == first) < 0.53
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 4)), ("a", "b"))
    sharded = rounded(jax.device_put(halfway, jax.NamedSharding(mesh, jax.P("a", None, "b"))), "w", 0)
    np.testing.assert_array_equal(sharded, first)


def test_small_updates_and_a_slow_second_moment_add_up_as_in_float32():
    optimizer = Optimizer(maxmoe.load_config(adam_b2=0.999, adam_weight_decay=0).optimizer, {"w": True}, [])

    def after_2000_steps(dtype):
        params = {"w": np.ones(4096, dtype)}

        def step(number, state):
            return optimizer.update(state[0], {"w": np.ones(4096, np.float32)}, state[1], 3e-5, number)

        params, (moments, *_) = jax.lax.fori_loop(0, 2000, step, (params, optimizer.initial_moments(params)))
        assert params["w"].dtype == moments.nu["w"].dtype == dtype
        return 1 - np.float64(params["w"]).mean(), np.float64(moments.nu["w"]).mean()

    assert after_2000_steps(ml_dtypes.bfloat16) == pytest.approx((2000 * 3e-5, 1 - 0.999**2000), rel=0.02)


@pytest.mark.slow
def test_a_run_in_bfloat16_resumes_bit_for_bit(tmp_path):
    write_data(tmp_path)
    keys = {"weight_dtype": "bfloat16", "eval_interval": -1, "metrics_file": ""}
    assert train(**keys, run_name="whole") == train(**keys, steps=5) == train(**keys) == 0
    np.testing.assert_equal(*(saved_arrays(run / "checkpoints/10") for run in (RUN, RUN.parent / "whole")))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_200_steps_at_a_low_rate_end_within_2_percent_of_float32():
    def final_loss(dtype):
        keys = f"weight_dtype={dtype} run_name={dtype} metrics_file={dtype}.jsonl steps=200 learning_rate=3e-5"
        keys += " eval_interval=200 eval_steps=8 enable_checkpointing=false enable_report=false jax_cache_dir="
        done = run_command("train", "smoke.yml", *keys.split(), environment={"XLA_FLAGS": ""})  # Optimized, for speed.
        assert done.returncode == 0, done.stderr
        lines = read_metrics(f"{dtype}.jsonl")
        assert lines[-1]["eval/avg_loss"] < 0.85 * lines[0]["learning/loss"]
        return lines[-1]["eval/avg_loss"]

    assert final_loss("bfloat16") == pytest.approx(final_loss("float32"), rel=0.02)
