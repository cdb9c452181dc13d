"""Lowers a config's train step for its TPU slices, where libtpu cannot be had. That says nothing of VMEM or of fit.

Run it from the repository's root: python -m scripts.benchmarks.lowering CONFIG [key=value ...]
"""

import re
import sys
import time
from collections import Counter

import jax
import pytest

from maxmoe.commands.loading.loader import config_from_arguments
from maxmoe.commands.train_compile import steps_for_topology
from maxmoe.parallel.hardware import parse_topology
from tests.planning.tpu_stand_in import lowered_text, stand_in


def main() -> None:
    config, start = config_from_arguments(sys.argv[1], sys.argv[2:]), time.perf_counter()
    devices = parse_topology(config.compiling.compile_topology).devices * config.compiling.slices
    jax.config.update("jax_num_cpu_devices", devices)
    stand_in(pytest.MonkeyPatch())
    steps = steps_for_topology(config)
    text = lowered_text(steps)
    print(f"Lowered for {steps.layout.describe()}, in {time.perf_counter() - start:.0f} s")
    for name, calls in sorted(Counter(re.findall(r'kernel_name = "(.*?)"', text)).items()):
        print(f"  {calls:3} x {name}")


if __name__ == "__main__":
    main()
