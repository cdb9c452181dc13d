"""The sampler's own copy of the weights: a layer at a time, cast, with the experts fused and packed."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from maxmoe.checkpoint.storage.tally import settle
from maxmoe.config.groups.generation import GenerationSettings
from maxmoe.config.specs.mixers import AttentionSpec
from maxmoe.generation.dense import PROJECTIONS, DenseFormat, PackedMatrix
from maxmoe.io.errors import InputError
from maxmoe.kernels.quant.formats import QUANT_FORMATS, Format, QuantFormat
from maxmoe.kernels.quant.frozen import packed_format
from maxmoe.kernels.runners.fused import prepare
from maxmoe.model.decoder import Decoder
from maxmoe.model.layers import weights
from maxmoe.model.rounding import as_rounded, rounded_formats
from maxmoe.model.sources.adapters import beside_adapters
from maxmoe.model.sources.in_memory import InMemory
from maxmoe.model.sources.source import Shapes, Source, load_array
from maxmoe.parallel.target import Target

# A new array of a weight, or of one layer of it, as declared: (name, leading indices, declared).
Fetch = Callable[[str, tuple[int, ...], jax.ShapeDtypeStruct], jax.Array]

# Each device's packed weights are its own business, so they simply lie one after another.
EXPERTS_SPEC = jax.P(("expert", "tensor"))


def expert_format(config: GenerationSettings) -> str:
    """Names the format in which the sampler holds the experts. It refuses sizes that the format cannot divide."""
    name = config.sampling.moe_quant or {"bfloat16": "bf16"}.get(config.numerics.dtype, "float32")
    if (frozen := packed_format(config.lora)) and not config.sampling.moe_quant:
        # w4a16 has the fastest kernels, and holds any power-of-two scales exactly.
        name = "w4a16" if frozen.element == "e2m1" and frozen.block == 32 else config.lora.lora_weight_qtype
    multiple = QUANT_FORMATS[name].multiple
    if config.moe_layer_count and (config.expert_width % multiple or config.expert_size % multiple):
        raise InputError(
            f"moe_quant={name} needs {config.expert_width_key} and base_moe_mlp_dim to be multiples of {multiple}, "
            f"and they are {config.expert_width} and {config.expert_size}."
        )
    return name


def operand_formats(config: GenerationSettings) -> QuantFormat:
    """Only `moe_quant` rounds the experts' inputs. Experts that were packed for tuning take them as in training."""
    formats = QUANT_FORMATS[expert_format(config)]
    if config.sampling.moe_quant or not packed_format(config.lora):
        return formats
    return formats._replace(activations=Format(config.numerics.dtype))


class _Entry(NamedTuple):
    at: tuple[int, ...]
    inputs: dict[str, jax.ShapeDtypeStruct]  # By their names in the trainer.
    convert: Callable[[dict[str, jax.Array]], Any]


