"""The table of mixers, which names the values of `attention_type` and `mixer_pattern`."""

import pkgutil
from typing import Any

# Each is a subclass of `MixerSpec`, or where to import one from, as "module:Class".
MIXERS: dict[str, str | type | None] = {
    "global": "maxmoe.config.specs.mixers:GroupedQuerySpec",
    "mla": "maxmoe.config.specs.mixers:LatentSpec",
    "compressed": "maxmoe.config.specs.compressed:CompressedSpec",
    "gated_delta_net": "maxmoe.config.specs.recurrent:DeltaNetSpec",
    "kda": "maxmoe.config.specs.recurrent:KimiDeltaSpec",
    "mamba2": "maxmoe.config.specs.recurrent:MambaSpec",
    "no_mixer": None,  # Such a layer has only its MLP or its experts.
}


def imported(kind: str | type | None) -> Any:
    """Gives the class that "module:Class" names. Anything else is given back as it is."""
    return pkgutil.resolve_name(kind) if isinstance(kind, str) else kind
