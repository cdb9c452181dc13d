"""A data set of the `datasets` library, which keeps its own copy as Arrow files."""

import glob
import os
from collections.abc import Callable, Iterator
from typing import Any

from maxmoe.config.groups.data import DataSettings
from maxmoe.config.origins import Origin
from maxmoe.data.formats.arrow_tables import plain_record
from maxmoe.data.formats.base import RecordFile
from maxmoe.data.records.documents import Field
from maxmoe.data.sources import files
from maxmoe.io import paths
from maxmoe.io.errors import InputError, RunError, first_line, require
from maxmoe.io.faults import Fault, attempt, classify, describe

_RECORDS_AT_ONCE = 1024


class HfDataset(RecordFile):
    """One split of a data set that the `datasets` library loads."""

    def __init__(self, settings: DataSettings, field: Field, find_files: Callable[[str, str], list[str]]) -> None:
        """Loads the split. `find_files` takes a key and its pattern."""
        require("datasets", "dataset_type=hf", extra="hf")
        data = settings.data
        is_training = field.split == "train"
        if not data.hf_path:
            raise InputError("dataset_type=hf needs hf_path: a data set's name or folder, or a loader such as json.")
        key = "hf_eval_files" if data.hf_eval_files and not is_training else "hf_train_files"
        split = data.train_split if is_training else data.hf_eval_split or "train"
        whole_split = (data.train_split if key == "hf_train_files" else split).partition("[")[0]  # As in train[:90%].
        # The library takes each name for a pattern again.
        named = (
            {whole_split: list(map(glob.escape, find_files(key, getattr(data, key))))} if getattr(data, key) else None
        )
        where = getattr(data, key) or data.hf_path

        def load() -> Any:
            try:
                whole = _load(settings, named, split)
                if not is_training and _overlaps_training(settings, named, split):
                    raise InputError(
                        f"hf_eval_split={split} has records of train_split={data.train_split}, so it is not held out. "
                        "Name another split, or slices such as train[:95%] and train[95%:]."
                    )
                return whole, whole.select_columns(field.columns_of(whole.column_names))
            except (InputError, RunError):
                raise
            except Exception as error:  # Each of its loaders raises its own kinds.
                reason = first_line(error.__cause__ or error)
                raise _transient_error(error) or InputError(f"Cannot load {where} through datasets: {reason}") from None

        loaded, self._records = attempt(f"load {where} through datasets", load)
        # The fingerprint tells apart sets that share a path and a split, as training and evaluation often do.
        self._fingerprint = loaded._fingerprint
        self._size = loaded.data.nbytes
        super().__init__(f"{data.hf_path}/{split}", field, settings)

    def current_stamp(self) -> files.Stamp:
        return files.Stamp(self._size, self._fingerprint)

    @property
    def identity(self) -> list[Any]:
        return [type(self).__name__, self.path, self._fingerprint]

    def stored(self, advance: files.Advance) -> Iterator[tuple[int, Any]]:
        count = len(self._records)
        for first in range(0, count, _RECORDS_AT_ONCE):
            columns = self._records[first : first + _RECORDS_AT_ONCE]
            rows = list(zip(*columns.values(), strict=True))
            yield from enumerate((dict(zip(columns, row, strict=True)) for row in rows), first + 1)
            advance(self._size * len(rows) // count)

    def parsed(self, stored: dict[str, Any]) -> Any:
        # In a column of the type Json each record has only its own fields, so a null there is the user's.
        has_structs = self.field.kind not in ("text", "ids") and "Json" not in str(self._records.features)
        return plain_record(stored) if has_structs else stored


def _transient_error(error: BaseException | None) -> ConnectionError | None:
    """Finds a transient error behind one of the library's, which reports a failed request as a missing file."""
    if "OfflineModeIsEnabled" in str(error):  # No request was made, and a restart would make none either.
        return None
    while error is not None and classify(error) is not Fault.PASSING:
        error = error.__context__
    return ConnectionError(describe(error)) if error else None


def _load(settings: DataSettings, named: dict[str, list[str]] | None, split: str) -> Any:
    import datasets

    data = settings.data
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # Otherwise even local files are reported over the network.
    datasets.disable_progress_bars()
    folder = os.path.expanduser(data.hf_path)
    if not named and any(paths.exists(f"{folder}/{name}") for name in ("state.json", "dataset_dict.json")):
        return _split_of(datasets.load_from_disk(folder), split)
    options = {"data_dir": data.hf_data_dir or None, "token": settings.hub.hf_access_token or None}
    return datasets.load_dataset(data.hf_path, data.hf_name or None, data_files=named, split=split, **options)


def _overlaps_training(settings: DataSettings, named: dict[str, list[str]] | None, split: str) -> bool:
    """Says whether an evaluation split shares a record with the split that the same settings train on."""
    data = settings.data
    is_trained_on = (
        settings.evaluation.eval_interval > 0
        or data.hf_train_files
        or settings.origin("train_split") is not Origin.DEFAULT
    )
    if data.hf_eval_files or not is_trained_on:
        return False
    import datasets

    names = [{piece.partition("[")[0].strip() for piece in x.split("+")} for x in (split, data.train_split)]
    if not names[0] & names[1]:
        return False
    lengths = {name: len(_load(settings, named, name)) for name in names[0] | names[1]}
    held_out, trained = (datasets.ReadInstruction.from_spec(x).to_absolute(lengths) for x in (split, data.train_split))
    return any(
        a.splitname == b.splitname and max(a.from_, b.from_) < min(a.to, b.to) for a in held_out for b in trained
    )


def _split_of(saved: Any, split: str) -> Any:
    """Takes a split, or a slice such as train[:90%], from what save_to_disk wrote."""
    import datasets

    splits = saved if isinstance(saved, dict) else {"train": saved}
    lengths = {name: len(records) for name, records in splits.items()}
    slices = datasets.ReadInstruction.from_spec(split).to_absolute(lengths)
    return datasets.concatenate_datasets([splits[x.splitname].select(range(x.from_, x.to)) for x in slices])
