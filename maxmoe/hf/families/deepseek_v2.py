"""The family of `model_type=deepseek_v2`."""

from collections.abc import Iterator

from maxmoe.config.groups.model import Architecture
from maxmoe.hf.families.deepseek import NO_GROUPS, DeepSeek
from maxmoe.hf.families.settings import Key, Settings, has_routing_groups


class DeepSeekV2(DeepSeek):
    """DeepSeek-V2: softmax scores that are not normalized, and groups that score as their best expert."""

    model_type = "deepseek_v2"
    architecture = "DeepseekV2ForCausalLM"
    settings = DeepSeek.settings | {
        "first_k_dense_replace": Key("first_num_dense_layers", 0, if_null=0),
        "n_shared_experts": Key("shared_experts", 2, if_null=0),
        "routed_scaling_factor": Key("routed_scaling_factor", 1.0),
        "n_group": Key("n_routing_groups", None, if_null=-1),
        "topk_group": Key("topk_routing_group", None, if_null=-1),
    }
    fixed = {"attention_type": "mla", "rope_interleave": True, "routing_group_top_k": 1}
    allowed = DeepSeek.allowed | {"scoring_func": ("softmax",), "topk_method": ("greedy", "group_limited_greedy")}
    needs_divisible_width = True

    def read(self, theirs: Settings) -> Settings:
        return super().read(theirs) | (NO_GROUPS if theirs.get("topk_method", "greedy") == "greedy" else {})

    def remarks(self, theirs: Settings) -> Iterator[str]:
        yield from super().remarks(theirs)
        if theirs.get("norm_topk_prob"):
            yield "As in transformers, a deepseek_v2 model ignores norm_topk_prob in its config.json."

    def write(self, config: Architecture) -> Settings:
        method = "group_limited_greedy" if has_routing_groups(config.moe) else "greedy"
        return super().write(config) | {"topk_method": method, "scoring_func": "softmax"}
