"""Samples a group of completions for each prompt, with all that a trainer needs to learn from them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from maxmoe.generation.choice import Strategy, choose
from maxmoe.generation.limits import check_prompt_length
from maxmoe.generation.sampler import Sampler, on_host
from maxmoe.io.errors import RunError

_LENGTH_MULTIPLE = 16


class Completion(NamedTuple):
    """One sampled continuation of a prompt."""

    ids: np.ndarray  # The last is the token that ended it, if one did.
    log_probs: np.ndarray  # These are at the temperature of sampling, before any top-k or nucleus.
    # These are the experts of each token that the model read, which are the prompt's and all new ones but the last,
    # as [tokens, MoE layers, top-k]. A dense model has None.
    experts: np.ndarray | None
    has_ended: bool  # Otherwise it was cut at the limit.


class GroupSampler(Sampler):
    """The sampler of GRPO, which reads each prompt once for its whole group of completions.

    Its shapes follow from the number of rows and `max_target_length` alone, so no prompt makes it compile again.
    """

    gives_routing = True

    def sample_groups(
        self, prompts: Sequence[np.ndarray], rows: int, strategy: Strategy, seed: int
    ) -> list[Completion]:
        """Gives `num_generations` completions of each prompt in turn. `rows` is their number in a full batch."""
        config, arrays, size = self._config, self._weights.arrays, self._config.rl.num_generations
        check_prompt_length(config, max(map(len, prompts), default=0))
        rows, count = _rounded_up(rows, self.device_count), len(prompts) * size
        prompt_of_slot, slot_of_row = self._slots(rows, size)
        length = _rounded_up(config.batch.max_target_length, math.lcm(_LENGTH_MULTIPLE, self._layout.size(["tensor"])))
        padded, lengths = np.zeros((len(prompt_of_slot), length), np.int32), np.zeros(len(prompt_of_slot), np.int32)
        for slot in np.flatnonzero(prompt_of_slot < len(prompts)):
            prompt = prompts[prompt_of_slot[slot]]
            padded[slot, : len(prompt)], lengths[slot] = prompt, len(prompt)

        logits, cache, of_prompts = self._forward.prefill(self._runner(padded.size), length, arrays, padded, lengths)
        within_shard = slot_of_row % (len(prompt_of_slot) // self._shards)
        self._check_memory(self._forward.copy_rows.eval_shape(logits, cache, within_shard)[1])
        logits, cache = self._forward.copy_rows(logits, cache, within_shard)

        starts, ends, asked = lengths[slot_of_row], self._ends, config.sampling.max_new_tokens
        limits = np.minimum(config.batch.max_target_length - starts, length if asked == -1 else asked)
        is_live, counts, chosen, of_steps = starts > 0, np.zeros(rows, int), [], []
        for step in range(length):
            chosen.append(on_host(choose(logits, strategy, seed, step, scores_at_temperature=True)))
            tokens, scores = chosen[-1]
            if not np.isfinite(scores[is_live]).all():
                raise RunError("The model's logits are not finite.")
            counts += is_live
            is_live = is_live & ~np.isin(tokens, ends) & (counts < limits)
            if not is_live.any():
                break
            positions = np.minimum(starts + step, length - 1)  # A row that has stopped must stay within its cache.
            logits, cache, experts = self._forward.step(self._runner(rows), arrays, cache, tokens, positions, is_live)
            of_steps.append(experts)

        ids, log_probs = (np.stack(field, axis=1) for field in zip(*chosen, strict=True))
        routes = on_host([of_prompts, *of_steps]) if config.moe_layer_count else None

        def completion(row: int) -> Completion:
            new, experts = counts[row], None
            if routes is not None:
                of_prompt = routes[0][slot_of_row[row], : starts[row]]
                experts = np.concatenate([of_prompt, *(of_step[row] for of_step in routes[1:new])])
            return Completion(ids[row, :new], log_probs[row, :new], experts, ids[row, new - 1] in ends)

        return [completion(row) for row in range(count)]

    @property
    def _shards(self) -> int:
        return self._layout.size(["data", "expert"])

    def _slots(self, rows: int, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Lays prompts out so that each is prefilled once on the devices that hold its group, and no cache travels.

        It gives each slot's prompt, or a number past all prompts where the slot is empty, and each row's slot.
        """
        prompt_of_row = (np.arange(rows) // size).reshape(self._shards, -1)
        within_shard = prompt_of_row - prompt_of_row[:, :1]
        slots = within_shard.max() + 1
        slot_of_row = (within_shard + slots * np.arange(self._shards)[:, None]).ravel()
        prompt_of_slot = np.full(self._shards * slots, rows)
        prompt_of_slot[slot_of_row] = prompt_of_row.ravel()
        return prompt_of_slot, slot_of_row.astype(np.int32)


def _rounded_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple
