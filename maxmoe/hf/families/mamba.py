"""What the families with Mamba-2 share."""

import math
from collections.abc import Mapping

from maxmoe.config.sections.architecture import AttentionConfig
from maxmoe.hf.families.names import Outputs, fused
from maxmoe.hf.families.settings import Settings
from maxmoe.io.errors import InputError

FLOAT32_WEIGHTS = ("router/bias", "attention/log_decay_rate", "attention/time_step_bias", "attention/skip")


def parameters(mixer: str) -> dict[str, str]:
    """Gives the tensors that lie directly in the module `mixer`."""
    names = {"time_step_bias": "dt_bias", "log_decay_rate": "A_log", "skip": "D"}
    return {f"attention/{ours}": f"{mixer}.{theirs}" for ours, theirs in names.items()}


def modules(mixer: str, heads: AttentionConfig) -> Mapping[str, str | Outputs]:
    """Gives the modules within the module `mixer`. One of them fuses all projections of the input."""
    keys = heads.mamba_num_groups * heads.mamba_state_dim
    convolved = {"value": heads.mamba_num_heads * heads.mamba_head_dim, "key": keys, "query": keys}
    return {
        **fused(f"{mixer}.in_proj", {"gate": convolved["value"], **convolved, "time_step": heads.mamba_num_heads}),
        **fused(f"{mixer}.conv1d", {f"{name}_conv": size for name, size in convolved.items()}),
        "attention/out_norm": f"{mixer}.norm",
        "attention/out": f"{mixer}.out_proj",
    }


def refuse_time_step_limits(theirs: Settings) -> None:
    """Refuses a clamp on the time steps. No published model has one."""
    for setting in ("time_step_limit", "mamba_dt_limit"):
        # transformers writes infinity as {"__float__": "Infinity"}.
        limits = [float(x["__float__"] if isinstance(x, dict) else x) for x in theirs.get(setting) or (0, math.inf)]
        if limits != [0, math.inf]:
            raise InputError(f"{setting}={limits} is not supported, only [0, inf].")
