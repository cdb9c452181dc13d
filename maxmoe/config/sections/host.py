"""The keys of what happens around the step: data, files, reports and the other commands."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from maxmoe.config.parsing.conditions import WITHOUT_ROLLOUTS, Applies, needs, only, unless
from maxmoe.config.parsing.fields import (
    INT32,
    Count,
    ExpertFormat,
    Factor,
    FileTypeName,
    Names,
    Positive,
    PositiveOrUnset,
    PositiveReal,
    Real,
    Seconds,
    Section,
    Seed,
    Variables,
    Weight,
    at_most,
)
from maxmoe.config.sections.episodes import SCORING

MOST_NEW_TOKENS = 2**24
MOST_SKIPPED_RANGES = 1000

FILES = only("dataset_type", "grain")
HF_DATA = only("dataset_type", "hf")
RECORDS = only("dataset_type", "grain", "hf")
REAL_DATA = unless("dataset_type", "synthetic")
EVALUATING = Applies("eval_interval", lambda config: config.eval_interval > 0)
RANKING = Applies("metric_for_best_model", lambda config: config.evaluation.ranks_steps)
SAVING = needs("enable_checkpointing")
PROFILING = needs("profiler")
PLAIN_TEXT = only("use_sft", False)
SAMPLING = Applies(
    "decode_sampling_strategy",
    lambda config: (
        config.decode_sampling_strategy != "greedy" or config.trains_on_rollouts or config.num_generations_eval > 1
    ),
)
RAMPING_UP = needs("enable_rampup_batch_size")
_CHAT_KEYS = (
    *("use_sft", "use_dpo", "use_grpo", "distill_on_policy", "use_chat_template"),
    *("interactive", "system_prompt", "prompts_file", "export_path", "reward_functions", "environment"),
)
RENDERS_CHAT = Applies("use_sft", lambda config: any(getattr(config, key) for key in _CHAT_KEYS))


def step_ranges(text: str) -> list[tuple[int, int]]:
    """Gives the first and the last step of each range in a text such as 120-139,400."""
    found = [re.fullmatch(r"(\d{1,10})(?: *- *(\d{1,10}))?", part.strip()) for part in text.split(",") if part.strip()]
    ranges = [(int(match[1]), int(match[2] or match[1])) for match in found if match]
    if len(ranges) < len(found) or any(first > last for first, last in ranges):
        raise ValueError("expected steps, or ranges from a first step to a last one, such as 120-139,400-409")
    if len(ranges) > MOST_SKIPPED_RANGES:
        raise ValueError(f"the limit is {MOST_SKIPPED_RANGES:,} ranges")
    return ranges


def _checked_ranges(text: str) -> str:
    step_ranges(text)
    return text


Flags = tuple[Annotated[str, Field(pattern=r"^--\S+$")], ...]
Columns = Annotated[Names, RECORDS]


class RunConfig(Section):
    """The name, folder, length and devices of a run."""

    run_name: str
    base_output_directory: str
    model_name: str
    steps: Annotated[PositiveOrUnset, INT32]
    init_weights_seed: Seed
    jax_cache_dir: str
    cpu_devices: Annotated[Count, at_most(4096)]
    hardware: Literal["", "tpu", "gpu", "gpu_multiprocess", "cpu"]
    skip_jax_distributed_system: bool
    jax_distributed_initialization_timeout: Annotated[Positive, INT32]


class CompilingConfig(Section):
    """The compilers' flags, and the target for which `plan` and `train_compile` work."""

    compile_topology: str
    compile_topology_num_slices: Annotated[PositiveOrUnset, at_most(4096), needs("compile_topology")]
    dcn_gigabits_per_second: Annotated[Weight, needs("compile_topology")]
    compiled_trainstep_file: str
    report_file: str
    libtpu_flags: Flags
    xla_flags: Flags

    @property
    def slices(self) -> int:
        return max(self.compile_topology_num_slices, 1)


