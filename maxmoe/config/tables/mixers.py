"""The table of mixers, which names the values of `attention_type` and `mixer_pattern`."""

import pkgutil
from typing import Any

# Each is a subclass of `MixerSpec`, or where to import one from, as "module:Class".
MIXERS: dict[str, str | type] = {
    "global": "maxmoe.config.specs.mixers:GroupedQuerySpec",
    "mla": "maxmoe.config.specs.mixers:LatentSpec",
    "gated_delta_net": "maxmoe.config.specs.mixers:DeltaNetSpec",
}


def imported(kind: str | type) -> Any:
    """Gives the class that "module:Class" names. A class is given back as it is."""
    return pkgutil.resolve_name(kind) if isinstance(kind, str) else kind
