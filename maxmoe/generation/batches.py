"""Generates from any number of prompts, a batch at a time."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from maxmoe.config.schema import Config
from maxmoe.generation.sampler import Sampler
from maxmoe.io.progress import with_progress


class Completion(NamedTuple):
    """The ids that were generated for one prompt, and their log-probabilities."""

    ids: list[int]
    log_probs: list[float]


def generate_in_batches(
    sampler: Sampler,
    config: Config,
    prompts: Sequence[Sequence[int]],
    most_tokens: Sequence[int],
    has_ended: Callable[[list[int]], bool] = lambda _: False,
    **options: Any,
) -> list[Completion]:
    """Gives the completions in the prompts' order. `most_tokens` bounds each, and `options` go to `generate`.

    Prompts of like length share a batch, so little is padding. The longest go first, so a lack of memory shows early.
    """
    size = min(len(prompts), math.ceil(config.batch.per_device_batch_size * sampler.device_count))
    order = sorted(range(len(prompts)), key=lambda number: -len(prompts[number]))
    batches = [order[start : start + size] for start in range(0, len(order), max(size, 1))]

    def is_done(batch: list[int], row: int, ids: list[int]) -> bool:
        return row >= len(batch) or len(ids) >= most_tokens[batch[row]] or has_ended(ids)

    completions: dict[int, Completion] = {}
    for batch in with_progress(batches, "Generating", len(prompts), size_of=len):
        # Rows that end at once fill up the last batch, which then needs no program of its own.
        rows = [prompts[number] for number in batch] + [[0]] * (size - len(batch))
        count, until = max(most_tokens[number] for number in batch), functools.partial(is_done, batch)
        ids, log_probs = sampler.generate(rows, count, logprobs=True, until=until, **options)
        completions |= dict(zip(batch, map(Completion, ids, log_probs), strict=False))
    return [completions[number] for number in range(len(prompts))]
