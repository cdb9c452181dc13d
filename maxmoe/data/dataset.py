"""The training and evaluation sets of a config, as Grain pipelines, and a position in them that can be saved."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

import grain
import numpy as np

from maxmoe.config import Config
from maxmoe.data.corpus import open_corpus
from maxmoe.data.packing import PackedBatches
from maxmoe.data.tokenizers import ByteTokenizer, tokenize
from maxmoe.errors import InputError

logger = logging.getLogger(__name__)

# A long document is shuffled in passages of about this many rows. Each start of one costs a little context.
_ROWS_IN_A_PASSAGE = 8
_SYNTHETIC_EVAL_BATCHES = 8
_ENDLESS = 2**62
_PREFETCHED_BATCHES = 2

# Other values load, so that MaxText's recipes can be planned and compiled.
_SUPPORTED = {"tokenizer_type": ("byte",), "tokenizer_path": ("",), "grain_file_type": ("", "text", "jsonl")}

# Besides the files, these decide which batch follows a position.
_ORDER_KEYS = (
    "dataset_type",
    "max_target_length",
    "train_data_columns",
    "tokenizer_type",
    "add_bos",
    "add_eos",
    "packing",
    "enable_data_shuffling",
    "data_shuffle_seed",
)


class Dataset:
    """The sequence of global batches depends on the config's data keys and `rows` alone."""

    def __init__(self, config: Config, rows: int, is_training: bool) -> None:
        self._config, self._rows = config, rows
        self._checksums: list[Any] = []
        is_synthetic = config.data.dataset_type == "synthetic"
        self._sequences = self._random_sequences(is_training) if is_synthetic else self._text_sequences(is_training)

    def _random_sequences(self, is_training: bool) -> grain.MapDataset:
        config = self._config
        eval_batches = max(config.evaluation.eval_steps, _SYNTHETIC_EVAL_BATCHES)

        def draw(index: int) -> np.ndarray:
            generator = np.random.default_rng([config.data.data_shuffle_seed, is_training, index])
            return generator.integers(config.model.vocab_size, size=config.batch.max_target_length + 1, dtype=np.int32)

        return grain.MapDataset.range(_ENDLESS if is_training else eval_batches * self._rows).map(draw)

    def _text_sequences(self, is_training: bool) -> grain.MapDataset:
        data, tokenizer = self._config.data, ByteTokenizer()
        for key, supported in _SUPPORTED.items():
            if getattr(data, key) not in supported:
                advice = " or ".join(filter(None, supported)) or "the byte tokenizer"
                raise InputError(f"Training with {key}={getattr(data, key)} is not supported yet. Use {advice}.")
        if tokenizer.vocab_size > self._config.model.vocab_size:
            raise InputError(
                f"The {data.tokenizer_type} tokenizer has {tokenizer.vocab_size} ids, "
                f"more than vocab_size={self._config.model.vocab_size}."
            )
        corpus = open_corpus(data, is_training, _ROWS_IN_A_PASSAGE * self._config.batch.max_target_length)
        self._checksums = corpus.checksums
        passages = grain.MapDataset.source(corpus)
        if not is_training:
            passages = passages.shuffle(seed=0)  # So that a few eval_steps sample the whole set.
        else:
            if data.enable_data_shuffling:
                passages = passages.shuffle(seed=data.data_shuffle_seed)
            passages = passages.repeat(None if data.dataset_type == "builtin" else data.num_epoch)
            if len(passages) < 4 * self._rows:
                logger.warning(
                    "The data is only %d passages for %d rows, so much of each batch will be padding. "
                    "Use a smaller batch, or raise num_epoch.",
                    len(passages),
                    self._rows,
                )
        return passages.map(
            functools.partial(tokenize, tokenizer=tokenizer, add_bos=data.add_bos, add_eos=data.add_eos)
        )

    def describe(self) -> str:
        data = self._config.data
        if data.dataset_type == "synthetic":
            return "synthetic, uniformly random tokens"
        source = "Python's standard library" if data.dataset_type == "builtin" else data.grain_train_files
        files = "1 file" if len(self._checksums) == 1 else f"{len(self._checksums):,} files"
        return f"{source} ({files}), {data.tokenizer_type} tokenizer"

    def batches(self, position: dict[str, Any] | None = None, own_rows: Sequence[int] | None = None) -> Any:
        """An iterator over these rows of each batch, from a saved position. It reads ahead until it is closed."""
        rows = range(self._rows) if own_rows is None else own_rows
        length, packing = self._config.batch.max_target_length, self._config.data.packing
        packed = PackedBatches(self._sequences, self._rows, length, packing, rows)
        if position is not None and self._can_resume(position):
            packed.set_state(position["streams"])
        return grain.experimental.ThreadPrefetchDatasetIterator(packed, _PREFETCHED_BATCHES)

    def position(self, streams: dict[str, Any]) -> dict[str, Any]:
        """What a checkpoint stores, given the iterator's `get_state()`."""
        settings = self._config.to_dict()
        return {"streams": streams, "settings": {key: settings[key] for key in _ORDER_KEYS}, "files": self._checksums}

    def _can_resume(self, position: dict[str, Any]) -> bool:
        settings = self._config.to_dict()
        differences = [
            f"{key} was {saved} and is {settings[key]}"
            for key, saved in position["settings"].items()
            if saved != settings[key]
        ]
        if not differences and position["files"] != self._checksums:
            if self._config.data.dataset_type == "builtin":
                logger.warning("Python's standard library has changed since the checkpoint: the data starts afresh.")
                return False
            differences = _file_differences(position["files"], self._checksums)
        if differences:
            raise InputError(
                f"Cannot resume on other data: {'; '.join(differences)}. "
                "To go on from these weights, start a new run_name with load_parameters_path."
            )
        return True


def _file_differences(saved: list[Any], present: list[Any]) -> list[str]:
    before, now = dict(saved), dict(present)
    differences = [f"{name} is gone" for name in before if name not in now]
    differences += [f"{name} is new" for name in now if name not in before]
    differences += [f"{name} has changed" for name in now if before.get(name, now[name]) != now[name]]
    if len(differences) > 5:
        differences[5:] = [f"and {len(differences) - 5} more"]
    return differences or ["the training files have changed"]
