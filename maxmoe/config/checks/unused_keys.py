"""Refuses a run whose keys show that the user meant another, such as `lora_rank` without `enable_lora`.

Such a config still loads, so that `plan` and `train_compile` take any of MaxText's command lines.
"""

from maxmoe.config.checks.idle_keys import failed_causes
from maxmoe.config.defaults import changed_by_user
from maxmoe.config.groups.group import config_error
from maxmoe.config.schema import Config

# These sections and keys would have changed what is learnt. The others only tune speed, memory and reports, or size a
# part that the model lacks, and loading names them in a warning.
_LEARNING_SECTIONS = (
    *("rope", "lora", "dpo", "rl", "distillation", "episodes", "rollouts"),
    *("rampup", "optimizer", "schedule"),
)
_LEARNING_KEYS = (
    *("sft_train_on_completion_only", "mtp_loss_scaling_factor", "routing_replay", "load_balance_scope"),
    *("use_qk_norm", "qk_norm_across_heads", "clip_qkv", "attention_multiplier", "partial_rotary_factor"),
    *("share_kv_projections", "use_value_norm", "separate_expert_norms", "routed_expert_scale"),
    *("indexer_topk", "indexer_loss_scaling_factor", "indexer_sparse_training", "use_index_share"),
    *("index_select_block_size", "index_share_pattern", "compress_ratios", "ple_layer_id", "first_num_hash_layers"),
    *("sliding_window_pattern", "num_experts_per_tok", "shared_experts", "gated_shared_expert"),
    *("topk_routing_group", "routing_group_top_k", "eval_prompts_file", "num_generations_eval", "greater_is_better"),
)
_DATA_KEYS = {
    "grain": ("grain_train_files", "grain_eval_files", "grain_file_type"),
    "hf": ("hf_path", "hf_name", "hf_data_dir", "hf_train_files", "hf_eval_files", "hf_eval_split"),
}
_WEIGHT_KEYS = ("lora_restore_path",)  # Another source of weights may outrank it, and the run then says so.


def refuse_unread_data(config: Config) -> None:
    """Refuses a config that names data, and would read the demo corpus in its place."""
    if not config.data.is_built_in:
        return
    problems = [
        f"{key} names data that dataset_type={config.data.dataset_type} does not read. Set dataset_type={kind}."
        for kind, keys in _DATA_KEYS.items()
        for key in keys
        if getattr(config, key) and config.origin(key).is_chosen and not config.origin("dataset_type").is_direct
    ]
    if config.origin("dataset_path").is_chosen:
        problems.append(
            "dataset_path is for TFDS, which maxmoe does not read, and the demo corpus would take its place. Set "
            "dataset_type=grain and grain_train_files, or for a benchmark dataset_type=synthetic."
        )
    if problems:
        raise config_error(problems)


def refuse_unused_keys(config: Config) -> None:
    """Refuses training with a key whose switch the user never set. A switch that is turned off on purpose stands."""
    refuse_unread_data(config)
    changed = changed_by_user(config) - set(_WEIGHT_KEYS)
    problems = [
        f"{key}={getattr(config, key)} has no effect with {cause}={getattr(config, cause)}. "
        f"Set {cause}, or leave {key} out."
        for key, section in Config.section_of_key().items()
        if key in changed and (section in _LEARNING_SECTIONS or key in _LEARNING_KEYS)
        for cause in failed_causes(config, key)[:1]
        if cause != key and not config.origin(cause).is_chosen
    ]
    if problems:
        raise config_error(problems)
