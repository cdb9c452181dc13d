"""Every key does what base.yml says, and some test fails if it does not.

A new key needs four things:

1. Its type, limit and conditions in maxmoe/config/sections/.
2. Its default and meaning in configs/base.yml. Then run scripts/key_reference.py.
3. Code that reads it.
4. A test, in one of two places. If its effect shows without a run, add a `Case` to key_cases.py. That test proves by
   itself that it needs the key. Otherwise test the key with its feature, list it in WITH_THEIR_FEATURES, and see that
   `IGNORED_KEY=NAME scripts/test.sh --all tests/FOLDER` fails. That variable gives the key its default everywhere.
"""

import contextlib

import jax
import numpy as np
import pytest

import maxmoe
from maxmoe.config.defaults import base_config
from maxmoe.config.schema import Config
from maxmoe.io.errors import InputError
from maxmoe.model.declaring import declare_model
from maxmoe.model.layers import weights
from maxmoe.model.sources.adapters import weight_shapes
from maxmoe.parallel.mesh import build_mesh
from tests import reference
from tests.config.key_cases import CASES, FORMULAS, KERNEL_KEYS, LOSSES, splash_program
from tests.support import (
    ROOT,
    fixed_tables,
    packed_batch,
    random_weights,
    shaped,
    small_config,
    small_steps,
    words_in_code,
)

# The keys whose effect takes a run, a cluster or an accelerator's compiler to see, by the folder of their tests.
WITH_THEIR_FEATURES = {
    "data": """
        hf_path hf_name hf_data_dir hf_train_files hf_eval_files train_split hf_eval_split eval_data_columns
        tokenize_train_data tokenize_eval_data use_sft sft_train_on_completion_only data_shuffle_seed grain_worker_count
        skip_bad_records token_dtype show_data data_index_directory tokenizer_path chat_template chat_template_kwargs
        system_prompt""",
    "checkpoint": "tokenizer_type load_parameters_path",
    "evaluation": "grain_eval_files eval_tasks eval_task_path eval_task_limit eval_num_fewshot think_end_token",
    "generation": """
        prompt prompts_file completions_file interactive max_new_tokens use_chat_template decode_seed return_log_prob
        moe_runner moe_quant dense_quant reshard_chunk_size delete_dst_buffers stop_strings max_num_seqs
        max_num_batched_tokens max_cache_tokens use_mtp_drafts serve_host serve_port serve_api_key""",
    "gguf": "gguf_type",
    "hf": "model_name hf_model_path upcycle export_path export_format export_shard_bytes eos_token_ids",
    "io": "hf_revision tokenizer_revision",
    "kernels": "dtype kernel_check gmm_backend use_max_logit_estimate",
    "launch": """
        launcher submit_command dry_run cluster project zone docker_image device_type num_slices num_processes
        max_restarts termination_grace_seconds service_account volume_claim hf_access_token""",
    "model": """
        use_random_routing num_moe_token_chunks num_vocab_tiling use_iota_embed remat_policy query_wa_proj kv_wa_proj
        query_proj key_proj value_proj context out_proj mlpwi_0 mlpwi_1 moe_mlpwi_0 moe_mlpwi_1
        fuse_experts indexer_loss_scaling_factor indexer_sparse_training ple_seed ple_eos_token_id""",
    "objectives": """
        use_dpo dpo_beta dpo_label_smoothing use_grpo reward_functions_path reward_functions num_generations
        num_iterations grpo_beta grpo_epsilon epsilon_high loss_algo loss_agg_mode
        routing_replay use_bias_correction_kl teacher_overrides distill_alpha distill_temperature distill_on_policy""",
    "parallel": """
        jax_cache_dir cpu_devices hardware xla_flags use_ring_of_experts ragged_buffer_factor capacity_factor
        decoder_layer_input data_sharding shard_exp_on_fsdp use_2d_fsdp_sharding moe_fsdp_use_two_stage_all_gather
        use_batch_split_schedule batch_split_factor context_parallel_load_balance context_parallel_strategy
        num_pipeline_microbatches num_pipeline_repeats num_layers_per_pipeline_stage pipeline_parallel_layers
        pipeline_fsdp_ag_once per_device_batch_size gradient_accumulation_steps""",
    "planning": """
        compile_topology compile_topology_num_slices dcn_gigabits_per_second report_file megablox use_tokamax_gmm
        use_gmm_v2 use_gmm_v2_tiling_fn attention allow_split_physical_axes""",
    "pruning": "prune_to_experts prune_tokens",
    "rl": """
        reward_functions_take_messages reward_num_workers reward_worker_timeout_seconds tools_path tools
        environment_path environment max_turns max_concurrency logged_episodes sampler_devices_fraction
        rollout_data_parallelism
        rollout_expert_parallelism rollout_tensor_parallelism off_policy_steps max_replaced_groups eval_prompts_file
        num_generations_eval pass_threshold metric_for_best_model greater_is_better early_stopping_patience
        scale_rewards""",
    "training": """
        steps routed_bias_update_rate weight_dtype grad_dtype mu_dtype scan_layers optimizer_memory_host_offload
        compiled_trainstep_file enable_rampup_batch_size per_device_batch_size_start per_device_batch_size_increment
        global_rampup_samples skip_data_steps reuse_example_batch trainable_parameters_mask gradient_clipping_threshold
        adamw_mask use_qk_clip qk_clip_threshold skip_step_on_spikes eval_interval eval_steps enable_checkpointing
        checkpoint_period checkpoint_period_seconds max_num_checkpoints_to_keep async_checkpointing
        async_checkpointing_timeout_secs load_full_state_path checkpoint_step metrics_file enable_tensorboard log_period
        checkpoint_storage_device_host_concurrent_gb stalled_step_seconds enable_report enable_wandb wandb_project_name
        wandb_run_name sample_after_training profiler""",
    "tuning": "lora_dropout lora_module_path lora_restore_path lora_weight_qtype qat_format",
}


