"""The table of chips, against the names that xpk and JAX use."""

from types import SimpleNamespace

import pytest

from maxmoe.io.errors import InputError
from maxmoe.parallel.hardware import CHIPS, parse_topology
from maxmoe.parallel.target import Target


@pytest.mark.parametrize(
    ("name", "shape"),
    [  # From xpk's table of systems.
        ("tpu7x-2176", (4, 4, 68)),
        ("tpu7x-7808", (4, 4, 244)),
        ("tpu7x-12288", (16, 16, 24)),
        ("tpu7x-12544", (4, 8, 196)),
        ("tpu7x-16384", (16, 16, 32)),
        ("tpu7x-18432", (16, 24, 24)),
        ("v5p-16384", (4, 8, 256)),
        ("v5p-17920", (16, 20, 28)),
        ("h100-80gb-8", (8,)),
        ("A100-40GB-1", (1,)),
    ],
)
def test_a_name_gets_the_shape_that_xpk_gives_it(name, shape):
    assert parse_topology(name).shape == shape


def test_a_node_of_another_size_is_refused():
    with pytest.raises(InputError, match="b200-4 and b200-8"):
        parse_topology("b200-16")


@pytest.mark.parametrize(
    ("kind", "name"),
    [("TPU v5p", "v5p"), ("TPU v5", "v5p"), ("TPU v5e", "v5e"), ("TPU v6e", "v6e"), ("NVIDIA H200", "h200-141gb")],
)
def test_each_spelling_of_a_device_kind_finds_its_chip(kind, name):
    target = Target.of(SimpleNamespace(device_kind=kind))
    assert (target.known_chip, target.platform) == (CHIPS[name], CHIPS[name].platform)


@pytest.mark.parametrize(
    ("kind", "capability", "instruction", "has_fp8"),
    [
        ("NVIDIA H100 PCIe", "9.0", "wgmma", True),
        ("NVIDIA GB300", "10.3", "tcgen05", True),
        ("NVIDIA GeForce RTX 5090", "12.0", "mma", True),
        ("NVIDIA A10G", "8.6", "mma", False),
        ("Tesla T4", "7.5", "", False),
        ("AMD Instinct MI300X", "gfx942", "", False),
    ],
)
def test_a_card_outside_the_table_is_known_by_its_generation(kind, capability, instruction, has_fp8):
    target = Target.of(SimpleNamespace(platform="gpu", device_kind=kind, compute_capability=capability, core_count=80))
    assert (target.matrix_instruction, "fp8" in target.chip.eight_bit_flops) == (instruction, has_fp8)
    assert target.known_chip is None and target.memory_bytes is None
