import itertools
import json
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np

import maxmoe
from maxmoe.data.dataset import Dataset

BOS, EOS = 256, 257
TEXT = "".join(f"line {i}: {'é€' * (i % 7)}\n{'' if i % 5 else chr(10)}" for i in range(60)) + "ü" * 300


def dataset(files, rows=3, is_training=True, **keys):
    named = {"grain_train_files": files} if is_training else {"grain_eval_files": files, "eval_interval": 1}
    keys = {"dataset_type": "grain"} | named | keys
    return Dataset(maxmoe.load_config(**{"max_target_length": 8} | keys), rows, is_training)


def read(source, count=None, **options):
    with closing(source.batches(**options)) as batches:
        return list(itertools.islice(batches, count))


def write(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return str(name)


def records(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


def predictions(batches):
    return Counter(
        (int(a), int(b))
        for batch in batches
        for a, b in zip(batch.inputs[batch.in_loss], batch.targets[batch.in_loss], strict=True)
    )


def pairs(documents):
    return Counter(pair for text in documents for pair in itertools.pairwise([BOS, *text.encode(), EOS]))


def lines(values):
    return "".join(json.dumps(value) + "\n" for value in values)


def read_and_save(source, count, position=None, **options):
    """Gives some batches, and the position after them as a checkpoint would give it back."""
    with closing(source.batches(position, **options)) as batches:
        given = list(itertools.islice(batches, count))
        return given, json.loads(json.dumps(source.position(batches.get_state())))


def targets(batches):
    """Gives every target in the order of the rows, context included."""
    return [x for batch in batches for x in batch.targets[batch.segment_ids != 0].tolist()]


def fill(batches):
    return float(np.mean([batch.segment_ids != 0 for batch in batches]))
