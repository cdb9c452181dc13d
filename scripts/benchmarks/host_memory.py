"""One measurement of `decoding.py --memory`, in a process of its own: host_memory.py TASK FOLDER."""

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

import maxmoe
from maxmoe.checkpoint.storage.writer import CheckpointWriter
from maxmoe.commands.export import export
from maxmoe.model.layers.weights import values


def megabytes(name: str) -> float:
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def measured(label: str, action: Callable[[], Any]) -> Any:
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before, result = megabytes("VmRSS"), action()
    print(f"{label}: peak {megabytes('VmHWM') - before:.0f} MB above the start")
    return result


task, folder = sys.argv[1:]
jax.devices()
config = maxmoe.load_config(hf_model_path=folder, weight_dtype="bfloat16", base_output_directory=f"{folder}/runs")
if task == "import":
    model = measured("import", lambda: maxmoe.load_model(config))
    print(f"the weights are {sum(x.nbytes for x in values(model).values()) / 1e6:.0f} MB")
    sampler = maxmoe.Sampler(config, model=model)
    with jax.log_compiles():
        measured("second sync", lambda: sampler.sync_weights(model))
    writer = CheckpointWriter(config, global_batch=1)
    writer.save(1, {"weights": values(model)}, data_position={})
    writer.close()
else:
    measured(task, lambda: export(config.replace(export_path=f"{folder}/out", export_shard_bytes=200_000_000)))
