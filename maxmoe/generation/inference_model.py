"""A model as generation and evaluation hold it: on a mesh of its own, with packed weights and their kernels."""

import copy
import dataclasses
import functools
import logging
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxmoe.checkpoint.weights import find_weights, log_origin
from maxmoe.config.groups.generation import GenerationSettings
from maxmoe.config.sections.step import MeshConfig
from maxmoe.config.specs.model import Layer
from maxmoe.generation.dense import DenseFormat, PackedMatrix, read_packed
from maxmoe.generation.kernel_check import check_before_generating
from maxmoe.generation.weights import SamplerWeights, expert_format, operand_formats
from maxmoe.io.errors import InputError
from maxmoe.kernels.paged.selection import PagedChoice
from maxmoe.kernels.runners.fused import Adapters, FusedExperts, run_experts
from maxmoe.kernels.runners.selection import RunnerChoice
from maxmoe.model.block import Block
from maxmoe.model.declaring import declare_for_inference, initialize
from maxmoe.model.decoder import Decoder
from maxmoe.model.layers import weights
from maxmoe.model.layers.moe.exchange import ExpertRows
from maxmoe.model.sources.adapters import shapes_of, weight_shapes
from maxmoe.model.sources.source import check_shapes
from maxmoe.parallel.process import runtime

logger = logging.getLogger(__name__)

# Each shard, which is a set of tensor-parallel peers, has tokens of its own. Between layers its peers split those.
ROWS = jax.P(("data", "expert"))
HIDDEN = jax.P(None, ("data", "expert", "tensor"))

# So many of the rows that a matrix is given are real, if it is given this many.
LiveRows = tuple[jax.Array, int]


class InferenceModel:
    """The weights that a config names, or those of `trained`, on `devices`, which by default are all.

    On a CPU every product is batch invariant. With `drafts`, it also holds the model's first prediction layer. One
    that `starts_empty` has no weights until they are synced.
    """

    def __init__(
        self,
        config: GenerationSettings,
        trained: Decoder | None = None,
        devices: Sequence[jax.Device] | None = None,
        drafts: bool = False,
        starts_empty: bool = False,
    ) -> None:
        if config.sampling.moe_quant and not config.moe_layer_count:
            raise InputError("moe_quant packs experts, and the model has none. dense_quant packs its other matrices.")
        grid = _grid(config.mesh, devices or runtime.devices(config.run))
        if config.heads.base_num_query_heads % grid.shape[2]:
            raise InputError(f"ici_tensor_parallelism={grid.shape[2]} must divide base_num_query_heads.")
        self.config = config
        self.format = expert_format(config)
        depths = min(config.mtp.mtp_num_layers, int(drafts))
        kv_heads = ("base_num_kv_heads", "global_num_kv_heads")
        widened = config.with_values(**{key: math.lcm(getattr(config, key), grid.shape[2]) for key in kv_heads})
        self.declared = declare_for_inference(widened, grid, unties_head=True, prediction_layers=depths)
        self.layout = self.declared.context.layout
        self.layers = self.declared.spec.all_layers
        self.draft_layer = self.layers[-1] if depths else None
        self._shapes = weight_shapes(config)

        target = self.layout.target
        check_before_generating(config, self.layout)
        self.runner_name, self._runner = _chosen(RunnerChoice(target, config.sampling.moe_runner, self.format))
        self.attend = _chosen(PagedChoice(target))[1]
        if config.moe_layer_count:
            logger.info("Experts: %s, by the %s runner", self.format, self.runner_name)
        self.is_batch_invariant = _has_invariant_products(self.declared)
        dense = self._dense_format()
        read_packed(self.declared, self.is_batch_invariant)
        self.weights = SamplerWeights(config, self._shapes, self.declared, self.format, dense)
        if trained is not None:
            self.sync(trained)
        elif not starts_empty:
            self._load(grid, depths)

    def _dense_format(self) -> DenseFormat | None:
        """Without `dense_quant`, only the C++ runner takes dense matrices. It only transposes them."""
        settings = self.config.sampling
        if settings.dense_quant:
            name, runner = _chosen(RunnerChoice(self.layout.target, settings.moe_runner, settings.dense_quant))
            logger.info("Dense matrices: %s, by the %s runner", settings.dense_quant, name)
            return DenseFormat(settings.dense_quant, runner)
        plain = "bf16" if self.config.numerics.dtype == "bfloat16" else "float32"
        return DenseFormat(plain, self._runner) if self.runner_name == "cpu" else None

    def _load(self, grid: np.ndarray, depths: int) -> None:
        config = self.config
        source = find_weights(config)
        log_origin(source, config)
        if source is not None:
            self.weights.load(source)
            return
        as_stored = config.with_values(dtype=config.numerics.weight_dtype)
        seeded = declare_for_inference(as_stored, grid.reshape(-1, grid.shape[1], 1), prediction_layers=depths)
        self.weights.sync(initialize(seeded, config.run.init_weights_seed))

    def for_scoring(self) -> "InferenceModel":
        """Gives a view of the same weights that takes the fastest product for many rows, however that rounds."""
        view = copy.copy(self)
        view.declared = weights.map_weights(lambda _, weight: weight, self.declared)
        view.is_batch_invariant = False
        read_packed(view.declared, is_batch_invariant=False)
        return view

    def sync(self, trained: Decoder, only_trained: bool = False) -> None:
        check_shapes("The model to take weights from", shapes_of(trained), self._shapes)
        self.weights.sync(trained, only_trained)

    @property
    def shards(self) -> int:
        return self.layout.size(("data", "expert"))

    @functools.cached_property
    def _keys(self) -> dict[Layer | None, dict[str, str]]:
        """For each layer, and under None for the rest, this maps the names within it to those of the arrays."""
        prefixes = {layer: f"{layer.stack}/{layer.place}/" for layer in self.layers}
        keys: dict[Layer | None, dict[str, str]] = {
            layer: {key.removeprefix(prefix): key for key in self.weights.specs if key.startswith(prefix)}
            for layer, prefix in prefixes.items()
        }
        return keys | {None: {key: key for key in self.weights.specs if not key.startswith(tuple(prefixes.values()))}}

    def layer_arrays(self, layer: Layer | None) -> dict[str, Any]:
        """Gives a layer's arrays by their names within it, or for None those that belong to no layer."""
        return {name: self.weights.arrays[key] for name, key in self._keys[layer].items()}

    def layer_specs(self, layer: Layer | None) -> dict[str, jax.P]:
        return {name: self.weights.specs[key] for name, key in self._keys[layer].items()}

    def declared_block(self, layer: Layer) -> Block:
        return self.declared.mtp[0].layers if layer == self.draft_layer else self.declared.stacks[layer.stack]

    # ---- These run on each device.

    def block(self, layer: Layer, arrays: dict[str, Any], live_rows: LiveRows | None = None) -> Block:
        return filled(self.declared_block(layer), arrays, live_rows)

    def run_experts(self, block: Block, fused: FusedExperts, work: ExpertRows) -> jax.Array:
        """Stands in for the block's own experts, of which the block holds only the adapters."""
        size = self.config.expert_size // self.layout.size(self.layout.tensor_axes)
        adapters = Adapters(block.experts.changes, size) if block.experts.has_adapters else None
        rows = (work.rows_MD, work.weights_M, work.sizes_G)
        return run_experts(self._runner, operand_formats(self.config), self.config.mlp, fused, *rows, adapters)


