"""Defines `Objective`, which supplies the step with its loss and the loop with its batches."""

import abc
import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from maxmoe.config.groups.model import ModelSettings
from maxmoe.config.schema import Config
from maxmoe.data.batch import Batch
from maxmoe.data.dataset import Dataset
from maxmoe.io.errors import InputError, RunError
from maxmoe.model.decoder import Decoder
from maxmoe.model.schedules.schedule import StackStats
from maxmoe.objectives.feed import Feed, all_hosts
from maxmoe.objectives.frozen_model import FrozenModel
from maxmoe.objectives.layer_terms import BatchSize, layer_terms
from maxmoe.rl.held_out import HeldOutAnswers
from maxmoe.rl.policy import Policy

CHAT_KEYS = ("use_chat_template", "system_prompt")
SAMPLER_KEYS: tuple[str, ...] = (
    "moe_quant",
    "dense_quant",
    "moe_runner",
    "prompt",
    "max_new_tokens",
    "decode_sampling_strategy",
)
SAMPLER_KEYS += ("stop_strings", "max_num_seqs", "max_num_batched_tokens", "max_cache_tokens")


class LossTerms(NamedTuple):
    """One device's and one micro-batch's share of a step. Each field adds up to that of the whole step."""

    loss: jax.Array
    metrics: dict[str, jax.Array]  # Each is reported as learning/NAME. They must include total_weights.
    counts: dict[str, jax.Array]  # Tokens as [layers, experts] for each stack of MoE layers, by its name in the model.
    # Under QK-Clip, each stack's largest attention logits as [layers, heads]. The step takes their maximum instead.
    max_logits: dict[str, jax.Array] | None = None
    # Values as [rows, length] for this device's tokens. The step does not add these up: it lays them out as the batch
    # is laid out, and they go to `Objective.for_next_use`.
    by_token: jax.Array | None = None


class Present(NamedTuple):
    """The state of a run between two steps."""

    step: int  # The number of finished steps.
    end_step: int
    model: Decoder


class BatchSource(Protocol):
    """An iterator of global batches, whose position can be saved.

    It may also have `metrics`, a dict about the batch that was taken last, which is reported with that batch's step,
    and `between_uses(uses_left)`, which is called before each later step that a batch serves.
    """

    error: InputError | RunError | None  # Why the next batch cannot be had. The loop saves, and then raises it.

    @property
    def has_data(self) -> bool: ...

    def take(self) -> Any:
        """Returns the next batch, with the shapes and shardings that were declared.

        It may raise InputError, RunError or `stopping.Interrupted`, on all hosts together. The loop then saves.
        """

    def position(self) -> dict[str, Any]:
        """Returns what a checkpoint must hold for the source to go on from here. All hosts call it together."""

    def close(self) -> None: ...