class DataConfig(Section):
    """The training and evaluation data, and how its records become rows."""

    dataset_type: Literal["builtin", "synthetic", "environment", "grain", "hf"]
    grain_train_files: Annotated[str, FILES]
    grain_eval_files: Annotated[str, FILES, EVALUATING]
    grain_file_type: Annotated[FileTypeName, FILES]
    hf_path: Annotated[str, HF_DATA]
    hf_name: Annotated[str, HF_DATA]
    hf_data_dir: Annotated[str, HF_DATA]
    hf_train_files: Annotated[str, HF_DATA]
    hf_eval_files: Annotated[str, HF_DATA, EVALUATING]
    train_split: Annotated[str, HF_DATA]
    hf_eval_split: Annotated[str, HF_DATA, EVALUATING]
    train_data_columns: Columns
    eval_data_columns: Annotated[Columns, EVALUATING]
    tokenize_train_data: Annotated[bool, RECORDS]
    tokenize_eval_data: Annotated[bool, RECORDS, EVALUATING]
    use_sft: bool
    sft_train_on_completion_only: Annotated[bool, needs("use_sft")]
    packing: Annotated[bool, REAL_DATA, WITHOUT_ROLLOUTS]
    enable_data_shuffling: Annotated[bool, REAL_DATA]
    data_shuffle_seed: Annotated[
        Seed,
        Applies("enable_data_shuffling", lambda config: config.enable_data_shuffling or not REAL_DATA.holds(config)),
    ]
    num_epoch: Annotated[Positive, at_most(10**12), RECORDS]
    grain_worker_count: Annotated[int, Field(ge=-1, le=1024)]
    skip_bad_records: Annotated[bool, RECORDS]
    token_dtype: Annotated[Literal["", "uint16", "uint32"], FILES]
    show_data: Annotated[Count, at_most(100_000)]
    skip_data_steps: Annotated[str, AfterValidator(_checked_ranges)]
    reuse_example_batch: bool
    data_index_directory: Annotated[str, RECORDS]

    @property
    def is_built_in(self) -> bool:
        """Whether the records come with maxmoe. They need no index on disk, and are read again without end."""
        return self.dataset_type in ("builtin", "environment")


class RampupConfig(Section):
    """The growth of the batch at the start of a run."""

    enable_rampup_batch_size: bool
    per_device_batch_size_start: Annotated[PositiveReal, at_most(2**20), RAMPING_UP]
    per_device_batch_size_increment: Annotated[PositiveReal, at_most(2**20), RAMPING_UP]
    global_rampup_samples: Annotated[Positive, RAMPING_UP]

    def increments(self, per_device_batch_size: float) -> float:
        """Counts the times that the batch grows, which must come out whole."""
        return (per_device_batch_size - self.per_device_batch_size_start) / self.per_device_batch_size_increment


# Weights bring these with them.
TOKENIZER_IDENTITY_KEYS = (
    *("tokenizer_type", "tokenizer_path", "tokenizer_revision"),
    *("chat_template", "chat_template_kwargs", "eos_token_ids"),
)


class TokenizerConfig(Section):
    """The tokenizer and its chat template."""

    tokenizer_type: Literal["", "byte", "huggingface", "sentencepiece", "tiktoken"]
    tokenizer_path: str
    tokenizer_revision: Annotated[str, needs("tokenizer_path")]
    add_bos: Annotated[bool, PLAIN_TEXT]
    add_eos: Annotated[bool, PLAIN_TEXT, REAL_DATA, WITHOUT_ROLLOUTS]
    chat_template: Annotated[str, RENDERS_CHAT]
    chat_template_kwargs: Annotated[Variables, RENDERS_CHAT]


class EvaluationConfig(Section):
    """When and how a run evaluates, what it does with the results, and which benchmark tasks `evaluate` runs."""

    eval_interval: Annotated[int, Field(ge=-1), at_most(10**18)]
    eval_steps: Annotated[PositiveOrUnset, INT32, EVALUATING]
    eval_tasks: Names
    eval_task_path: Annotated[str, needs("eval_tasks")]
    eval_task_limit: Annotated[PositiveOrUnset, INT32, needs("eval_tasks")]
    eval_num_fewshot: Annotated[int, Field(ge=-1), at_most(1000), needs("eval_tasks")]
    think_end_token: Annotated[str, needs("eval_tasks")]
    eval_prompts_file: Annotated[str, EVALUATING, SCORING]
    num_generations_eval: Annotated[PositiveOrUnset, at_most(2**16), EVALUATING, SCORING]
    pass_threshold: Annotated[Real, EVALUATING, SCORING]
    metric_for_best_model: str
    greater_is_better: Annotated[bool | None, RANKING]
    early_stopping_patience: Count

    @property
    def ranks_steps(self) -> bool:
        """Whether the run compares its evaluations, to keep the best checkpoint or to stop early."""
        return bool(self.metric_for_best_model or self.early_stopping_patience)


class CheckpointConfig(Section):
    """When checkpoints are saved, and which one a command starts from."""

    enable_checkpointing: bool
    checkpoint_period: Annotated[Positive, SAVING]
    checkpoint_period_seconds: Annotated[Seconds, SAVING]
    max_num_checkpoints_to_keep: Annotated[Positive | None, SAVING]
    async_checkpointing: Annotated[bool, SAVING]
    async_checkpointing_timeout_secs: Annotated[Positive, at_most(10**6), SAVING, needs("async_checkpointing")]
    load_parameters_path: Annotated[str, only("load_full_state_path", "")]
    load_full_state_path: str
    checkpoint_step: Annotated[int, Field(ge=-1), INT32] | Literal["best"]
    checkpoint_storage_concurrent_gb: Annotated[Positive, at_most(10**9), SAVING]
    checkpoint_storage_device_host_concurrent_gb: Annotated[Annotated[Positive, at_most(10**9)] | None, SAVING]
    checkpoint_storage_target_data_file_size_bytes: Annotated[Positive, SAVING]


