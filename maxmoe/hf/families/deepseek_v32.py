"""The families of `model_type=deepseek_v32` and `glm_moe_dsa`."""

from collections.abc import Iterator

from maxmoe.config.groups.model import Architecture
from maxmoe.hf.families.deepseek_v3 import DeepSeekV3
from maxmoe.hf.families.glm4_moe_lite import Glm4MoeLite
from maxmoe.hf.families.settings import Key, Settings, shortest_period
from maxmoe.io.errors import InputError

_LETTERS = {"full": "F", "shared": "S"}


class DeepSeekV32(Glm4MoeLite):
    """DeepSeek-V3.2: DeepSeek-V3 with a lightning indexer in every layer."""

    model_type = "deepseek_v32"
    architecture = "DeepseekV32ForCausalLM"
    settings = {name: key for name, key in DeepSeekV3.settings.items() if name != "rope_interleave"} | {
        "max_position_embeddings": Key("max_position_embeddings", 163840),
        "index_n_heads": Key("indexer_n_heads", 64),
        "index_head_dim": Key("indexer_head_dim", 128),
        "index_topk": Key("indexer_topk", 2048),
    }
    fixed = DeepSeekV3.fixed | {"use_indexer": True, "rope_interleave": True, "indexer_rope_interleave": False}
    allowed = DeepSeekV3.allowed | {"rope_interleave": (True,), "indexer_rope_interleave": (False,)}
    modules = {
        **DeepSeekV3.modules,
        "attention/indexer/queries": "self_attn.indexer.wq_b",
        "attention/indexer/keys": "self_attn.indexer.wk",
        "attention/indexer/key_norm": "self_attn.indexer.k_norm",
        "attention/indexer/head_weights": "self_attn.indexer.weights_proj",
    }
    packed_formats: tuple[str, ...] = ("fp8_block",)

    def obstacles(self, config: Architecture) -> Iterator[str]:
        yield from super().obstacles(config)
        if not config.heads.q_lora_rank:
            yield "q_lora_rank=0"
        if config.heads.indexer_head_dim < config.heads.qk_rope_head_dim:
            yield "an indexer_head_dim below qk_rope_head_dim"


class GlmMoeDsa(DeepSeekV32):
    """GLM-5: DeepSeek-V3.2 with other defaults, in which a layer may share an earlier one's indexer."""

    model_type = "glm_moe_dsa"
    architecture = "GlmMoeDsaForCausalLM"
    settings = DeepSeekV32.settings | {
        "max_position_embeddings": Key("max_position_embeddings", 202752),
        "rms_norm_eps": Key("normalization_layer_epsilon", 1e-5),
        "q_lora_rank": Key("q_lora_rank", 2048, if_null=0),
        "qk_nope_head_dim": Key("qk_nope_head_dim", 192),
        "v_head_dim": Key("v_head_dim", 256),
        "n_group": Key("n_routing_groups", 1, if_null=-1),
        "topk_group": Key("topk_routing_group", 1, if_null=-1),
        "index_n_heads": Key("indexer_n_heads", 32),
    }
    fixed = DeepSeekV32.fixed | {"indexer_rope_interleave": True}
    allowed = DeepSeekV32.allowed | {"indexer_rope_interleave": (True,)}

    def read(self, theirs: Settings) -> Settings:
        ours = super().read(theirs)
        layers = ours["base_num_decoder_layers"]
        every = max(theirs.get("index_topk_freq", 1), 1)
        offset = theirs.get("index_skip_topk_offset", 2)
        by_default = ["S" if max(layer - offset + 1, 0) % every else "F" for layer in range(layers)]
        kinds = theirs.get("indexer_types") or theirs.get("index_topk_pattern") or by_default
        letters = [_LETTERS.get(kind, kind) for kind in kinds]
        if len(letters) != layers or set(letters) - set(_LETTERS.values()):
            raise InputError(f"indexer_types must name full or shared for each of {layers} layers.")
        if "S" not in letters:
            return ours
        return ours | {"use_index_share": True, "index_share_pattern": "".join(shortest_period(letters))}

    def write(self, config: Architecture) -> Settings:
        indexers = (layer.spec.mixer and layer.spec.mixer.index for layer in config.spec.layers)
        kinds = ["shared" if indexer and indexer.is_borrowed else "full" for indexer in indexers]
        return super().write(config) | {"indexer_types": kinds, "indexer_rope_interleave": True}