class SamplerWeights:
    """The arrays that the sampler reads, by name, and how each is made from a trainer's or a checkpoint's.

    `model` is the sampler's, with its head untied and its KV heads repeated. The rest is the trainer's.
    """

    def __init__(
        self, config: GenerationSettings, shapes: Shapes, model: Decoder, format: str, dense: DenseFormat | None
    ) -> None:
        self._config = config
        self._shapes = shapes
        self._layout = model.context.layout
        self._format = QUANT_FORMATS[format].weights
        self._dense = dense
        self._packers: dict[jax.P, Callable[[jax.Array], PackedMatrix]] = {}
        self.arrays: dict[str, Any] = {}
        self.specs: dict[str, jax.P] = {}
        self.is_whole = False
        self.version = 0  # It changes with the arrays, so that the engine drops what it cached under the old ones.
        self._entries: dict[str, _Entry] = {}
        declared = weights.values(model)
        stacks = Counter(layer.stack for layer in model.spec.all_layers)
        for stack, layers in stacks.items():
            names = [name for name in declared if name.startswith(f"{stack}/")]
            self._add_stack(stack, layers, {name: _one_layer(declared.pop(name)) for name in names}, format)
        for name, array in declared.items():
            self._add(name, name, (), array, self._converter(name, array))

    def _add_stack(self, stack: str, layers: int, declared: dict[str, jax.ShapeDtypeStruct], format: str) -> None:
        experts = {name: declared.pop(name) for name in list(declared) if "/experts/" in name and "_lora_" not in name}
        if format not in ("bf16", "float32"):  # Rounding to bfloat16 first would round twice.
            dtype = self._config.numerics.weight_dtype
            experts = {name: x.update(dtype=dtype) if x.ndim == 3 else x for name, x in experts.items()}
        converters = {name: self._converter(name, array) for name, array in declared.items()}
        fusing = self._fusing(experts, format)
        for place in range(layers):
            for name, array in declared.items():
                self._add(name.replace(stack, f"{stack}/{place}"), name, (place,), array, converters[name])
            if experts:
                self._entries[f"{stack}/{place}/experts"] = _Entry((place,), experts, fusing)
                self.specs[f"{stack}/{place}/experts"] = EXPERTS_SPEC

    def _add(self, key: str, name: str, at: tuple[int, ...], target: jax.ShapeDtypeStruct, converter: Any) -> None:
        source, declared, convert = converter or (name, target, lambda array: array)
        if not self._dense or target.ndim != 2 or name.rpartition("/")[2] not in PROJECTIONS:
            self._entries[key] = _Entry(at, {source: declared}, lambda arrays: convert(arrays[source]))
            self.specs[key] = target.sharding.spec
            return
        if self._dense.name not in ("bf16", "float32"):  # As for the experts.
            declared = declared.update(dtype=self._config.numerics.weight_dtype)
        pack = self._packer(name, target, self._dense)
        self._entries[key] = _Entry(at, {source: declared}, lambda arrays: pack(convert(arrays[source])))
        self.specs[key] = EXPERTS_SPEC

    def _packer(self, name: str, target: jax.ShapeDtypeStruct, dense: DenseFormat) -> Callable[..., PackedMatrix]:
        """Matrices that are split alike share one function, so that those of one shape compile once."""
        inputs = target.sharding.shard_shape(target.shape)[0]
        multiple = QUANT_FORMATS[dense.name].multiple
        if inputs % multiple:
            raise InputError(
                f"dense_quant={dense.name} needs the inputs of each matrix to be a multiple of {multiple}, "
                f"and {name} has {inputs} on each device."
            )
        if (spec := target.sharding.spec) not in self._packers:
            on_device = functools.partial(PackedMatrix.of, format=dense, shared_along=self._layout.tensor_axes)
            self._packers[spec] = jax.jit(self._layout.per_device(on_device, (spec,), EXPERTS_SPEC))
        return self._packers[spec]

    def _converter(self, name: str, target: jax.ShapeDtypeStruct) -> Any:
        """Gives, for a weight that the trainer holds otherwise, its name and declaration there, and the conversion."""
        config = self._config
        jit = functools.partial(jax.jit, out_shardings=target.sharding)
        whole = functools.partial(jax.ShapeDtypeStruct, dtype=target.dtype, sharding=self._layout.sharding(()))
        is_tied = config.model.logits_via_embedding
        if name == "head" and is_tied:
            return "embedding", whole(target.shape[::-1]), jit(jnp.transpose)
        if (copies := target.shape[-1] // self._shapes[name][-1]) > 1:  # Only keys and values are wider here.
            mixer = next(x.spec.mixer for x in config.spec.all_layers if name.startswith(f"{x.stack}/"))
            assert isinstance(mixer, AttentionSpec)
            heads = mixer.key_heads
            size = mixer.sizes.key
            leading = target.shape[:-1]
            return (
                name,
                whole((*leading, heads * size)),
                jit(lambda x: jnp.repeat(x.reshape(*leading, heads, size), copies, -2).reshape(target.shape)),
            )
        return None

    def _fusing(self, experts: dict[str, jax.ShapeDtypeStruct], format: str) -> Callable[..., Any]:
        layout = self._layout

        def on_device(arrays: dict[str, jax.Array]) -> Any:
            own = {name.rpartition("/")[2]: array for name, array in arrays.items()}
            return prepare(own, QUANT_FORMATS[format], layout.target.platform, layout.tensor_axes)

        specs = {name: array.sharding.spec for name, array in experts.items()}
        return jax.jit(layout.per_device(on_device, (specs,), EXPERTS_SPEC))

    def load(self, source: Source) -> None:
        if packed_format(self._config.lora) != self._format:  # Otherwise packing them here rounds them just so.
            source = beside_adapters(source, self._config)
        self._fill(lambda name, at, declared: load_array(source, name, declared, at), self._entries)
        settle(source)

    def sync(self, model: Decoder, only_trained: bool = False) -> None:
        """Copies, so that the trainer may donate its own arrays, and the sampler delete its own."""
        source = InMemory(as_rounded(model), self._config.lora)

        def fetch(name: str, at: tuple[int, ...], declared: jax.ShapeDtypeStruct) -> jax.Array:
            return jax.device_put(source.copy(name, at, declared.dtype), declared.sharding)

        self.take(fetch, trained_names(model) if only_trained else None)

    def take(self, fetch: Fetch, changed: Collection[str] | None = None) -> None:
        """Fetches the trainer's weights in the order of `needs`. `changed` names those that may differ, if not all."""
        self._fill(fetch, self._outdated(changed))

    def needs(self, changed: Collection[str] | None = None) -> list[tuple[str, tuple[int, ...], jax.ShapeDtypeStruct]]:
        """Lists the arguments with which `take` will call its `fetch`."""
        entries = [self._entries[key] for key in self._outdated(changed)]
        return [(name, entry.at, declared) for entry in entries for name, declared in entry.inputs.items()]

    def _outdated(self, changed: Collection[str] | None) -> list[str]:
        if changed is None or not self.is_whole:
            return list(self._entries)
        return [key for key, entry in self._entries.items() if not entry.inputs.keys().isdisjoint(changed)]

    def declare(self) -> None:
        """Stands shapes in for the arrays, so that the engine's programs can be compiled for absent devices."""
        for key, entry in self._entries.items():
            sharding = jax.NamedSharding(self._layout.mesh, self.specs[key])
            shapes = jax.eval_shape(entry.convert, entry.inputs)
            self.arrays[key] = jax.tree.map(lambda x, sharding=sharding: x.update(sharding=sharding), shapes)

    def free_memory(self) -> None:
        """Deletes the arrays. The next sync brings them all again."""
        self.is_whole = False
        while self.arrays:
            for array in jax.tree.leaves(self.arrays.popitem()[1]):
                array.delete()

    def _fill(self, fetch: Fetch, wanted: Iterable[str]) -> None:
        """Takes a chunk at a time, so that no more than one chunk is ever held twice."""
        settings = self._config.sampling
        keys = iter(wanted)
        self.version += 1
        self.is_whole = False
        while chunk := list(itertools.islice(keys, settings.reshard_chunk_size)):
            for key in chunk if settings.delete_dst_buffers else ():
                for array in jax.tree.leaves(self.arrays.pop(key, None)):
                    array.delete()
            self.arrays |= jax.block_until_ready({key: self._make(self._entries[key], fetch) for key in chunk})
        self.is_whole = True

    @staticmethod
    def _make(entry: _Entry, fetch: Fetch) -> Any:
        made = entry.convert({name: fetch(name, entry.at, declared) for name, declared in entry.inputs.items()})
        # A CPU runs independent programs at once, and their collectives could meet in different orders.
        return jax.block_until_ready(made) if Target.local().is_host else made


def trained_names(model: Decoder) -> list[str]:
    """Names the weights that a step can change. One that is rounded together with its adapter changes with that."""
    rounded = rounded_formats(model.context.qat_format, weights.unpacked_shapes(model))
    return [name for name, x in weights.named_weights(model).items() if not x.info.is_frozen or name in rounded]


def _one_layer(array: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    return array.update(shape=array.shape[1:], sharding=array.sharding.update(spec=jax.P(*array.sharding.spec[1:])))
