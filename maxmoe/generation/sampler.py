"""The public sampler."""

import functools
import logging
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from maxmoe.checkpoint.provenance import as_trained
from maxmoe.checkpoint.weights import find_weights, log_origin
from maxmoe.config.checks.conflicts import refuse_conflicts
from maxmoe.config.schema import Config
from maxmoe.config.sections.host import MOST_NEW_TOKENS
from maxmoe.data.tokenization.tokenizers import Tokenizer
from maxmoe.generation.choice import NO_TOKEN, Strategy, choose
from maxmoe.generation.dense import dense_format, read_packed
from maxmoe.generation.forward import ROWS, Forward
from maxmoe.generation.limits import check_prompt_length, context_length, most_new_tokens
from maxmoe.generation.stop_tokens import stop_ids
from maxmoe.generation.weights import EXPERTS_SPEC, SamplerWeights, expert_format, operand_formats
from maxmoe.io.errors import InputError, RunError
from maxmoe.kernels.runners import selection
from maxmoe.kernels.runners.cpu import CpuRunner
from maxmoe.kernels.runners.fused import Runner
from maxmoe.kernels.runners.xla import run_xla
from maxmoe.model.declaring import declare_for_inference, initialize
from maxmoe.model.decoder import Decoder
from maxmoe.model.layers.moe.exchange import ExpertRows
from maxmoe.model.sources.adapters import shapes_of, weight_shapes
from maxmoe.model.sources.source import check_shapes
from maxmoe.parallel.process import runtime

logger = logging.getLogger(__name__)

_SHORTEST_PROMPT = 16
_SMALLEST_CACHE = 64


def bucket(size: int, least: int = 1) -> int:
    return max(least, 1 << (size - 1).bit_length())


def _grid(config: Config, devices: Sequence[jax.Device]) -> np.ndarray:
    """As [data, expert, tensor]. The devices that the last two leave each hold a copy, and take their share of rows."""
    asked = config.mesh.sizes("ici")
    left = len(devices) // math.prod(size for size in asked.values() if size != -1)
    expert, tensor = (max(left, 1) if asked[axis] == -1 else asked[axis] for axis in ("expert", "tensor"))
    if len(devices) % (expert * tensor):
        raise InputError(
            f"ici_expert_parallelism={expert} x ici_tensor_parallelism={tensor} must divide the {len(devices)} devices."
        )
    return np.array(devices).reshape(-1, expert, tensor)


