"""Makes each of a family's tensors from our weights."""

import math
from collections import defaultdict
from typing import Any

import numpy as np

from maxmoe.checkpoint.hf_names import Place, expert_layout, places
from maxmoe.checkpoint.source import Shapes, Source, whole
from maxmoe.checkpoint.weights import weight_shapes
from maxmoe.config import Config

_SLABS, _LARGE = 4, 1 << 24  # A larger matrix is read in so many parts, as each may pass through float32.


class TensorMaker:
    """`loaded` is the config that the exported folder will load as. Where it differs, the weights make up for it."""

    def __init__(self, config: Config, loaded: Config, model_type: str, source: Source) -> None:
        self._config, self._loaded, self._source = config, loaded, source
        self._ours, self._shapes = weight_shapes(config), weight_shapes(loaded)
        self.places: dict[str, list[Place]] = defaultdict(list)
        for place in places(loaded, self._shapes | self._empty_shared_experts(), expert_layout(model_type)):
            self.places[place.tensor].append(place)
        for depth in range(loaded.objective.mtp_num_layers):  # DeepSeek's files repeat what that layer shares.
            prefix = f"model.layers.{loaded.model.base_num_decoder_layers + depth}"
            embedding = self.places[f"{prefix}.embed_tokens.weight"] = self.places["model.embed_tokens.weight"]
            self.places[f"{prefix}.shared_head.head.weight"] = self.places.get("lm_head.weight", embedding)

    def _empty_shared_experts(self) -> Shapes:
        """transformers' DeepSeek has that MLP even when its width is 0."""
        config, width = self._loaded, self._loaded.model.base_emb_dim
        if config.heads.attention_type != "mla" or not config.moe_layer_count or config.moe.shared_experts:
            return {}
        shapes = {"gate": (width, 0), "up": (width, 0), "down": (0, width)}
        return {f"moe_layers/mlp/{part}": (config.moe_layer_count, *shape) for part, shape in shapes.items()}

    def make(self, name: str, dtype: Any) -> np.ndarray:
        first = self.places[name][0]
        scale = self._config.model.base_emb_dim**-0.5 if self._holds_logit_scale(first.weight) else 1
        tensor = np.zeros(first.tensor_shape, dtype if scale == 1 else np.float32)
        for place in self.places[name] if first.weight in self._ours else ():  # Otherwise it is a bias of 0, or empty.
            view = tensor[place.tensor_at].T if place.is_transposed else tensor[place.tensor_at]
            self._read(place, view[..., place.columns])
        tensor = tensor if scale == 1 else (tensor * scale).astype(dtype)
        return self._with_their_pairs(first.weight, tensor)

    def _read(self, place: Place, out: np.ndarray) -> None:
        index, axis = list(whole(self._ours[place.weight], place.at)), len(place.at)
        step = math.ceil(len(out) / _SLABS) if out.size > _LARGE else len(out)
        for start in range(0, len(out), step):
            index[axis] = slice(start, min(start + step, len(out)))
            self._source.read(place.weight, tuple(index), out[(*[None] * axis, index[axis])])

    def _holds_logit_scale(self, weight: str) -> bool:
        model = self._config.model
        return weight.endswith("final_norm") and model.logits_via_embedding and model.normalize_embedding_logits

    def _with_their_pairs(self, weight: str, tensor: np.ndarray) -> np.ndarray:
        """Reorders the outputs that RoPE rotates, where the family pairs them the other way. No score changes."""
        heads, part = self._config.heads, weight.partition("attention/")[2].removesuffix("_bias")
        if heads.attention_type == "mla":
            size = {"query": heads.key_size, "kv_down": len(tensor)}.get(part)
        else:
            size = heads.head_dim if part in ("query", "key", "query_norm", "key_norm") else None
        if size is None or self._config.rope.rope_interleave == self._loaded.rope.rope_interleave:
            return tensor
        pairs = (-1, 2) if self._config.rope.rope_interleave else (2, -1)
        order = np.arange(len(tensor)).reshape(-1, size)
        rotated = order[:, -heads.rotary_size :]
        rotated[...] = rotated[:, np.arange(heads.rotary_size).reshape(pairs).T.ravel()]
        return tensor[order.ravel()]