class ReportingConfig(Section):
    """Where metrics, profiles and the final report go."""

    metrics_file: str
    enable_tensorboard: bool
    log_period: Positive
    profiler: Literal["", "xplane"]
    skip_first_n_steps_for_profiler: Annotated[Count, PROFILING]
    profiler_steps: Annotated[Positive, PROFILING]
    profile_periodically_period: Annotated[PositiveOrUnset, PROFILING]
    stalled_step_seconds: Seconds
    enable_report: bool
    enable_wandb: bool
    wandb_project_name: Annotated[str, needs("enable_wandb")]
    wandb_run_name: Annotated[str, needs("enable_wandb")]


def _stripped(value: Any) -> Any:
    """A secret often comes with a line end, and an HTTP library would then print it in its complaint."""
    return value.strip() if isinstance(value, str) else value


# A key of this type is in no saved config and no log.
Secret = Annotated[str, BeforeValidator(_stripped), Field(pattern=r"^[!-~]*$", exclude=True, repr=False)]


class HubConfig(Section):
    """The Hugging Face model that is read, and the folder that `export` writes."""

    hf_model_path: str
    hf_revision: Annotated[str, needs("hf_model_path")]
    hf_access_token: Secret
    upcycle: bool
    export_path: str
    export_format: Literal["float32", "bf16", "fp8_block", "nvfp4", "mxfp4", "peft", "gguf"]
    export_shard_bytes: Annotated[Positive, unless("export_format", "gguf")]
    gguf_type: Annotated[Literal["float32", "bf16", "q8_0", "q4_0", "mxfp4"], only("export_format", "gguf")]


class PruningConfig(Section):
    """How many experts `prune` keeps, and on how much data it chooses them."""

    prune_to_experts: PositiveOrUnset
    prune_tokens: Annotated[Positive, at_most(2**30), unless("prune_to_experts", -1)]


class SamplingConfig(Section):
    """The prompts, the choice of tokens, and the sampler's kernels and number formats."""

    prompt: str
    system_prompt: str
    prompts_file: str
    completions_file: Annotated[str, needs("prompts_file")]
    interactive: bool
    max_new_tokens: Annotated[PositiveOrUnset, at_most(MOST_NEW_TOKENS)]
    eos_token_ids: tuple[Annotated[Count, INT32], ...]
    stop_strings: tuple[Annotated[str, Field(min_length=1, max_length=256)], ...]
    use_chat_template: bool
    decode_sampling_strategy: Literal["greedy", "weighted", "topk", "nucleus", "composite"]
    decode_sampling_temperature: Annotated[Weight, SAMPLING]
    decode_sampling_top_k: Annotated[Count, INT32, only("decode_sampling_strategy", "topk", "composite")]
    decode_sampling_nucleus_p: Annotated[Factor, at_most(1), only("decode_sampling_strategy", "nucleus", "composite")]
    decode_seed: Seed
    return_log_prob: bool
    sample_after_training: bool
    max_num_seqs: Annotated[PositiveOrUnset, at_most(2**20)]
    max_num_batched_tokens: Annotated[PositiveOrUnset, at_most(2**24)]
    max_cache_tokens: Annotated[PositiveOrUnset, at_most(2**32)]
    use_mtp_drafts: bool
    moe_runner: Literal["auto", "cpu", "xla", "pallas", "triton"]
    moe_quant: ExpertFormat
    dense_quant: ExpertFormat
    reshard_chunk_size: Positive
    delete_dst_buffers: bool


class ServingConfig(Section):
    """The keys of the `serve` command."""

    serve_host: Annotated[str, Field(min_length=1)]
    serve_port: Annotated[Count, at_most(65535)]
    serve_api_key: Secret


class LaunchConfig(Section):
    """Where and how `submit` starts a job."""

    launcher: Literal["xpk", "jobset", "local"]
    submit_command: Literal["train", "evaluate", "decode", "check"]
    dry_run: bool
    cluster: str
    project: str
    zone: str
    docker_image: str
    device_type: str
    num_slices: Annotated[Positive, at_most(2**16)]
    num_processes: Annotated[int, Field(gt=0, le=256)]
    max_restarts: Annotated[Count, INT32]
    termination_grace_seconds: Annotated[Positive, INT32]
    service_account: str
    volume_claim: str
