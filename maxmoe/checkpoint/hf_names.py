"""Where each of our weights lies in a Hugging Face model's tensors. Import and export read the one table."""

from collections.abc import Iterator
from typing import NamedTuple

from maxmoe.checkpoint.source import Shapes
from maxmoe.config import Config

_OUTER = {"embedding": "model.embed_tokens.weight", "final_norm": "model.norm.weight", "head": "lm_head.weight"}
_PREDICTION = {"embedding_norm": "enorm", "hidden_norm": "hnorm", "merge": "eh_proj", "final_norm": "shared_head.norm"}
# The modules of a layer. Each has a .weight, and where we have NAME_bias, a .bias.
_MODULES = {
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "attention/query": "self_attn.q_proj",
    "attention/key": "self_attn.k_proj",
    "attention/value": "self_attn.v_proj",
    "attention/out": "self_attn.o_proj",
    "attention/query_norm": "self_attn.q_norm",
    "attention/key_norm": "self_attn.k_norm",
    "attention/query_down": "self_attn.q_a_proj",
    "attention/kv_down": "self_attn.kv_a_proj_with_mqa",
    "attention/kv_norm": "self_attn.kv_a_layernorm",
    "attention/kv_up": "self_attn.kv_b_proj",
}
_WITH_QUERY_RANK = {"attention/query": "self_attn.q_b_proj", "attention/query_norm": "self_attn.q_a_layernorm"}
_ROUTER = {"kernel": "weight", "logit_bias": "bias", "bias": "e_score_correction_bias"}
_MIXTRAL_PARTS = {"gate": "w1", "up": "w3", "down": "w2"}


class Place(NamedTuple):
    """weight[at] is tensor[tensor_at], transposed if so marked, and then cut to `columns`."""

    weight: str
    at: tuple[int, ...]
    tensor: str
    tensor_shape: tuple[int, ...]
    is_transposed: bool = False
    tensor_at: tuple[int, ...] = ()
    columns: slice = slice(None)


def expert_layout(model_type: str, tensor_names: Iterator[str] | None = None) -> str:
    """How a folder names its experts. Without names, it is how the family is published."""
    if model_type == "gpt_oss":
        return "interleaved"
    if any(name.endswith("experts.gate_up_proj") for name in tensor_names or ()):
        return "fused"  # As transformers holds them in memory.
    return "mixtral" if model_type == "mixtral" else "separate"


def places(config: Config, shapes: Shapes, layout: str) -> Iterator[Place]:
    """`layout` is that of `expert_layout`, or "dense" to make every expert from the layer's one MLP."""
    layers = config.model.base_num_decoder_layers
    for weight, shape in shapes.items():
        stack, _, name = weight.partition("/")
        first = 0 if stack == "dense_layers" else layers - config.moe_layer_count
        if stack == "mtp":
            depth, _, name = name.partition("/")
            first, name = layers + int(depth), name.removeprefix("layers/")
        if weight in _OUTER:
            yield _plain(weight, (), _OUTER[weight], shape, is_transposed=weight == "head")
        elif name in _PREDICTION:
            yield _plain(weight, (), f"model.layers.{first}.{_PREDICTION[name]}.weight", shape)
        else:
            is_moe = stack != "dense_layers" and config.moe_layer_count > 0
            for index in range(shape[0]):
                prefix = f"model.layers.{first + index}."
                if name.startswith("experts/"):
                    yield from _experts(weight, index, prefix, shape[1:], layout)
                elif not (layout == "dense" and name.startswith("router/")):
                    yield _plain(weight, (index,), prefix + _layer_tensor(config, name, is_moe, layout), shape[1:])


def _plain(weight: str, at: tuple[int, ...], tensor: str, shape: tuple[int, ...], is_transposed: bool = True) -> Place:
    return Place(weight, at, tensor, shape[::-1] if is_transposed else shape, is_transposed)


def _module_and_kind(name: str) -> tuple[str, str]:
    return name.removesuffix("_bias"), "bias" if name.endswith("_bias") else "weight"


def _layer_tensor(config: Config, name: str, is_moe: bool, layout: str) -> str:
    (owner, _, part), (module, kind) = name.partition("/"), _module_and_kind(name)
    if owner == "router":
        router = {"mixtral": "block_sparse_moe.gate", "interleaved": "mlp.router"}.get(layout, "mlp.gate")
        return f"{router}.{_ROUTER[part]}"
    if owner == "mlp":
        return f"mlp.{'shared_experts.' * is_moe}{module.removeprefix('mlp/')}_proj.{kind}"
    if part == "sinks":
        return "self_attn.sinks"
    has_rank = config.heads.attention_type == "mla" and config.heads.q_lora_rank
    return f"{(_MODULES | _WITH_QUERY_RANK if has_rank else _MODULES)[module]}.{kind}"


def _experts(weight: str, layer: int, prefix: str, shape: tuple[int, ...], layout: str) -> Iterator[Place]:
    (part, kind), (count, *own) = _module_and_kind(weight.rpartition("/")[2]), shape
    for expert in range(count):
        if layout in ("dense", "separate", "mixtral"):
            module = {
                "dense": f"mlp.{part}_proj",
                "separate": f"mlp.experts.{expert}.{part}_proj",
                "mixtral": f"block_sparse_moe.experts.{expert}.{_MIXTRAL_PARTS[part]}",
            }[layout]
            yield _plain(weight, (layer, expert), f"{prefix}{module}.{kind}", tuple(own))
            continue
        name, both, columns, is_up = "down_proj", own, slice(None), int(part == "up")
        if part != "down":
            name, both = "gate_up_proj", [*own[:-1], 2 * own[-1]]
            columns = (
                slice(is_up, None, 2) if layout == "interleaved" else slice(is_up * own[-1], (is_up + 1) * own[-1])
            )
        tensor, is_transposed = f"{prefix}mlp.experts.{name}{'_bias' * (kind == 'bias')}", layout == "fused"
        tensor_shape = (count, *(both[::-1] if is_transposed else both))
        yield Place(weight, (layer, expert), tensor, tensor_shape, is_transposed, (expert,), columns)
