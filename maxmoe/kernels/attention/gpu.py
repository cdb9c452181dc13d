"""Fused attention for NVIDIA GPUs, from tokamax."""

from dataclasses import dataclass
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

# tokamax's public function takes segments only as a length x length mask.
from tokamax._src.ops.attention import api, base

from maxmoe.errors import InputError
from maxmoe.kernels.attention.kernel import CONTEXT
from maxmoe.kernels.attention.visibility import Visibility


@dataclass(frozen=True)
class GpuAttention:
    soft_cap: float
    implementations: tuple[str, ...] = ("mosaic_gpu", "triton")  # The first that takes the case runs.

    def describe(self) -> str:
        return "flash (tokamax)"

    def __call__(
        self,
        query_BLHK: jax.Array,
        key_BSGK: jax.Array,
        value_BSGV: jax.Array,
        visibility: Visibility,
        sinks_H: jax.Array | None = None,
    ) -> jax.Array:
        assert sinks_H is None, "choose_attention passes this kernel over"
        ranges = visibility.ranges()[:, None]
        mask = base.Mask(k_start=ranges[..., 0], k_end=ranges[..., 1])
        options: dict[str, Any] = {"mask": mask, "logits_scale": 1.0, "logits_soft_cap": self.soft_cap or None}
        refusals = []
        for name in filter(api.IMPLEMENTATIONS.__contains__, self.implementations):
            try:
                return checkpoint_name(api.IMPLEMENTATIONS[name](query_BLHK, key_BSGK, value_BSGV, **options), CONTEXT)
            except NotImplementedError as error:
                refusals.append(f"{name}: {error}")
        raise InputError(
            f"No fused attention kernel takes this model ({'; '.join(refusals)}). Set attention=dot_product."
        )
