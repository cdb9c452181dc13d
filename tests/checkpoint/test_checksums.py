"""Checksums and fingerprints notice elements that have changed places, however an array is cut."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from maxmoe.checkpoint.fingerprints import Fingerprinted
from maxmoe.checkpoint.storage import checksums as module
from maxmoe.checkpoint.storage import tally
from maxmoe.checkpoint.storage.checksums import checksum_of_part, checksums
from maxmoe.config.pipeline_plan import plan_pipeline
from maxmoe.io.errors import InputError
from maxmoe.model.sources.source import Overlay, read_part, whole
from tests.support import small_config

STACK = np.random.default_rng(0).normal(size=(3, 4, 6, 2)).astype(jnp.bfloat16).astype(np.float32)


class Array:
    def __init__(self, array):
        self.array = array

    def read(self, name, index, out):
        out[...] = self.array[index]


def fingerprinted(array, expected):
    source = Fingerprinted(Array(array), {"w": array.shape}, expected)
    read_part(source, "w", whole(array.shape), np.float32)
    return source.found["w"]


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int8])
@pytest.mark.parametrize("array", [STACK * 9, np.sign(STACK)], ids=["normal", "signs alone"])
def test_another_order_along_any_axis_is_noticed(array, dtype):
    array = array.astype(dtype)
    others = [np.take(array, [1, 0, *range(2, size)], axis) for axis, size in enumerate(array.shape)]
    square = array[:, :, :4]
    for of in (lambda x: checksum_of_part(x, whole(x.shape)), lambda x: fingerprinted(x, {})):
        assert len({of(x) for x in [array, *others, square.copy(), square.swapaxes(1, 2).copy()]}) == 7


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.data())
def test_the_parts_add_up_to_the_whole(shape, data):
    array, index = np.random.default_rng(0).normal(size=shape).astype(np.float32), whole(tuple(shape))
    axis = data.draw(st.integers(0, len(shape) - 1))
    cut = data.draw(st.integers(0, shape[axis]))
    parts = [(*index[:axis], span, *index[axis + 1 :]) for span in (slice(0, cut), slice(cut, shape[axis]))]
    assert sum(checksum_of_part(array[part], part) for part in parts) % 2**32 == checksum_of_part(array, index)


@pytest.mark.parametrize("on_devices", [False, True])
def test_devices_shards_and_a_pipelines_stages_give_the_same_checksum(on_devices, monkeypatch):
    pipeline = plan_pipeline(small_config(base_num_decoder_layers=3, first_num_dense_layers=0), stages=2)
    mesh = jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType.Auto,) * 2, devices=jax.devices()[:4])
    staged = "mu/moe_layers/w"
    stored = {"stack": STACK, staged: STACK, "half": STACK[0].astype(jnp.bfloat16), "count": np.array(-7, np.int32)}
    held = stored | {staged: np.stack([STACK[0], STACK[2], STACK[1], 0 * STACK[0]])}
    specs = {"stack": jax.P(None, "a", "b"), staged: jax.P("a"), "half": jax.P(None, None, "b"), "count": jax.P()}
    arrays = {name: jax.device_put(held[name], jax.NamedSharding(mesh, spec)) for name, spec in specs.items()}
    expected = {name: checksum_of_part(x, whole(x.shape)) for name, x in stored.items()}
    monkeypatch.setattr(module.jax, "process_count", lambda: 1 + on_devices)
    assert checksums(arrays, pipeline) == expected


def test_hosts_that_have_each_read_a_part_notice_a_change_together(monkeypatch):
    def read_by_two_hosts(array, expected):
        hosts = [Fingerprinted(Array(array), {"w": array.shape}, expected) for _ in range(2)]
        for host, layers in zip(hosts, [(0, 1), (1, 2)], strict=True):  # Both hold layer 1.
            for layer in layers:
                read_part(host, "w", whole(array.shape, (layer,)), np.float32)
        assert not hosts[0].found
        monkeypatch.setattr(tally.hosts, "from_every_host", lambda parts: [parts, hosts[1].tally._parts])
        tally.settle(Overlay(Array(array), hosts[0], ["w"]))
        return hosts[0].found

    expected = {"w": fingerprinted(STACK, {})}
    monkeypatch.setattr(tally.hosts, "count", lambda: 2)
    assert read_by_two_hosts(STACK, expected) == expected
    with pytest.raises(InputError, match="w differs"):
        read_by_two_hosts(STACK[::-1], expected)


@pytest.mark.parametrize("array", [STACK, STACK[0, 0, :, 0]], ids=["stack", "vector"])
def test_a_fingerprint_of_format_2_is_checked_and_then_replaced(array):
    rows = array.astype(jnp.bfloat16).view(np.uint16).reshape(-1, array.shape[-1]).tolist()
    expected = {"w": f"{sum(place * sum(row) for place, row in enumerate(rows, 1)):016x}"}
    with pytest.raises(InputError, match="w differs"):
        fingerprinted(2 * array, dict(expected))
    assert fingerprinted(array, expected) == expected["w"] == fingerprinted(array, {})
