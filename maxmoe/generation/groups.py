"""Samples a group of completions for each prompt, with all that a trainer needs to learn from them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from maxmoe.generation.engine.engine import Engine
from maxmoe.generation.engine.request import Request, Strategy
from maxmoe.generation.engine.sizes import choose_sizes
from maxmoe.generation.sampler import Sampler


class Completion(NamedTuple):
    """One sampled continuation of a prompt."""

    ids: np.ndarray  # The last is the token that ended it, if one did.
    log_probs: np.ndarray  # These are at the temperature of sampling, before any top-k or nucleus.
    # These are the experts of each token that the model read, which are the prompt's and all new ones but the last,
    # as [tokens, MoE layers, top-k]. A dense model has None.
    experts: np.ndarray | None
    has_ended: bool  # It ended with a stop token or a stop string. Otherwise it was cut at the limit.


class GroupSampler(Sampler):
    """The sampler of GRPO. A group shares its prompt's pages, and the cache is freed for the train step."""

    uses_prediction_layer = False  # GRPO does not train it.

    def sample_groups(
        self, prompts: Sequence[np.ndarray], rows: int, strategy: Strategy, seed: int
    ) -> list[Completion]:
        """Gives `num_generations` completions of each prompt in turn. `rows` is their number in a full batch."""
        length = self.config.batch.max_target_length
        asked = self.config.sampling.max_new_tokens
        repeated = [ids for ids in map(self.checked, prompts) for _ in range(self.config.rl.num_generations)]
        requests = [
            Request(
                prompt,
                min(length - len(prompt), length if asked == -1 else asked),
                strategy,
                int(seed),
                stream=row,
                stop_ids=self.stop_ids,
                stop_conditions=self.stop_conditions(),
                score_temperature=strategy.temperature,
            )
            for row, prompt in enumerate(repeated)
        ]
        engine = self._engine_for(rows)
        for _ in engine.run(requests):
            pass
        engine.free_memory()
        return [
            Completion(
                np.array(x.ids, np.int32), np.array(x.log_probs, np.float32), x.experts, x.finish_reason == "stop"
            )
            for x in requests
        ]

    def _engine_for(self, rows: int) -> Engine:
        """Gives an engine whose cache holds a whole batch, if the memory allows. Held-out batches use the same one."""
        if self._engine is None:
            sizes = choose_sizes(self.model, texts=rows, longest=self.config.batch.max_target_length)
            self._engine = Engine(self.model, sizes, gives_routing=True)
            self._engine.warm_up()
        return self._engine