class Sampler:
    """A text generator for the weights that the config names, or those of `model`, on `devices` (by default, all).

    `runner_choices` names the experts' runner for each number of tokens in a batch. Runners round differently, so a
    caller that must repeat earlier results puts the earlier choices there before it generates.
    """

    gives_routing = False  # A subclass sets this to have each pass also give the experts that it chose.

    def __init__(
        self,
        config: Config,
        *,
        model: Decoder | None = None,
        devices: Sequence[jax.Device] | None = None,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        refuse_conflicts(config)
        if config.sampling.moe_quant and not config.moe_layer_count:
            raise InputError("moe_quant packs experts, and the model has none. dense_quant packs its other matrices.")
        grid = _grid(config, devices or runtime.devices(config.run))
        self._config = config = as_trained(config)
        self._format = expert_format(config)
        self._calls = 0
        kv_heads = math.lcm(config.heads.base_num_kv_heads, grid.shape[2])
        widened = config.with_values(base_num_kv_heads=kv_heads)
        if config.heads.base_num_query_heads % grid.shape[2]:
            raise InputError(f"ici_tensor_parallelism={grid.shape[2]} must divide base_num_query_heads.")
        declared = declare_for_inference(widened, grid, unties_head=True)
        self._layout = declared.context.layout
        self._shapes = weight_shapes(config)
        self._runners = selection.candidates(config.sampling.moe_runner, self._format, self._layout.target)
        self.runner_choices: dict[int, str] = {}
        cpu_kernels = next((x for x in self._runners.values() if isinstance(x, CpuRunner)), None)
        if dense := dense_format(config, self._runners, self._layout.target):
            read_packed(declared)
        self._weights = SamplerWeights(config, self._shapes, declared, self._format, dense)
        formats = operand_formats(config)
        self._forward = Forward(widened, declared, formats, self._weights.specs, self.gives_routing, cpu_kernels)
        self._ends = stop_ids(config, tokenizer)
        if model is not None:
            self.sync_weights(model)
            return
        source = find_weights(config)
        log_origin(source, config)
        if source is None:
            seeded = declare_for_inference(
                config.with_values(dtype=config.numerics.weight_dtype), grid.reshape(-1, grid.shape[1], 1)
            )
            self._weights.sync(initialize(seeded, config.run.init_weights_seed))
        else:
            self._weights.load(source)

    @property
    def device_count(self) -> int:
        return self._layout.mesh.size

    def sync_weights(self, model: Decoder, *, only_trained: bool = False) -> None:
        """Copies a trainer's weights, from any mesh. If their names or shapes do not fit, nothing changes.

        `only_trained` passes over frozen weights. It is for the model that was last synced, after more steps.
        """
        check_shapes("The model to take weights from", shapes_of(model), self._shapes)
        self._weights.sync(model, only_trained)

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int | None = None,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
        logprobs: bool = False,
        on_token: Callable[[int, int], None] | None = None,
        until: Callable[[int, list[int]], bool] | None = None,
    ) -> Any:
        """Each prompt's new ids, with a final EOS if one came. With `logprobs`, those and their log-probabilities.

        What is left out comes from the config. Without a `seed`, each call draws anew. `on_token` gets the number of
        a prompt and its newest id. `until` gets that number and the new ids so far, and says whether the text ends.
        """
        if not self._weights.is_whole:
            raise RunError("The last sync_weights failed half way. Sync again before generating.")
        strategy = self._strategy(temperature, top_k, top_p, repetition_penalty)
        rows = [self._checked(prompt) for prompt in prompts]
        longest = max(map(len, rows), default=0)
        count = most_new_tokens(self._config, longest) if max_new_tokens is None else max_new_tokens
        if count < 0:
            raise InputError(f"max_new_tokens={count} must not be negative.")
        if count > MOST_NEW_TOKENS:
            raise InputError(f"max_new_tokens={count} is past its limit, {MOST_NEW_TOKENS:,}.")
        count = operator.index(count)
        self._calls += 1
        words = [self._config.sampling.decode_seed, self._calls] if seed is None else [operator.index(seed) % 2**64]
        seed = int(np.random.SeedSequence(words).generate_state(1)[0])
        new: list[list[int]] = [[] for _ in rows]
        scores: list[list[float]] = [[] for _ in rows]

        def ends(row: int, token: int) -> bool:
            return token in self._ends or bool(until and until(row, [*new[row], token]))

        for row, token, score in self._tokens(rows, count, strategy, seed, ends) if rows and count else ():
            new[row].append(token)
            scores[row].append(score)
            if on_token:
                on_token(row, token)
        return (new, scores) if logprobs else new

    def _strategy(self, temperature: float | None, top_k: int | None, top_p: float | None, penalty: float) -> Strategy:
        if not 0 < penalty < math.inf:
            raise InputError(f"repetition_penalty={penalty} must be above 0.")
        given = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "repetition_penalty": penalty}
        strategy = Strategy.of(self._config.sampling)
        if (top_k or top_p) and not strategy.temperature:  # Asking for a cut is asking to sample.
            strategy = strategy._replace(temperature=1.0)
        chosen: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        strategy = strategy._replace(**chosen)
        if not (0 <= strategy.temperature < math.inf and strategy.top_k >= 0 and 0 < strategy.top_p <= 1):
            raise InputError(f"Expected temperature >= 0, top_k >= 0 and 0 < top_p <= 1, not {strategy}.")
        return strategy

    def _checked(self, prompt: Sequence[int]) -> np.ndarray:
        check_prompt_length(self._config, operator.length_hint(prompt))
        ids = np.asarray(prompt)
        vocab_size = self._config.model.vocab_size
        if ids.ndim != 1 or not ids.size or ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= vocab_size:
            raise InputError(
                f"Each prompt must be a list of one or more ids from 0 to {vocab_size - 1}, not {str(prompt)[:80]}."
            )
        return ids

    def _tokens(
        self, prompts: list[np.ndarray], count: int, strategy: Strategy, seed: int, ends: Callable[[int, int], bool]
    ) -> Any:
        """Yields (row, token, log-probability) as they come. Sizes are powers of two, so that few programs compile."""
        devices, longest = self._layout.mesh.size, max(map(len, prompts))
        rows, length = devices * bucket(math.ceil(len(prompts) / devices)), bucket(longest, _SHORTEST_PROMPT)
        padded, positions = np.zeros((rows, length), np.int32), np.zeros(rows, np.int32)
        for row, prompt in enumerate(prompts):
            padded[row, : len(prompt)], positions[row] = prompt, len(prompt)
        arrays, capacity, is_live = self._weights.arrays, bucket(longest + count, _SMALLEST_CACHE), positions > 0
        for_prompts, for_steps = self._runner(rows * length), self._runner(rows)
        self._check_memory(self._forward.prefill.eval_shape(for_prompts, capacity, arrays, padded, positions)[1])
        logits, cache, _ = self._forward.prefill(for_prompts, capacity, arrays, padded, positions)
        history = None
        if strategy.repetition_penalty != 1:
            history = np.full((rows, capacity), NO_TOKEN, np.int32)
            history[:, :longest] = np.where(np.arange(longest) < positions[:, None], padded[:, :longest], NO_TOKEN)
        context = context_length(self._config)
        for step in range(count):
            if step == context + 1 - positions[is_live].max():
                logger.warning("A text has grown past the model's %d positions, as max_new_tokens allows.", context)
            tokens, scores = on_host(choose(logits, strategy, seed, step, history_BL=history))
            if history is not None:
                history[:, longest + step] = tokens
            if not np.isfinite(scores[is_live]).all():
                raise RunError("The model's logits are not finite.")
            live, is_live = np.flatnonzero(is_live).tolist(), is_live.copy()
            is_live[live] = [not ends(row, int(tokens[row])) for row in live]
            if goes_on := step + 1 < count and is_live.any():
                logits, cache, _ = self._forward.step(for_steps, arrays, cache, tokens, positions + step, is_live)
            yield from ((row, int(tokens[row]), float(scores[row])) for row in live)
            if not goes_on:
                return

    def _check_memory(self, cache: Any) -> None:
        """Linux would grant a cache that is too large, and then kill the process without a word."""
        needed, target = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(cache)), self._layout.target
        hosts_or_devices = jax.process_count() if target.is_host else self._layout.mesh.size
        capacity = runtime.host_memory_bytes() if target.is_host else target.memory_bytes
        if capacity and needed > capacity * hosts_or_devices:
            raise InputError(
                f"Out of memory: the sampler's cache needs {needed / 2**30:,.1f} GiB. "
                "Lower max_new_tokens, or pass fewer prompts at once."
            )

    def _runner(self, tokens: int) -> Runner:
        if not self._config.moe_layer_count:
            return run_xla
        if (earlier := self.runner_choices.get(tokens)) not in self._runners:
            self.runner_choices[tokens] = name = self._fastest_runner(tokens)
            logger.info("Experts: %s, by the %s runner for batches of %d", self._format, name, tokens)
            if earlier:
                logger.info("The %s runner served before, and cannot now. The last bits of logits may differ.", earlier)
        return self._runners[self.runner_choices[tokens]]

    def _fastest_runner(self, tokens: int) -> str:
        config = self._config
        layout = self._layout
        rows = max(1, tokens * config.moe.num_experts_per_tok // layout.size(["data", "expert"]))
        stack = next(layer.stack for layer in config.spec.layers if layer.spec.is_moe)
        fused = self._weights.arrays[f"{stack}/0/experts"]
        trials = {name: functools.partial(self._trial(runner, rows), fused) for name, runner in self._runners.items()}
        shapes = jax.tree.map(jnp.shape, fused)
        case = (self._format, rows, shapes, dict(layout.mesh.shape), layout.target, config.numerics.dtype)
        return selection.fastest(trials, case)

    def _trial(self, runner: Runner, rows: int) -> Callable[..., jax.Array]:
        """One layer's experts on evenly spread rows."""

        def on_device(fused: Any) -> jax.Array:
            groups, width = fused.down.values.shape[:2]
            sizes = jnp.diff(jnp.arange(groups + 1) * rows // groups)
            work = ExpertRows(jnp.ones((rows, width), self._config.numerics.dtype), jnp.ones(rows), sizes, sizes[0])
            return self._forward.experts(runner, fused, jax.lax.optimization_barrier(work))

        return jax.jit(self._layout.per_device(on_device, (EXPERTS_SPEC,), ROWS))


def on_host(arrays: Any) -> Any:
    return (
        jax.device_get(arrays)
        if arrays[0].is_fully_addressable
        else multihost_utils.process_allgather(arrays, tiled=True)
    )
