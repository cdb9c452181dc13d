"""Builds a model from its settings and a mesh: its kernels, shapes and shardings, and then its random weights."""

import dataclasses
import functools
import logging
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import AbstractMesh, Mesh

from maxmoe.config.checks.idle_keys import keys_for_a_tpu
from maxmoe.config.defaults import base_config
from maxmoe.config.groups.model import ModelSettings
from maxmoe.config.specs.model import ModelSpec
from maxmoe.kernels.attention.selection import AttentionKernels
from maxmoe.kernels.gmm.selection import Backends, choose_backends
from maxmoe.kernels.gmm.xla import XlaBackend
from maxmoe.kernels.quant.recipes import Recipe, choose_recipe
from maxmoe.model.decoder import Decoder
from maxmoe.model.layers import weights
from maxmoe.model.layers.context import Context
from maxmoe.model.lora.tuning import check_packed_layout, for_tuning
from maxmoe.model.pipeline.stacks import drawn_by_stages, staged_model
from maxmoe.model.rounding import check_rounding
from maxmoe.parallel.layout import STAGE, TENSOR_PARALLEL, Layout
from maxmoe.parallel.target import HOST, Target

logger = logging.getLogger(__name__)

_LARGE_WEIGHT_BYTES = 16 << 20


def declare_model(config: ModelSettings, mesh: Mesh) -> Decoder:
    """Gives the model with every weight's shape, type and sharding, and no values yet."""
    target = Target.of(mesh.devices.flat[0])
    if not target.uses_libtpu and (idle := keys_for_a_tpu(config, interprets=target.is_host)):
        logger.info("These keys have an effect only on a TPU: %s", ", ".join(idle))
    model = _declare(config, config.spec, mesh)
    _report_replicated(model, model.context.layout)
    return model


def declare_for_inference(
    config: ModelSettings, devices: np.ndarray, unties_head: bool = False, prediction_layers: int = 0
) -> Decoder:
    """Declares the model on devices of [data, expert, tensor], with only so many prediction layers.

    Its weights need no gathering and no cast, and it drops no token. `unties_head` gives a tied head its own matrix.
    """
    rules = {"activation_batch": ["data", "expert"], "exp": ["expert"]} | {name: ["tensor"] for name in TENSOR_PARALLEL}
    rules["ngram_vocab"] = ["data", "expert", "tensor"]
    base = base_config()
    plain = config.model_copy(
        update={name: getattr(base, name) for name in ("mesh", "dispatch", "objective", "tiles")}
    ).with_values(
        logical_axis_rules=list(rules.items()),
        mtp_num_layers=prediction_layers,
        use_ring_of_experts=True,
        quantization="",
        lora_weight_qtype="",  # The sampler packs its experts in its own way.
        gmm_backend="auto",
        megablox=True,
        use_tokamax_gmm=False,
    )
    spec = dataclasses.replace(plain.spec, has_tied_head=False) if unties_head else plain.spec
    model = _declare(plain, spec, Mesh(devices, ("data", "expert", "tensor")))

    def in_compute_type(_: str, weight: nnx.Variable) -> nnx.Variable:
        return weight.replace(
            weight.get_raw_value().update(dtype=jnp.float32 if weight.info.is_precise else config.numerics.dtype)
        )

    return weights.map_weights(in_compute_type, model)


def _declare(config: ModelSettings, spec: ModelSpec, mesh: Mesh) -> Decoder:
    layout = Layout.of(config, mesh, Target.of(mesh.devices.flat[0]))
    numerics = config.numerics
    backends = choose_backends(config.kernels, config.tiles, numerics.quantization, layout.target, numerics.dtype)
    model = Decoder(_context(config, layout, backends, choose_recipe(numerics)), spec)
    check_layout(model, config, layout)
    return weights.placed(staged_model(layout.pipeline, for_tuning(model, config)), layout)


def declare_shapes(config: ModelSettings) -> Decoder:
    """Gives the model's shapes and types, with no devices, and without the seconds that choosing kernels takes."""
    axes = config.mesh.mesh_axes
    layout = Layout(AbstractMesh((1,) * len(axes), axes), config.mesh, HOST)
    plain = XlaBackend()
    context = _context(config, layout, Backends(plain, plain, plain, plain), recipe=None)
    return for_tuning(Decoder(context, config.spec), config)


def _context(config: ModelSettings, layout: Layout, backends: Backends, recipe: Recipe | None) -> Context:
    check_rounding(config)
    return Context(
        layout=layout,
        dtype=config.numerics.dtype,
        norm_epsilon=config.spec.norm_epsilon,
        backends=backends,
        recipe=recipe,
        qat_format=config.numerics.qat_format,
        attention=AttentionKernels(layout.target, config.kernels, config.splash, config.numerics.dtype),
        memory=config.memory,
        dispatch=config.dispatch,
        losses=config.objective,
        reports_logits=config.optimizer.use_qk_clip,
        uses_iota_embed=config.kernels.use_iota_embed,
    )


def check_layout(model: Decoder, config: ModelSettings, layout: Layout) -> None:
    """Raises InputError if the layout cannot split one of the model's mixers, or its packed experts."""
    for mixer in model.mixers.values():
        mixer.check_layout(layout, config.batch.max_target_length)
    check_packed_layout(config, layout)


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
    """Gives the declared model random weights. Each device draws its shards without any communication."""
    shardings = {name: declared.sharding for name, declared in weights.values(model).items()}

    @functools.partial(jax.jit, out_shardings=shardings)
    def draw_weights(seed: jax.Array) -> dict[str, jax.Array]:
        key = jax.random.key(seed, impl="threefry2x32")
        return drawn_by_stages(model.context.layout, model, lambda declared: weights.initial_values(declared, key))

    return weights.with_values(model, draw_weights(np.uint32(seed)))