class Objective(abc.ABC):
    """The interface of what a run trains for: the fields of its batches, their source, and the loss.

    The step differentiates `loss` on each device and micro-batch, and adds up the results.
    So that these simply add, a loss divides by counts over the whole global batch, which `denominators` takes first.
    """

    switch = ""  # The key that turns this objective on. Without one, it applies to any config.
    trains_prediction_layers = True  # Otherwise those of multi-token prediction are left as they are.
    progress_metrics: tuple[str, ...] = ("loss",)  # The console shows these metrics of each step, if it has them.
    uses_per_batch = 1  # Each training batch serves this many steps in a row.
    loss_unit = "nats a token"  # It labels the loss in report.png.
    counts_all_flops = True  # Otherwise much of a step's time goes to work that TFLOP/s leaves out, such as sampling.
    has_held_out_loss = True  # Otherwise an evaluation only scores generated answers, and its loss is minus the reward.
    trains_on_rollouts = False  # If so, a sampler holds a copy of the weights throughout.
    present: Callable[[], Present]  # The loop sets this before it opens a source.

    def __init__(self, config: Config) -> None:
        self.config = config

    @classmethod
    def applies_to(cls, config: Config) -> bool:
        """Says whether a run with this config may take this objective."""
        return not cls.switch or bool(getattr(config, cls.switch))

    def generation_keys(self) -> tuple[str, ...]:
        """Names the keys of generation and of chat prompts that training with this objective reads."""
        if self.trains_on_rollouts or self.config.episodes.reward_names:
            return SAMPLER_KEYS + CHAT_KEYS
        return CHAT_KEYS if self.config.data.use_sft else ()

    @functools.cached_property
    def policy(self) -> Policy:
        """The model as it generates. The command `train` sets one that knows the sampler's devices, and closes it."""
        return Policy(self.config)

    def compiled_settings(self) -> dict[str, Any]:
        """Returns the values that the loss is compiled with, other than those of the step's config sections."""
        return {}

    def declare_row(self) -> Any:
        """Returns the fields of a batch, each with its shape in one row: (length, ...) by token, or () by row."""
        by_token = jax.ShapeDtypeStruct((self.config.batch.max_target_length,), jnp.int32)
        return Batch(*[by_token] * len(Batch._fields))

    def check_batch(self, rows: int) -> None:  # noqa: B027
        """Raises InputError if a step cannot have this many rows."""

    def open_dataset(self, rows: int, is_training: bool) -> Dataset:
        """Opens the training or the evaluation data, for batches of this many rows."""
        return Dataset(self.config, rows, is_training, all_hosts())

    def open_answers(self, rows: int, eval_set: Dataset) -> HeldOutAnswers | None:
        """Opens the prompts whose answers each evaluation scores, if the config names anything that scores them."""
        return HeldOutAnswers(self.policy, rows, all_hosts(), eval_set) if self.config.episodes.reward_names else None

    def open_source(self, dataset: Dataset, declared: Any, position: dict[str, Any] | None) -> BatchSource:
        """Opens a source of `dataset`'s batches, at a `position` that such a source has given, or at the start.

        `declared` is the batch, with leading axes of micro-batches and rows on each field of `declare_row`.
        """
        return Feed(dataset, declared, position)

    def for_next_use(self, batch: Any, by_token: jax.Array) -> Any:
        """Returns a batch as its next step must see it, given the `LossTerms.by_token` of its last step."""
        return batch

    def close(self) -> None:  # noqa: B027
        """Frees what the sources of a run have shared."""

    def prepare(self, batch: Any) -> Any:
        """Does what needs whole rows, such as shifting them, before they are split over the devices."""
        return batch

    @abc.abstractmethod
    def denominators(self, prepared: Any) -> Any:
        """Returns the counts over the whole global batch by which `loss` divides, as any tree of arrays."""

    def frozen_models(self, model: Decoder, trainable: Collection[str]) -> dict[str, FrozenModel]:
        """Declares, by name, the models that the loss consults beside the declared `model`. It loads no weights."""
        return {}

    def other_models(self) -> list[ModelSettings]:
        """Gives the settings of each frozen model that has an architecture of its own, to check and to plan for."""
        return []

    def checkpoint_facts(self) -> dict[str, Any]:
        """Returns what each checkpoint's JSON record holds about frozen models whose weights it leaves out."""
        return {}

    def consult(self, frozen: dict[str, Decoder], prepared: Any) -> Any:
        """Runs the frozen models on a device's micro-batch, outside the gradient. The losses get what it returns."""
        return prepared

    @abc.abstractmethod
    def loss(self, model: Decoder, prepared: Any, denominators: Any) -> LossTerms:
        """Returns this device's share of the loss. It runs inside shard_map, on its part of one micro-batch."""

    def held_out_loss(self, model: Decoder, prepared: Any, denominators: Any) -> LossTerms:
        """Returns the loss that evaluation reports, as a mean over its batches, weighted by their total_weights."""
        return self.loss(model, prepared, denominators)

    def with_layer_terms(
        self, loss: jax.Array, metrics: dict[str, jax.Array], stats: StackStats, size: BatchSize
    ) -> LossTerms:
        """Adds the layers' auxiliary losses, metrics and counts to an objective's loss and metrics."""
        losses, of_layers = layer_terms(self.config.objective, self.config.moe.num_experts_per_tok, stats, size)
        counts = {name: stack.router.counts_E for name, stack in stats.items() if stack.router is not None}
        max_logits = {name: stack.max_logits_H for name, stack in stats.items() if stack.max_logits_H is not None}
        return LossTerms(loss + sum(losses.values()), metrics | losses | of_layers, counts, max_logits or None)
