"""The base of the objectives that learn from what the model itself has written."""

import logging
from typing import Any

import jax
import jax.numpy as jnp

from maxmoe.config.schema import Config
from maxmoe.data.prompt_dataset import PromptDataset
from maxmoe.generation.inference_model import routing_dtype
from maxmoe.objectives.feed import all_hosts
from maxmoe.objectives.objective import Objective
from maxmoe.objectives.rollouts import Rollouts, RolloutSource

logger = logging.getLogger(__name__)


class OnRollouts(Objective):
    """An objective whose records are prompts, and whose batches are the episodes that its model plays from them."""

    trains_prediction_layers = False
    counts_all_flops = False
    trains_on_rollouts = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._columns: list[str] = []  # The reward functions are offered these of the training records.

    def declare_row(self) -> Rollouts:
        config = self.config
        shape = jax.ShapeDtypeStruct
        length = config.batch.max_target_length
        number = shape((), jnp.float32)
        experts = shape(
            (length, config.moe_layer_count, config.moe.num_experts_per_tok), routing_dtype(config.moe.num_experts)
        )
        return Rollouts(
            rows=super().declare_row(),
            sampler_log_probs=shape((length,), jnp.float32),
            old_log_probs=shape((length,), jnp.float32),
            sampled_experts=experts if config.moe_layer_count else None,
            advantages=number,
            rewards=dict.fromkeys(config.episodes.reward_names, number),
            lengths=shape((), jnp.int32),
            is_cut=shape((), jnp.int32),
        )

    def open_dataset(self, rows: int, is_training: bool) -> PromptDataset:
        self.policy.rows = rows
        self.policy.check_code()
        dataset = PromptDataset(self.config, rows, is_training, all_hosts())
        if is_training:
            self._columns = self.policy.find_columns(dataset)
        return dataset

    def open_source(self, dataset: Any, declared: Rollouts, position: dict[str, Any] | None) -> RolloutSource:
        config = self.config
        is_greedy = config.sampling.decode_sampling_strategy == "greedy"
        if is_greedy and config.origin("decode_sampling_strategy").is_chosen and dataset.is_training:
            logger.info("Rollouts are sampled: decode_sampling_strategy=greedy is taken as weighted.")
        return RolloutSource(self.policy, dataset, self._columns, declared, position, self.present)


def once_a_row(by_row: jax.Array, length_axes: tuple[str, ...]) -> jax.Array:
    """Sums a value of each row. All devices that hold a part of a row have its value, so only the first adds it."""
    return by_row.sum() * (jax.lax.axis_index(length_axes) == 0 if length_axes else 1)
