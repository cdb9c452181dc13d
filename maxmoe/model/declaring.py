"""From a config and devices to a model: its kernels and shardings, and then its first weights."""

import functools
import logging
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import AbstractMesh, Mesh

from maxmoe.config import Config
from maxmoe.config.checks import refuse_conflicts
from maxmoe.config.idle import keys_for_a_tpu
from maxmoe.kernels.attention.selection import AttentionKernels
from maxmoe.kernels.gmm.selection import Backends, choose_backends
from maxmoe.kernels.gmm.xla import XlaBackend
from maxmoe.layers import weights
from maxmoe.layers.context import Context
from maxmoe.model.decoder import Decoder
from maxmoe.model.slots import drawn_into_slots, with_slots
from maxmoe.model.tuning import check_packed_layout, for_tuning
from maxmoe.parallel.layout import STAGE, TENSOR_PARALLEL, Layout
from maxmoe.parallel.target import HOST, Target
from maxmoe.quant.recipes import choose_recipe
from maxmoe.settings import base_config
from maxmoe.settings.defaults import logical_axes

logger = logging.getLogger(__name__)

_LARGE_WEIGHT_BYTES = 16 << 20


def declare_model(config: Config, mesh: Mesh) -> Decoder:
    """The model with every weight's shape, type and sharding, and no values yet."""
    refuse_conflicts(config, logical_axes())
    target = Target.of(mesh.devices.flat[0])
    if not target.uses_libtpu and (idle := keys_for_a_tpu(config, base_config(), interprets=target.is_host)):
        logger.info("These keys have an effect only on a TPU: %s", ", ".join(idle))
    model = _declare(config, mesh)
    _report_replicated(model, model.context.layout)
    return model


def declare_for_inference(config: Config, devices: np.ndarray) -> Decoder:
    """On devices of [data, expert, tensor]. Its weights need no gathering and no cast, and it drops no token."""
    rules = {"activation_batch": ["data", "expert"], "exp": ["expert"]} | {name: ["tensor"] for name in TENSOR_PARALLEL}
    base = base_config()
    plain = config.model_copy(
        update={name: getattr(base, name) for name in ("mesh", "dispatch", "objective", "tiles")}
    ).replace(
        logical_axis_rules=list(rules.items()),
        use_ring_of_experts=True,
        quantization="",
        lora_weight_qtype="",  # The sampler packs its experts in its own way.
        gmm_backend="auto",
        megablox=True,
        use_tokamax_gmm=False,
    )
    model = _declare(plain, Mesh(devices, ("data", "expert", "tensor")))

    def in_compute_type(_: str, weight: nnx.Variable) -> nnx.Variable:
        return weight.replace(
            weight.get_raw_value().update(dtype=jnp.float32 if weight.info.is_precise else config.numerics.dtype)
        )

    return weights.map_weights(in_compute_type, model)


def _declare(config: Config, mesh: Mesh) -> Decoder:
    layout = Layout.of(config, mesh, Target.of(mesh.devices.flat[0]))
    target, numerics = layout.target, config.numerics
    context = Context(
        layout,
        numerics.dtype,
        config.model.normalization_layer_epsilon,
        choose_backends(config.kernels, config.tiles, numerics.quantization, target, numerics.dtype),
        choose_recipe(numerics),
        AttentionKernels(target, config.kernels, config.splash, numerics.dtype),
    )
    check_packed_layout(config, layout)
    return weights.placed(with_slots(for_tuning(Decoder(context, config), config)), layout)


def declare_shapes(config: Config) -> Decoder:
    """The model's shapes and types, with no devices, and without the seconds that choosing kernels takes."""
    axes = config.mesh.mesh_axes
    layout = Layout(AbstractMesh((1,) * len(axes), axes), config.mesh, HOST)
    backends = Backends(*[XlaBackend()] * 4)
    attention = AttentionKernels(HOST, config.kernels, config.splash, config.numerics.dtype)
    context = Context(layout, config.numerics.dtype, 0.0, backends, None, attention)
    return for_tuning(Decoder(context, config), config)


def _report_replicated(model: Decoder, layout: Layout) -> None:
    """Names large weights that are copied along an axis that exists to split them."""
    copied = []
    for name, weight in weights.named_weights(model).items():
        unused = [axis for axis in layout.axes if axis not in ("data", STAGE, *sum(weight.info.split, ()))]
        shard_bytes = math.prod(weight.shape) * weight.dtype.itemsize // layout.size(sum(weight.info.split, ()))
        if unused and shard_bytes >= _LARGE_WEIGHT_BYTES:
            copied.append(f"{name} {list(weight.shape)} along {', '.join(unused)}")
    if copied:
        logger.warning(
            "Large weights are replicated, since no logical axis rule divides them evenly: %s.", "; ".join(copied)
        )


def initialize(model: Decoder, seed: int) -> Decoder:
    """The declared model with random weights, each device making its own shards with no word to the others."""
    shardings = {name: declared.sharding for name, declared in weights.values(model).items()}

    @functools.partial(jax.jit, out_shardings=shardings)
    def draw_weights(seed: jax.Array) -> dict[str, jax.Array]:
        key = jax.random.key(seed, impl="threefry2x32")
        return drawn_into_slots(model, lambda declared: weights.initial_values(declared, key))

    return weights.with_values(model, draw_weights(np.uint32(seed)))