def without(config, key):
    """Gives the config as code that ignored `key` would see it."""
    return config.with_values(**{key: getattr(base_config(), key)})


def test_every_key_has_a_test():
    here = [*(case.keys for case in CASES.values()), *(keys for _, keys in FORMULAS.values()), LOSSES, KERNEL_KEYS]
    tested = {key for keys in here for key in keys} | set(" ".join(WITH_THEIR_FEATURES.values()).split())
    assert tested == Config.section_of_key().keys(), "This file's docstring says what a key needs"


@pytest.mark.parametrize("name", CASES)
def test_keys_have_their_effect_and_each_is_needed_for_it(name, monkeypatch):
    given, keys, observe, expected = CASES[name]
    config = maxmoe.load_config(**{"model_name": "default"} | given | keys)
    assert observe(config, monkeypatch) == expected
    for key in keys:
        with contextlib.suppress(InputError):  # Without the key, the others may be impossible.
            assert observe(without(config, key), monkeypatch) != expected, f"This case does not need {key}"


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMULAS)
def test_the_logits_follow_the_reference_and_without_any_one_key_would_not(name):
    given, keys = FORMULAS[name]
    config = small_config(model_name="default", **given | keys)
    declared = declare_model(config, build_mesh(config.mesh, jax.devices()[:1]))
    generator = np.random.default_rng(0)
    arrays = {
        name: generator.normal(0, 0.5, x.shape).astype(np.float32) for name, x in weights.values(declared).items()
    }
    arrays |= fixed_tables(declared)
    tokens = generator.integers(264, size=(1, 32))
    (logits,) = weights.with_values(declared, arrays).logits(tokens)

    def error(config):
        expected = next(reference.logits_by_depth(config, reference.merged(config, arrays), tokens[0], {}))
        return np.abs(logits - expected).max()

    assert error(config) < 1e-4
    on_these_weights = (key for key in keys if weight_shapes(without(config, key)) == weight_shapes(config))
    assert [key for key in on_these_weights if error(without(config, key)) < 1e-3] == []


@pytest.mark.slow
def test_the_loss_follows_the_reference_and_without_any_one_key_would_not():
    steps = small_steps(base_num_decoder_layers=1, first_num_dense_layers=0, **LOSSES)
    arrays = random_weights(steps)
    loss = jax.jit(lambda *inputs: steps.gradients(*inputs)[0].loss)(arrays, shaped(steps, packed_batch()))

    def error(config):
        return abs(loss - reference.losses(config, arrays, packed_batch())[0]["loss"])

    assert error(steps.config) < 2e-5
    assert [key for key in LOSSES if error(without(steps.config, key)) < 2e-4] == []


@pytest.mark.parametrize("key", KERNEL_KEYS)
def test_a_key_of_splash_attention_changes_its_kernels(key):
    """These change no result. tests/kernels/accelerator/ holds the kernels to the formula."""
    given, value = KERNEL_KEYS[key]
    assert splash_program(**given, **{key: value}) != splash_program(**given)


def test_the_same_keys_give_the_same_kernels():
    assert splash_program(sa_q_layout="HEAD_DIM_MINOR") == splash_program()


def test_a_key_that_is_tested_with_its_feature_is_read_by_the_package_and_used_by_those_tests():
    # maxmoe/config/ names every key, and only some of its files read one for the rest of the package.
    packages = [path.name for path in (ROOT / "maxmoe").iterdir() if path.is_dir() and path.name != "config"]
    readers = [*packages, "config/groups", "config/specs", "config/pipeline_plan.py"]
    read = set().union(*(words_in_code(f"maxmoe/{name}") for name in readers))
    read |= {"megablox", "use_tokamax_gmm", "use_gmm_v2"}  # KernelConfig.accelerator_backend reads these.
    for folder, keys in WITH_THEIR_FEATURES.items():
        assert set(keys.split()) - read == set()
        assert set(keys.split()) - words_in_code(f"tests/{folder}") == set(), folder
