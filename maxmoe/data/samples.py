"""Reads the first rows of a run's data on one host, for commands that measure a model on them."""

from collections.abc import Iterator
from contextlib import closing

from maxmoe.config.groups.data import DataSettings
from maxmoe.data import packing
from maxmoe.data.batch import Batch
from maxmoe.data.dataset import Dataset
from maxmoe.data.prompt_dataset import PromptDataset


def open_data(settings: DataSettings, rows: int, is_training: bool) -> Dataset:
    """Opens the training or the evaluation data, whatever its records hold."""
    return (PromptDataset if settings.record_kind(is_training) == "prompts" else Dataset)(settings, rows, is_training)


def first_batches(dataset: Dataset, rows: int, tokens: int) -> list[Batch]:
    """Gives batches until they hold so many tokens, or the data ends. A prompt has a row to itself."""
    batches = []
    with closing(_batches(dataset, rows)) as every:  # type: ignore[type-var]
        while tokens > 0 and (batch := next(every, None)):
            batches.append(batch)
            tokens -= int((batch.segment_ids != 0).sum())
    return batches


def _batches(dataset: Dataset, rows: int) -> Iterator[Batch]:
    if not isinstance(dataset, PromptDataset):
        with closing(dataset.batches()) as batches:
            yield from batches
        return
    for prompts, _ in dataset.prompts(None, rows):
        runs = [[prompt.ids] for prompt in prompts] + [[]] * (rows - len(prompts))
        yield packing.pack(runs, dataset.settings.batch.max_target_length)
