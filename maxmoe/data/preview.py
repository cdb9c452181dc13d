"""`show_data`: prints the first rows of the training data as text, with the trained tokens marked."""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from contextlib import closing

import numpy as np

from maxmoe.config.groups.data import DataSettings
from maxmoe.data.batch import Batch
from maxmoe.data.dataset import Dataset
from maxmoe.data.encoding.prompts import Prompt
from maxmoe.data.prompt_dataset import PromptDataset
from maxmoe.data.tokenization.tokenizers import Tokenizer

_OPEN = "\u27e6"
_CLOSE = "\u27e7"
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # The data must not steer the terminal.


def show_data(settings: DataSettings, opened: Callable[[Prompt], Prompt] | None = None) -> None:
    """Prints the first `show_data` rows or prompts. It needs no devices, as rows do not depend on the batch size.

    `opened` gives a prompt as an episode starts with it.
    """
    kind = settings.record_kind()
    if settings.trains_on_rollouts:
        return _show_prompts(settings, opened or (lambda prompt: prompt))
    dataset = Dataset(settings, rows=1, is_training=True)
    # Stored ids are seldom bytes, so without a tokenizer they are shown as numbers.
    has_text = dataset.tokenizes or settings.tokenizer.tokenizer_type not in ("byte", "")
    spell = _speller(dataset.encoder.tokenizer) if has_text else lambda ids: f" {' '.join(map(str, ids))} "
    print(f"Each document starts on a new line, and the trained tokens stand between {_OPEN} and {_CLOSE}.")
    with closing(dataset.batches()) as batches:
        for number, batch in enumerate(itertools.islice(batches, settings.data.show_data), 1):
            counts = dataset.tokens_by_part(batches.get_state()) or []
            names = " and ".join(part.name for part, count in zip(dataset.parts, counts, strict=False) if count)
            tokens = f"{sum(counts):,} of {settings.batch.max_target_length:,} tokens, {batch.in_loss.sum():,} trained"
            print(f"\n---- Row {number}: {tokens}, from {names or 'random ids'}")
            print("\n".join(_segments(batch, spell, kind == "pairs")), flush=True)


def _show_prompts(settings: DataSettings, opened: Callable[[Prompt], Prompt]) -> None:
    dataset = PromptDataset(settings, rows=1, is_training=True)
    spell = _speller(dataset.encoder.tokenizer)
    for number, ((stored,), _) in enumerate(itertools.islice(dataset.prompts(None, 1), settings.data.show_data), 1):
        prompt = opened(stored)
        print(f"\n---- Prompt {number}: {len(prompt.ids):,} tokens, with the columns {json.dumps(prompt.columns)}")
        print(_printable(spell(prompt.ids.tolist())), flush=True)


def _printable(text: str) -> str:
    return _CONTROL_CHARACTER.sub(lambda found: ascii(found[0])[1:-1], text)


def _segments(batch: Batch, spell: Callable[[list[int]], str], has_pairs: bool) -> Iterator[str]:
    """Yields the text of each segment of a row, with its trained runs in brackets."""
    for segment in range(1, batch.segment_ids.max() + 1):
        inside = batch.segment_ids == segment
        # The first id of a segment is only read. Each of the others is a target.
        ids = np.append(batch.inputs[inside][0], batch.targets[inside])
        is_trained = np.append(False, batch.in_loss[inside])
        if has_pairs and segment % 2:  # A chosen side's last target is only the start of the rejected one.
            ids = ids[:-1]
            is_trained = is_trained[:-1]
        runs = np.split(ids, np.flatnonzero(np.diff(is_trained)) + 1)
        texts = (_printable(spell(run.tolist())) for run in runs)
        yield "".join(f"{_OPEN}{text}{_CLOSE}" if number % 2 else text for number, text in enumerate(texts))


def _speller(tokenizer: Tokenizer) -> Callable[[list[int]], str]:
    """Returns a function that decodes ids, and spells out the special tokens among them."""
    markers = {number: token for token, number in tokenizer.added_tokens.items()}

    def spell(ids: list[int]) -> str:
        runs = itertools.groupby(ids, markers.__contains__)
        return "".join(
            "".join(map(markers.__getitem__, run)) if are_markers else tokenizer.decode(list(run))
            for are_markers, run in runs
        )

    return spell
