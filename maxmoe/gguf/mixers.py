"""The tensors that llama.cpp fuses, splits or reorders. Nearly all belong to mixers."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from maxmoe.config.specs.layer import LayerSpec
from maxmoe.config.specs.mixers import GroupedQuerySpec, LatentSpec
from maxmoe.config.specs.recurrent import DeltaNetSpec, KimiDeltaSpec, MambaSpec
from maxmoe.gguf.architectures import GgufArchitecture


class Recipe(NamedTuple):
    """How one tensor is made from some weights of a layer. A layer that lacks one of them lacks the tensor."""

    inputs: tuple[str, ...]
    make: Callable[..., Any]  # It takes NumPy's arrays and JAX's alike.

    def shape(self, shapes: Mapping[str, tuple[int, ...]]) -> tuple[int, ...]:
        """Gives the tensor's shape, without reading a weight."""
        return jax.eval_shape(self.make, *(jax.ShapeDtypeStruct(shapes[x], np.float32) for x in self.inputs)).shape


Recipes = dict[str, Recipe]


def plain(name: str) -> Recipe:
    """Transposes a matrix, and leaves a vector or the experts' biases as they are."""
    return Recipe((name,), lambda x: x if name.endswith("_bias") else x.T)


def _of_mixer(make: Callable[..., Any], *names: str) -> Recipe:
    return Recipe(tuple(f"attention/{name}" for name in names), make)


def _joined(*parts: Any, groups: int = 1) -> Any:
    """Joins projections as [outputs, ...]. Each of `groups` holds a share of every projection in turn."""
    shares = [part.reshape(*part.shape[:-1], groups, -1) for part in parts]
    joined = parts[0].__array_namespace__().concat(shares, axis=-1)
    return joined.reshape(*joined.shape[:-2], -1).T


def _convolution(*parts: Any) -> Any:
    return _joined(*parts)[:, 0]


def _decay_rates(logs: Any) -> Any:
    return -logs.__array_namespace__().exp(logs)


def recipes(layer: LayerSpec, architecture: GgufArchitecture, latent_query_scale: float) -> Recipes:
    """Gives these tensors of a layer. One takes the place of a plain tensor with its name."""
    found = {
        "ffn_gate_inp_shexp.weight": Recipe(("shared_gate",), lambda x: x[:, 0]),
        "ple_conv1d.weight": Recipe(("ngrams/conv",), _convolution),
    }
    match layer.mixer:
        case GroupedQuerySpec(has_output_gate=True, query_heads=heads):
            by_head = functools.partial(_joined, groups=heads)
            found["attn_q.weight"] = _of_mixer(by_head, "query", "gate")
            found["attn_q.bias"] = _of_mixer(by_head, "query_bias", "gate_bias")
        case LatentSpec() as spec:
            found |= _latent(spec, latent_query_scale)
        case DeltaNetSpec() as spec:
            found |= _delta_net(spec, architecture.tiles_value_heads)
        case MambaSpec() as spec:
            found |= _mamba(spec)
        case KimiDeltaSpec():
            found |= {f"ssm_conv1d_{x[0]}.weight": _of_mixer(_joined, f"{x}_conv") for x in ("query", "key", "value")}
            found["ssm_a"] = _of_mixer(lambda logs: _decay_rates(logs)[:, None], "log_decay_rate")
    return found


def _latent(spec: LatentSpec, query_scale: float) -> Recipes:
    """llama.cpp attends in the latent space, and so has the expansions of keys and of values apart."""
    plain_size = spec.sizes.key - spec.sizes.rotary

    def by_head(kv_up: Any) -> Any:
        return kv_up.reshape(spec.kv_rank, spec.query_heads, -1)

    return {
        "attn_q_b.weight" if spec.query_rank else "attn_q.weight": _of_mixer(lambda x: x.T * query_scale, "query"),
        "attn_k_b.weight": _of_mixer(lambda x: by_head(x)[..., :plain_size].transpose(1, 0, 2), "kv_up"),
        "attn_v_b.weight": _of_mixer(lambda x: by_head(x)[..., plain_size:].transpose(1, 2, 0), "kv_up"),
    }


def _delta_net(spec: DeltaNetSpec, tiles_heads: bool) -> Recipes:
    def ordered(x: Any) -> Any:
        """Orders the heads of values along the last axis."""
        by_key = x.reshape(*x.shape[:-1], spec.key_heads, spec.value_heads // spec.key_heads, -1)
        return by_key.swapaxes(-3, -2).reshape(x.shape) if tiles_heads else x

    convolved = ("query_conv", "key_conv", "value_conv")
    found = {
        "attn_qkv.weight": _of_mixer(lambda q, k, v: _joined(q, k, ordered(v)), "query", "key", "value"),
        "attn_gate.weight": _of_mixer(lambda x: ordered(x).T, "gate"),
        "ssm_conv1d.weight": _of_mixer(lambda q, k, v: _convolution(q, k, ordered(v)), *convolved),
        "ssm_dt.bias": _of_mixer(ordered, "time_step_bias"),
        "ssm_a": _of_mixer(lambda logs: _decay_rates(ordered(logs)), "log_decay_rate"),
        "ssm_norm.weight": plain("attention/out_norm"),
        "ssm_out.weight": _of_mixer(lambda x: ordered(x.T), "out"),
    }
    if not tiles_heads:
        by_key = functools.partial(_joined, groups=spec.key_heads)
        return found | {"ssm_ba.weight": _of_mixer(by_key, "strength", "time_step")}
    gates = {"ssm_beta.weight": "strength", "ssm_alpha.weight": "time_step"}
    return found | {theirs: _of_mixer(lambda x: ordered(x).T, ours) for theirs, ours in gates.items()}


def _mamba(spec: MambaSpec) -> Recipes:
    convolved = ("value", "key", "query")
    return {
        "ssm_in.weight": _of_mixer(_joined, "gate", *convolved, "time_step"),
        "ssm_conv1d.weight": _of_mixer(_convolution, *(f"{name}_conv" for name in convolved)),
        "ssm_conv1d.bias": _of_mixer(_joined, *(f"{name}_conv_bias" for name in convolved)),
        "ssm_dt.bias": plain("attention/time_step_bias"),
        "ssm_a": _of_mixer(lambda logs: _decay_rates(logs)[:, None], "log_decay_rate"),
        "ssm_d": _of_mixer(lambda x: x[:, None], "skip"),
        "ssm_norm.weight": _of_mixer(lambda x: x.reshape(spec.key_heads, -1), "out_norm"),
        "ssm_out.weight": plain("attention/out"),
    }