def filled(module: weights.Tree, arrays: dict[str, Any], live_rows: LiveRows | None = None) -> weights.Tree:
    """Gives a declared module with these arrays. A weight that is not among them is left empty."""

    def fill(name: str, weight: Any) -> Any:
        array = arrays.get(name)
        if live_rows and isinstance(array, PackedMatrix):
            array = dataclasses.replace(array, live_rows=live_rows[0], of_rows=live_rows[1])
        return weight.replace(array)

    return weights.map_weights(fill, module)


def routing_dtype(num_experts: int) -> Any:
    """Gives the narrowest type that numbers the experts. The router masks padding itself, whatever stands there."""
    return jnp.uint8 if num_experts <= 256 else jnp.int32


def _has_invariant_products(model: Decoder) -> bool:
    """Only the C++ kernels are known to sum a row in the same order among any number of rows."""
    return model.context.backends.wi.name == "cpu"


def _chosen(choice: RunnerChoice | PagedChoice) -> tuple[str, Any]:
    name = choice.usable()[0]
    return name, choice.build(name)


def _grid(mesh: MeshConfig, devices: Sequence[jax.Device]) -> np.ndarray:
    """Lays the devices out as [data, expert, tensor]. Along the first axis, each holds a copy of the model."""
    asked = mesh.sizes("ici")
    left = len(devices) // math.prod(size for size in asked.values() if size != -1)
    expert, tensor = (max(left, 1) if asked[axis] == -1 else asked[axis] for axis in ("expert", "tensor"))
    if len(devices) % (expert * tensor):
        raise InputError(
            f"ici_expert_parallelism={expert} x ici_tensor_parallelism={tensor} must divide the {len(devices)} devices."
        )
    return np.array(devices).reshape(-1, expert, tensor)
