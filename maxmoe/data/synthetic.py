"""Rows of uniformly random tokens, for measuring speed without any files."""

import numpy as np

from maxmoe.config.schema import Config

_EVAL_BATCHES = 8
_ENDLESS = 2**62


def row_count(config: Config, is_training: bool, rows_in_a_batch: int) -> int:
    return _ENDLESS if is_training else max(config.evaluation.eval_steps, _EVAL_BATCHES) * rows_in_a_batch


def random_ids(config: Config, is_training: bool, row: int) -> np.ndarray:
    generator = np.random.default_rng([config.data.data_shuffle_seed, is_training, row])
    return generator.integers(config.model.vocab_size, size=config.batch.max_target_length + 1)
