"""Builds the train step and the evaluation step, which sum an objective's loss over micro-batches and devices."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import Mesh

from maxmoe.checkpoint.storage.store import Checkpoint
from maxmoe.config.origins import Origin
from maxmoe.config.schema import Config
from maxmoe.io.errors import InputError
from maxmoe.model.declaring import declare_model
from maxmoe.model.layers import weights
from maxmoe.model.layers.mixers.sparse.indexer import is_of_indexer
from maxmoe.model.lora.dropout import with_lora_dropout
from maxmoe.model.rounding import rounded_weights
from maxmoe.objectives import choose_objective
from maxmoe.objectives.objective import LossTerms, Objective
from maxmoe.parallel.layout import partition_spec
from maxmoe.training.optim import spikes
from maxmoe.training.optim.adjustments import choose_adjustments
from maxmoe.training.optim.fused_adamw import fused_adamw
from maxmoe.training.optim.optimizer import Arrays, Optimizer, clipping_factor, global_norm
from maxmoe.training.optim.schedule import learning_rate
from maxmoe.training.state import TrainState, declare_state, shardings
from maxmoe.training.trainable import matching, refuse_unmatched, trainable_set

# From the weights, a micro-batch, its number and the denominators, this gives a device's loss terms and any gradients.
_MicroStep = Callable[[Arrays, Any, Any, Any], tuple[LossTerms, Arrays]]


class Steps:
    """The train step and the evaluation step of one config on one mesh, with the shapes of their arguments.

    It holds no arrays, so it can be built, and its steps compiled, for devices that are not there.
    """

    def __init__(self, config: Config, mesh: Mesh, objective: Objective | None = None) -> None:
        self.config = config
        self.mesh = mesh
        self.objective = objective or choose_objective(config)
        self.model = declare_model(config, mesh)
        self.layout = self.model.context.layout
        for key in ("trainable_parameters_mask", "adamw_mask"):
            if config.origin(key) is not Origin.SAVED_CONFIG:  # A run goes on with the patterns that it was saved with.
                refuse_unmatched(key, getattr(config, key), self.model)
        self.trainable = trainable_set(self.model)

        declared = weights.named_weights(self.model)
        arrays = weights.values(self.model)
        self._params = {name: arrays[name] for name in self.trainable.parameters}
        undecayed = matching("adamw_mask", config.optimizer.adamw_mask, weights.values(self.model, nnx.Param))
        if not self.objective.trains_prediction_layers:  # With no gradient, decay alone would wear them away.
            undecayed |= {name for name in self._params if name.startswith("mtp/")}
        indexers = tuple(filter(is_of_indexer, self._params))
        if not config.objective.indexer_loss_scaling_factor:
            undecayed |= set(indexers)
        # In the indexers' warm-up the others keep their values and moments, for the stage that follows.
        self._warms_up = bool(self.model.spec.indexers) and config.objective.warms_up_indexers
        self._learning = indexers if self._warms_up else self.trainable.parameters
        if not self._learning:
            raise InputError("In the indexers' warm-up only they learn, and trainable_parameters_mask freezes them.")
        decays = {name: name not in undecayed for name in self._params}
        matrices = [name for name in self._params if declared[name].info.is_matrix]
        self.optimizer = Optimizer(config.optimizer, decays, matrices, config.numerics.mu_dtype)
        self._fused_adamw = fused_adamw(config.optimizer, config.numerics.mu_dtype, self.model, decays)
        self._adjustments = choose_adjustments(config.objective, config.optimizer, self.model, self.trainable)
        if self._warms_up:
            self._fused_adamw = None
            self._adjustments = []

        moments = jax.eval_shape(self.initial_moments)
        state = declare_state(arrays, moments, self.layout, config.optimizer, config.memory)
        self._frozen_models = self.objective.frozen_models(self.model, self.trainable.names)
        self.state = state._replace(frozen_models={name: x.held_weights for name, x in self._frozen_models.items()})

        micro_batches = config.batch.gradient_accumulation_steps
        rows = self.layout.micro_batch_rows(config.batch)
        self.global_batch = micro_batches * rows
        sharding = self.layout.input_sharding(rows)
        self.objective.check_batch(self.global_batch)
        self.batch = jax.tree.map(
            lambda row: jax.ShapeDtypeStruct((micro_batches, rows, *row.shape), row.dtype, sharding=sharding),
            self.objective.declare_row(),
        )

    def with_batch_size(self, per_device_batch_size: float) -> "Steps":
        """Returns the steps for one of the smaller batches of a ramp-up."""
        config = self.config.with_values(per_device_batch_size=per_device_batch_size, enable_rampup_batch_size=False)
        return Steps(config, self.mesh, self.objective)

    def initial_moments(self) -> Any:
        return self.optimizer.initial_moments(self._params)

    def with_frozen_models(
        self, state: TrainState, checkpoint: Checkpoint | None = None, is_resumed: bool = False
    ) -> TrainState:
        """Loads the objective's frozen models into a state that is new, or that comes from `checkpoint`."""
        loaded = {name: x.load(state.weights, checkpoint, is_resumed) for name, x in self._frozen_models.items()}
        return state._replace(frozen_models=loaded)

    def saved_weights(self, arrays: dict[str, Any], frozen_record: dict[str, Any]) -> dict[str, Any]:
        """Returns the weights that a checkpoint holds: those that train, or all if it has no `frozen_record`."""
        declared = weights.named_weights(self.model)
        return {name: x for name, x in arrays.items() if not (frozen_record and declared[name].info.is_frozen)}

    def saved_frozen_models(self, state: TrainState) -> dict[str, Arrays]:
        """Returns the weights of the frozen models that a checkpoint holds, by the model's name."""
        return {name: state.frozen_models[name] for name, x in self._frozen_models.items() if x.is_saved}

    def lower_train(self) -> jax.stages.Lowered:
        out_shardings = (shardings(self.state), self.layout.sharding(()))
        return jax.jit(self.train_step, donate_argnums=0, out_shardings=out_shardings).lower(self.state, self.batch)

    def train_step_trees(self) -> tuple[Any, Any]:
        """Returns the structures of the train step's arguments and results."""
        outputs = jax.eval_shape(self.train_step, self.state, self.batch)
        return jax.tree.structure(((self.state, self.batch), {})), jax.tree.structure(outputs)

    def lower_eval(self) -> jax.stages.Lowered:
        return jax.jit(self.eval_step).lower(self.state.weights, self.batch, self.state.frozen_models)

    def train_step(self, state: TrainState, batch: Any) -> tuple[TrainState, Arrays]:
        """Updates the weights from one global batch. It returns the next state, and the step's metrics by name."""
        config = self.config
        terms, gradients = self.gradients(state.weights, batch, state.frozen_models, state.step)
        is_concatenated = config.numerics.grad_dtype == "bfloat16" and not config.memory.scan_layers
        if is_concatenated and self.layout.target.fuses_concatenations_alone:
            # Narrow gradients cost less to stack once than the passes of their own that each moment would get.
            gradients = jax.lax.optimization_barrier(gradients)
        norm = self._fused_adamw.global_norm(gradients) if self._fused_adamw else global_norm(gradients)
        factor = clipping_factor(norm, config.optimizer.gradient_clipping_threshold)

        rate = learning_rate(config.schedule, config.run.steps, state.step)
        params = {name: state.weights[name] for name in self.trainable.parameters}
        moments = state.optimizer
        if config.memory.optimizer_memory_host_offload:
            moments = jax.device_put(moments, jax.memory.Space.Device)
        if self._fused_adamw:
            new_params, new_moments, param_norm = self._fused_adamw.update(params, gradients, factor, moments, rate)
        else:
            clipped = {name: factor * gradient.astype(jnp.float32) for name, gradient in gradients.items()}
            new_params, new_moments = self.optimizer.update(params, clipped, moments, rate, state.step)
        new_weights = state.weights | new_params
        scalars = dict(terms.metrics)
        for adjust in self._adjustments:
            new_weights, of_adjustment = adjust(new_weights, terms)
            scalars |= of_adjustment

        skipped = jnp.zeros((), bool)
        windows = {}
        if config.optimizer.skip_step_on_spikes:  # Otherwise the loop stops on such a step, and its state is discarded.
            watched = jnp.stack([terms.loss, norm])
            skipped, windows["recent"] = spikes.judge(config.optimizer, state.spikes["recent"], watched)
            new_weights, new_moments = optax.tree.where(skipped, (state.weights, moments), (new_weights, new_moments))

        if not self._fused_adamw or any(new_weights[name] is not new_params[name] for name in params):
            param_norm = global_norm({name: new_weights[name] for name in params})
        scalars |= {
            "loss": terms.loss,
            "step_skipped": skipped.astype(int),
            "raw_grad_norm": norm,
            "grad_norm": factor * norm,
            "param_norm": param_norm,
            "current_learning_rate": rate,
        }
        routed = [layer for layer in self.model.spec.all_layers if layer.stack in terms.counts]
        counts = jnp.array([terms.counts[x.stack][x.place] for x in routed], int).reshape(-1, config.moe.num_experts)
        metrics = {f"learning/{name}": value for name, value in scalars.items()} | {"expert_counts": counts}
        if terms.by_token is not None:
            metrics["by_token"] = terms.by_token
        return TrainState(state.step + 1, new_weights, new_moments, windows, state.frozen_models), metrics

    def eval_step(
        self, arrays: Arrays, batch: Any, frozen: dict[str, Arrays] | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the batch's held-out loss, and its weight in the mean over batches."""

        def micro_step(arrays: Arrays, prepared: Any, _: Any, denominators: Any) -> tuple[LossTerms, Arrays]:
            return self.objective.held_out_loss(weights.with_values(self.model, arrays), prepared, denominators), {}

        terms, _ = self._sum_over_batch(micro_step, arrays, batch, frozen or {}, gradient_names=())
        return terms.loss, terms.metrics["total_weights"]

    def gradients(
        self, arrays: Arrays, batch: Any, frozen: dict[str, Arrays] | None = None, step: Any = 0
    ) -> tuple[LossTerms, Arrays]:
        """Returns the whole batch's loss terms, and the raw gradient of each parameter that trains.

        `frozen` has each frozen model's `held_weights`, and `step` seeds `lora_dropout`.
        """
        names = self._learning

        def micro_step(arrays: Arrays, prepared: Any, number: Any, denominators: Any) -> tuple[LossTerms, Arrays]:
            def loss(params: Arrays) -> tuple[jax.Array, LossTerms]:
                model = weights.with_values(self.model, arrays | params)
                model = with_lora_dropout(model, self.config.lora.lora_dropout, step, number)
                terms = self.objective.loss(model, prepared, denominators)
                return terms.loss, terms

            gradients, terms = jax.grad(loss, has_aux=True)({name: arrays[name] for name in names})
            return terms, gradients

        return self._sum_over_batch(micro_step, arrays, batch, frozen or {}, names)

    def _sum_over_batch(
        self,
        micro_step: _MicroStep,
        arrays: Arrays,
        batch: Any,
        frozen: dict[str, Arrays],
        gradient_names: tuple[str, ...],
    ) -> tuple[LossTerms, Arrays]:
        """Adds up the results of `micro_step` over micro-batches, and then once over devices."""
        layout = self.layout
        others = self._frozen_models
        declared = weights.named_weights(self.model)

        def on_device(
            arrays: Arrays, frozen: dict[str, Arrays], prepared: Any, denominators: Any
        ) -> tuple[LossTerms, Arrays]:
            def of_micro_batch(numbered: tuple[Any, Any]) -> tuple[LossTerms, Arrays]:
                micro, number = numbered
                models = {name: weights.with_values(x.declared, arrays | frozen[name]) for name, x in others.items()}
                return micro_step(arrays, self.objective.consult(models, micro), number, denominators)

            terms, gradients = _accumulate(of_micro_batch, (prepared, jnp.arange(len(jax.tree.leaves(prepared)[0]))))
            for name, gradient in gradients.items():
                # Along the axes that split a weight, the transpose of its gather has summed already.
                copies = tuple(axis for axis in layout.axes if axis not in sum(declared[name].info.split, ()))
                gradients[name] = jax.lax.psum(gradient.astype(self.config.numerics.grad_dtype), copies)
            largest = jax.lax.pmax(terms.max_logits, layout.axes)
            summed = jax.lax.psum(terms._replace(max_logits=None, by_token=None), layout.axes)
            return summed._replace(max_logits=largest, by_token=terms.by_token), gradients

        frozen = {name: x | rounded_weights(others[name].declared, arrays | x) for name, x in frozen.items()}
        arrays = arrays | rounded_weights(self.model, arrays)
        prepared = self.objective.prepare(batch)
        weight_specs = weights.partition_specs(self.model)
        by_token = ((), *layout.token_split)  # A field with one value for each row has only the first two axes.
        batch_specs = jax.tree.map(lambda field: partition_spec(by_token[: field.ndim]), prepared)
        term_specs: Any = [jax.P()] * (len(LossTerms._fields) - 1) + [partition_spec(by_token)]
        out_specs = (LossTerms(*term_specs), {name: weight_specs[name] for name in gradient_names})
        specs_by_model = {name: weights.partition_specs(x.declared) for name, x in others.items()}
        frozen_specs = {name: {x: specs_by_model[name][x] for x in held} for name, held in frozen.items()}
        run = layout.per_device(on_device, (weight_specs, frozen_specs, batch_specs, jax.P()), out_specs)
        return run(arrays, frozen, prepared, self.objective.denominators(prepared))


def _accumulate(function: Callable[[Any], Any], micro_batches: Any) -> Any:
    """Sums `function` over the leading axis, with floats added in float32.

    Of the logits it keeps the largest, and `by_token` is stacked along that axis.
    """
    first = jax.tree.map(lambda x: x[0], micro_batches)
    if len(jax.tree.leaves(micro_batches)[0]) == 1:
        terms, gradients = function(first)
        return terms._replace(by_token=None if terms.by_token is None else terms.by_token[None]), gradients
    function = jax.jit(function)  # Traced once, for its shapes and for the loop.
    terms, gradients = jax.eval_shape(function, first)
    zeros = jax.tree.map(
        lambda x: jnp.zeros(x.shape, jnp.float32 if x.dtype == jnp.bfloat16 else x.dtype),
        (terms._replace(by_token=None), gradients),
    )

    def add(total: Any, micro: Any) -> tuple[Any, Any]:
        # Without the barrier the TPU compiler tries to move collectives out of this loop, and can fail at that.
        new, new_gradients = jax.lax.optimization_barrier(function(micro))
        terms, gradients = jax.tree.map(jnp.add, total, (new._replace(by_token=None), new_gradients))
        largest = jax.tree.map(jnp.maximum, total[0].max_logits, new.max_logits)
        return (terms._replace(max_logits=largest), gradients), new.by_token

    (terms, gradients), by_token = jax.lax.scan(add, zeros, micro_batches)
    return terms._replace(by_token=by_token), gradients
