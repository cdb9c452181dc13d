"""`Family`, the base class of transformers' model families. Its defaults are those of Llama, the ancestor of most."""

import copy
from collections.abc import Collection, Iterator, Mapping
from typing import Self

import numpy as np

from maxmoe.config.groups.model import Architecture
from maxmoe.config.specs.layer import LayerSpec
from maxmoe.config.specs.mixers import AttentionSpec
from maxmoe.config.specs.model import Layer
from maxmoe.hf.families.names import (
    Experts,
    FusedExperts,
    Outputs,
    Place,
    SeparateExperts,
    Shape,
    module_and_kind,
    transposed,
)
from maxmoe.hf.families.rope import read_rope, write_rope_scaling
from maxmoe.hf.families.settings import REQUIRED, Key, Settings, allow_only, look_up
from maxmoe.io.errors import InputError

_MOST_LAYERS = 10_000
_NOISE = ("attention_dropout", "hidden_dropout", "router_jitter_noise")
ROUTER_TENSORS = {"kernel": "weight", "logit_bias": "bias", "bias": "e_score_correction_bias", "table": "tid2eid"}


class Family:
    """One `model_type` of transformers: how its config.json maps to our keys, and its tensors to our weights.

    A subclass fills in the tables, and overrides a method where its models have a quirk.
    """

    model_type: str
    architecture: str
    other_model_types: tuple[str, ...] = ()  # They are read as this family, and exported under `model_type`.

    # ---- config.json

    settings: Mapping[str, Key]
    fixed: Mapping[str, object] = {}  # Our keys that their code does not let vary.
    allowed: Mapping[str, tuple[object, ...]] = {"hidden_act": ("silu", "swish")}  # Any other value is refused.
    rope_theta = 10_000.0  # This and the next two stand where config.json does not say.
    rope_scaling: Mapping[str, object] = {}
    rotary_share: float | None = None  # Of a head. None: the family has no partial_rotary_factor.
    has_only_experts = False  # Every layer has a router, and `intermediate_size` is an expert's.
    needs_divisible_width = False  # transformers insists that the heads divide the width, whatever their size.

    def text_settings(self, theirs: Settings) -> Settings:
        """Gives the part of a config.json that is about the language model."""
        return theirs

    def read(self, theirs: Settings) -> Settings:
        """Translates a config.json to our keys. A setting that changes the maths is honoured, or refused by name."""
        ours: Settings = {"rope_interleave": False, "normalize_embedding_logits": False, **self.fixed}
        for setting, key in self.settings.items():
            value = look_up(theirs, setting, key.default)
            if value is REQUIRED:
                raise InputError(f"config.json lacks {setting}.")
            ours[key.name] = key.if_null if value is None else value
        heads = ours["base_num_query_heads"]
        layers = ours["base_num_decoder_layers"]
        if not isinstance(layers, int) or layers > _MOST_LAYERS:
            raise InputError(f"num_hidden_layers={layers} must be a whole number, of at most {_MOST_LAYERS:,}.")
        ours["base_num_kv_heads"] = ours.get("base_num_kv_heads") or heads
        if "head_dim" in ours:
            ours["head_dim"] = ours["head_dim"] or ours["base_emb_dim"] // heads
        for setting, values in self.allowed.items():
            allow_only(theirs, setting, *values)
        return ours | self.read_positions(theirs, ours["max_position_embeddings"])

    def read_positions(self, theirs: Settings, context: int) -> Settings:
        """Gives our keys for RoPE."""
        return read_rope(theirs, self.rope_theta, dict(self.rope_scaling), self.rotary_share, context)

    def remarks(self, theirs: Settings) -> Iterator[str]:
        """Yields a warning for each setting that is accepted and has no effect."""
        if noise := [name for name in _NOISE if theirs.get(name)]:
            yield f"Training here adds no noise, so {' and '.join(noise)} in config.json has no effect."

    def as_exported(self, config: Architecture) -> Architecture:
        """Gives an architecture of the same function, in the form that transformers and vLLM read alike.

        Export changes the weights to match: it reorders RoPE's pairs, writes a tied head out, and adds biases of 0.
        """
        return config

    def write(self, config: Architecture) -> Settings:
        """Gives the nearest config.json. Export reads it back, and takes it only if it computes the same function."""
        ours = config.to_dict() | {"base_moe_mlp_dim": config.expert_size}
        if self.has_only_experts:
            ours["base_mlp_dim"] = config.expert_size
        return {
            "architectures": [self.architecture],
            "model_type": self.model_type,
            "hidden_act": "silu",
            **{setting: ours[key.name] for setting, key in self.settings.items()},
            "rope_theta": config.rope.rope_max_timescale,
            "rope_scaling": write_rope_scaling(config.rope),
            **({} if self.rotary_share is None else {"partial_rotary_factor": config.heads.partial_rotary_factor}),
        }

    def obstacles(self, config: Architecture) -> Iterator[str]:
        """Names what transformers would refuse or misread, although the config.json reads back rightly here."""
        if self.has_only_experts and not config.moe_layer_count:
            yield "num_experts=1"
        if self.needs_divisible_width and config.model.base_emb_dim % config.heads.base_num_query_heads:
            yield "a base_emb_dim that base_num_query_heads does not divide"

    def vllm_differences(self, config: Architecture) -> Iterator[str]:
        """Yields what vLLM does otherwise than transformers with an exported config. Each completes "vLLM ..."."""
        return iter(())

    # ---- Tensors

    prefix = "model."  # Before every name but the head's.
    other_prefixes: tuple[str, ...] = ()  # Those that some folders have in its place.
    head_module = "lm_head"
    layers_module = "layers"
    outer_modules: Mapping[str, str] = {"embedding": "embed_tokens", "final_norm": "norm"}
    outer_tensors: Mapping[str, str] = {}  # Those of the residual path's own weights.
    # The modules of a layer. Each has a `weight`, and where we have NAME_bias, a `bias`.
    modules: Mapping[str, str] = {
        "attention_norm": "input_layernorm",
        "attention/query": "self_attn.q_proj",
        "attention/key": "self_attn.k_proj",
        "attention/value": "self_attn.v_proj",
        "attention/out": "self_attn.o_proj",
        "attention/query_norm": "self_attn.q_norm",
        "attention/key_norm": "self_attn.k_norm",
        "mlp_norm": "post_attention_layernorm",
        "mlp/gate": "mlp.gate_proj",
        "mlp/up": "mlp.up_proj",
        "mlp/down": "mlp.down_proj",
    }
    shared_expert_modules: Mapping[str, str] = {}  # In a layer with experts, these go before `modules`.
    parameters: Mapping[str, str] = {}  # The tensors of a layer that belong to no module of their own.
    experts: Experts = SeparateExperts()  # As the family is published.
    experts_in_memory: FusedExperts = FusedExperts()  # As transformers holds them. Some folders have this form too.
    refused_by_peft: tuple[str, ...] = ()  # PEFT loads no adapter for the modules whose names end so.
    packed_formats: tuple[str, ...] = ("fp8_block", "nvfp4")  # The quantized files that engines read of it.
    # The weights whose names end so stay in float32 in every export, since their last digits matter.
    float32_weights: tuple[str, ...] = ("router/bias",)
    integer_weights = ("router/table",)  # These are exported as 64-bit integers.
    # Tensors that start so are no part of the model here, as a vision tower's are not. Training leaves them out, and
    # an export copies them, with these settings and files, from hf_model_path.
    carried_tensors: tuple[str, ...] = ()
    carried_settings: tuple[str, ...] = ()
    carried_files: tuple[str, ...] = ()
    has_look_alike_towers = False  # Those parts have modules with the text model's names, which PEFT must pass over.

    def with_carried_settings(self, written: Settings, original: Settings) -> Settings:
        """Adds `carried_settings` of the original config.json to the exported one."""
        return {name: original[name] for name in self.carried_settings if name in original} | written

    def layer_modules(self, config: Architecture, spec: LayerSpec) -> Mapping[str, str | Outputs]:
        """Gives `modules` for one layer. A family overrides it where they are fused or permuted, or vary by mixer."""
        return self.modules

    def as_stored(self, tensors: Collection[str]) -> Self:
        """Gives a copy whose `prefix` and `experts` are those of a folder with these tensors."""
        stored = copy.copy(self)
        embedding = f"{self.outer_modules['embedding']}.weight"
        stored.prefix = next((x for x in self.other_prefixes if x + embedding in tensors), self.prefix)
        if any(name.startswith(stored.prefix) and name.endswith(self.experts_in_memory.gate_up) for name in tensors):
            stored.experts = self.experts_in_memory
        return stored

    def in_memory(self) -> Self:
        """Gives a copy with the names that transformers gives a model once it is loaded, which are those of PEFT."""
        loaded = copy.copy(self)
        loaded.experts = self.experts_in_memory
        return loaded

    def places(self, config: Architecture, shapes: Mapping[str, Shape], experts: Experts) -> Iterator[Place]:
        """Says where each weight in `shapes` lies. Import and export both follow this."""
        spec = config.spec
        if spec.prediction_layers and not self.prediction_modules:
            raise InputError(f"A {self.model_type} model has no multi-token prediction. Set mtp_num_layers=0.")
        for weight, shape in shapes.items():
            if "/" not in weight:
                yield self._outer_place(weight, shape)
            elif weight in self.outer_tensors:
                yield transposed(weight, (), self.prefix + self.outer_tensors[weight], shape)
            elif weight.startswith(("residual/", "ngram_tables/")):
                yield from self.other_places(config, weight, shape)
        for layer in spec.layers:
            prefix = f"{self.prefix}{self.layers_module}.{layer.number}."
            yield from self._block_places(config, layer, prefix, shapes, experts)
        for depth, layer in enumerate(spec.prediction_layers):
            prefix = self.prediction_prefix(len(spec.layers), depth)
            for name, module in self.prediction_modules.items():
                weight = f"mtp/{depth}/{name}"
                yield transposed(weight, (), f"{prefix}{module}.weight", shapes[weight])
            yield from self._block_places(config, layer, prefix, shapes, experts)

    def other_places(self, config: Architecture, weight: str, shape: Shape) -> Iterator[Place]:
        """Places a weight outside the layers that none of the tables has."""
        raise InputError(f"A {self.model_type} model has no tensor for {weight}.")

    def constants(self, config: Architecture) -> dict[str, np.ndarray]:
        """Gives the tensors that follow from the settings. Import checks any that it finds, and export writes all."""
        return {}

    def exported_places(self, config: Architecture, shapes: Mapping[str, Shape]) -> Iterator[Place]:
        """Gives `places` as the family is published, with any tensors that only repeat a weight or are empty."""
        return self.places(config, shapes, self.experts)

    def _outer_place(self, weight: str, shape: Shape) -> Place:
        """Places the embedding, the final norm or the head."""
        if weight == "head":
            return transposed(weight, (), f"{self.head_module}.weight", shape)
        return Place(weight, (), f"{self.prefix}{self.outer_modules[weight]}.weight", shape)

    def _block_places(
        self, config: Architecture, layer: Layer, prefix: str, shapes: Mapping[str, Shape], experts: Experts
    ) -> Iterator[Place]:
        """Places the weights of one layer, whose tensors' names start with `prefix`."""
        shared = self.shared_expert_modules if layer.spec.is_moe else {}
        modules = {**self.layer_modules(config, layer.spec), **shared}
        at = (layer.place,)
        stack = f"{layer.stack}/"
        for weight in (weight for weight in shapes if weight.startswith(stack)):
            name = weight.removeprefix(stack)
            shape = shapes[weight][1:]
            (owner, _, part) = name.partition("/")
            (module, kind) = module_and_kind(name)
            if name in self.parameters:
                yield transposed(weight, at, prefix + self.parameters[name], shape)
            elif owner == "experts":
                yield from experts.places(weight, layer.place, prefix, shape)
            elif owner == "router" and part in ROUTER_TENSORS:
                if part == "bias" and experts.selection_bias:
                    yield transposed(weight, at, prefix + experts.selection_bias, shape)
                elif experts.router:
                    yield transposed(weight, at, f"{prefix}{experts.router}.{ROUTER_TENSORS[part]}", shape)
            elif module not in modules:
                raise InputError(f"A {self.model_type} model has no tensor for {weight}.")
            elif isinstance(theirs := modules[module], Outputs):
                place = transposed(weight, at, f"{prefix}{theirs.module}.{kind}", (*shape[:-1], theirs.total))
                yield place._replace(columns=theirs.columns)
            else:
                yield transposed(weight, at, f"{prefix}{theirs}.{kind}", shape)

    def rotated_outputs(self, config: Architecture, mixer: AttentionSpec) -> Mapping[str, tuple[int, int]]:
        """Gives, for each module of attention that RoPE follows, the size of a head and its first rotated output."""
        parts = ("query", "key", "query_norm", "key_norm")
        return {f"attention/{part}": (mixer.sizes.key, 0) for part in parts}

    # ---- Multi-token prediction

    prediction_modules: Mapping[str, str] = {}  # Those around a prediction layer's block. Empty: the family has none.

    def prediction_depths(self, theirs: Settings) -> int:
        """Counts the layers of multi-token prediction that a config.json announces."""
        return look_up(theirs, "num_nextn_predict_layers", 0) or 0

    def prediction_prefix(self, layers: int, depth: int) -> str:
        """Gives what the tensors of one prediction layer start with, in a model of so many ordinary layers."""
        return f"{self.prefix}layers.{layers + depth}."
