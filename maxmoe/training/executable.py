"""Gets the compiled train step: from the compiler, or from a file that `train_compile` wrote."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

import jax
from jax.experimental import serialize_executable

from maxmoe.config.schema import PROGRAM_KEYS
from maxmoe.io.errors import InputError
from maxmoe.io.paths import read_bytes, write_bytes
from maxmoe.planning.report import MEMORY_ADVICE
from maxmoe.training.step import Steps

_MAGIC = b"maxmoe train step\n"
_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}


class DoesNotFit(InputError):
    """The error for a step that needs more memory than a device has. `needed_bytes` is None if it is not known."""

    def __init__(self, needed_bytes: int | None, detail: str) -> None:
        super().__init__(f"The step does not fit a device's memory. {detail} {MEMORY_ADVICE}")
        self.needed_bytes = needed_bytes


def compile_step(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    """Compiles a step. If memory runs out, it raises a short error in place of the compiler's many pages."""
    try:
        return lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        message = str(error)
        # A GPU kernel that overflows shared memory is our own fault, which no smaller batch mends.
        if "RESOURCE_EXHAUSTED" not in message or "Shared memory size limit" in message:
            raise
        if "vmem" in message[:600].lower():
            kernel = re.search(r"%(\S+) = ", message)
            raise InputError(
                f"The kernel {kernel[1] if kernel else ''} overflows VMEM. Halve its largest wi_tile_*, wo_tile_* or "
                "sa_block_* key, unset the tile keys to have them fitted, or raise --xla_tpu_scoped_vmem_limit_kib in "
                "libtpu_flags."
            ) from None
        summary = message.removeprefix("RESOURCE_EXHAUSTED: ").strip().splitlines()[0]
        used = re.search(r"(?:Used |\()([\d.]+)([KMGT]?)", summary)
        raise DoesNotFit(int(float(used[1]) * _UNITS[used[2]]) if used else None, summary[:300]) from None


def _identity(steps: Steps) -> dict[str, Any]:
    """Lists all that decides what the compiled step computes, and where it can run."""
    source = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        source.update(path.read_bytes())
    settings = steps.config.to_dict()
    return {
        "maxmoe's source": source.hexdigest()[:12],
        "jax": jax.__version__,
        "libtpu": steps.layout.target.compiler_version,
        "the device": steps.layout.target.device_kind,
        "the mesh": dict(steps.mesh.shape),
        "the objective": type(steps.objective).__qualname__,
        "the grouped matmul": steps.model.context.backends.wi.describe(),
        "the fusion of its passes": steps.model.context.backends.fused is not None,
        **{key: settings[key] for key in PROGRAM_KEYS},
        **steps.objective.compiled_settings(),
    }


def save_step(compiled: jax.stages.Compiled, steps: Steps, name: str) -> None:
    """Writes a compiled train step to a file, with all that `load_step` needs to check that it suits a run."""
    payload = serialize_executable.serialize(compiled)[0]
    header = {"identity": _identity(steps), "sha256": hashlib.sha256(payload).hexdigest()}
    write_bytes(name, _MAGIC + json.dumps(header).encode() + b"\n" + payload, advice="Set compiled_trainstep_file.")


def load_step(steps: Steps, name: str) -> jax.stages.Compiled:
    """Reads the step that `save_step` wrote. The file holds a program, so it must come from a source that you trust."""
    content = read_bytes(name, advice="It is the compiled_trainstep_file, which train_compile writes.")
    first_line, _, payload = content.removeprefix(_MAGIC).partition(b"\n")
    try:
        header = json.loads(first_line) if content.startswith(_MAGIC) else {}
    except ValueError:
        header = {}
    if header.get("sha256") != hashlib.sha256(payload).hexdigest():
        raise InputError(f"compiled_trainstep_file {name} is damaged, or was not written by train_compile.")
    saved = header["identity"]
    differences = [
        f"{key} was {saved.get(key)} and is {now}" for key, now in _identity(steps).items() if saved.get(key) != now
    ]
    if differences:
        raise InputError(f"{name} was compiled for another run: {'; '.join(differences)}. Run train_compile again.")
    inputs, outputs = steps.train_step_trees()
    return serialize_executable.deserialize_and_load(
        payload, inputs, outputs, execution_devices=list(steps.mesh.devices.flat)
    )
