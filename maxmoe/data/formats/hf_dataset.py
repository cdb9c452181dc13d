"""A data set of the `datasets` library, which keeps its own copy as Arrow files."""

from collections.abc import Iterator
from typing import Any

from maxmoe.config import Config
from maxmoe.data import files
from maxmoe.data.documents import Field
from maxmoe.data.formats.records import Records
from maxmoe.errors import InputError, first_line, require

_RECORDS_AT_ONCE = 1024


class HfDataset(Records):
    def __init__(self, config: Config, is_training: bool, field: Field, directory: str) -> None:
        require("datasets", "dataset_type=hf", extra="hf")
        import datasets

        data = config.data
        key = "hf_eval_files" if data.hf_eval_files and not is_training else "hf_train_files"
        if not data.hf_path:
            raise InputError("dataset_type=hf needs hf_path: a data set's name or folder, or a loader such as json.")
        split = data.train_split if is_training else data.hf_eval_split or "train"
        whole_split = (data.train_split if key == "hf_train_files" else split).partition("[")[0]  # As in train[:90%].
        named = {whole_split: files.find_files(key, getattr(data, key))} if getattr(data, key) else None
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # Otherwise even local files are reported over the network.
        datasets.disable_progress_bars()
        try:
            options = {"data_dir": data.hf_data_dir or None, "token": config.hub.hf_access_token or None}
            loaded = datasets.load_dataset(data.hf_path, data.hf_name or None, data_files=named, split=split, **options)
            field.check_present(loaded.column_names)
        except Exception as error:  # Each of its loaders raises its own kinds.
            where = getattr(data, key) or data.hf_path
            raise InputError(f"Cannot load {where} through datasets: {first_line(error.__cause__ or error)}") from None
        self._records = loaded.select_columns(field.columns_of(loaded.column_names))
        self._has_structs = "Json" not in str(self._records.features)  # Otherwise each record has only its own fields.
        # Sets that differ in anything need an index each, and training and evaluation often share path and split.
        name = f"/{data.hf_path}/{loaded._fingerprint}/{split}"
        super().__init__(name, field, directory, [loaded.data.nbytes, loaded._fingerprint])

    def walk(self, copy: Any) -> Iterator[tuple[int, Any]]:
        for first in range(0, len(self._records), _RECORDS_AT_ONCE):
            yield from ((0, record) for record in self.stored(first, first + _RECORDS_AT_ONCE))

    def stored(self, first: int, end: int) -> list[Any]:
        columns = self._records[first:end]
        records = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        return list(map(self.field.of_arrow, records)) if self._has_structs else records
