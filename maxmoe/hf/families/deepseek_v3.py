"""The family of `model_type=deepseek_v3` and `kimi_k2`."""

from collections.abc import Iterator, Mapping

from maxmoe.config.groups.model import Architecture
from maxmoe.hf.families.deepseek import DeepSeek
from maxmoe.hf.families.family import Family
from maxmoe.hf.families.names import Place, Shape
from maxmoe.hf.families.settings import Key, Settings


class WithPredictionLayers(Family):
    """The base of the families with DeepSeek-V3's multi-token prediction, which GLM has too."""

    prediction_modules = {
        "embedding_norm": "enorm",
        "hidden_norm": "hnorm",
        "merge": "eh_proj",
        "final_norm": "shared_head.norm",
    }

    def write(self, config: Architecture) -> Settings:
        return super().write(config) | {"num_nextn_predict_layers": config.mtp.mtp_num_layers}

    def exported_places(self, config: Architecture, shapes: Mapping[str, Shape]) -> Iterator[Place]:
        """Repeats the embedding and the head in each prediction layer, where DeepSeek's files and engines have them."""
        places = list(super().exported_places(config, shapes))
        outer = {place.weight: place for place in places if not place.at}
        yield from places
        for depth in range(config.mtp.mtp_num_layers):
            prefix = self.prediction_prefix(config.model.base_num_decoder_layers, depth)
            yield outer["embedding"]._replace(tensor=f"{prefix}embed_tokens.weight")
            yield outer.get("head", outer["embedding"])._replace(tensor=f"{prefix}shared_head.head.weight")


class DeepSeekV3(WithPredictionLayers, DeepSeek):
    """DeepSeek-V3 and Kimi K2: sigmoid scores with a selection bias, and multi-token prediction."""

    model_type = "deepseek_v3"
    architecture = "DeepseekV3ForCausalLM"
    other_model_types: tuple[str, ...] = ("kimi_k2",)
    settings = DeepSeek.settings | {
        "first_k_dense_replace": Key("first_num_dense_layers", 3, if_null=0),
        "n_shared_experts": Key("shared_experts", 1, if_null=0),
        "routed_scaling_factor": Key("routed_scaling_factor", 2.5),
        "n_group": Key("n_routing_groups", 8, if_null=-1),
        "topk_group": Key("topk_routing_group", 4, if_null=-1),
        "norm_topk_prob": Key("norm_topk_prob", True, if_null=False),
        "rope_interleave": Key("rope_interleave", True, if_null=False),
    }
    fixed = {"attention_type": "mla", "routed_score_func": "sigmoid", "routed_bias": True}
    allowed = DeepSeek.allowed | {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)}

    def write(self, config: Architecture) -> Settings:
        return super().write(config) | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
