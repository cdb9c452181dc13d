"""The keys of post-training: adapters, preference pairs, reinforcement learning and distillation."""

from typing import Annotated, Literal

from pydantic import Field

from maxmoe.config.parsing.conditions import WITH_EXPERTS, needs, only
from maxmoe.config.parsing.fields import (
    Count,
    Decay,
    ExpertFormat,
    Fraction,
    Positive,
    PositiveReal,
    Section,
    Variables,
    Weight,
    at_most,
)


class LoraConfig(Section):
    """Low-rank adapters (LoRA) on a frozen model."""

    applies = (needs("enable_lora"),)

    enable_lora: bool
    lora_rank: Annotated[Count, at_most(4096)]
    lora_alpha: Weight
    lora_dropout: Decay
    lora_module_path: str
    lora_restore_path: Annotated[str, only("load_full_state_path", "")]
    lora_weight_qtype: Annotated[ExpertFormat, WITH_EXPERTS]


class DpoConfig(Section):
    """Direct preference optimization (DPO)."""

    applies = (needs("use_dpo"),)

    use_dpo: bool
    dpo_beta: PositiveReal
    dpo_label_smoothing: Annotated[float, Field(ge=0, le=0.5)]


class GrpoConfig(Section):
    """Group relative policy optimization (GRPO)."""

    applies = (needs("use_grpo"),)

    use_grpo: bool
    num_generations: Annotated[int, Field(ge=2), at_most(2**16)]
    num_iterations: Annotated[Positive, at_most(1000)]
    grpo_beta: Weight
    use_bias_correction_kl: Annotated[bool, needs("grpo_beta")]
    grpo_epsilon: Weight
    epsilon_high: Weight | None
    loss_algo: Literal["grpo", "gspo-token"]
    loss_agg_mode: Literal["token-mean", "sequence-mean", "sequence-mean-token-mean"]


class DistillationConfig(Section):
    """Learning from the predictions of a teacher."""

    applies = (needs("teacher_overrides"),)

    teacher_overrides: Variables
    distill_alpha: Annotated[Fraction, only("distill_on_policy", False)]
    distill_temperature: Annotated[PositiveReal, Field(ge=0.01), at_most(100)]
    distill_on_policy: bool
