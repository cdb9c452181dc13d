"""Parquet, and the Arrow files that `datasets` writes with save_to_disk."""

import json
from collections.abc import Iterator
from typing import Any

from maxmoe.data.formats.base import RecordFile
from maxmoe.data.sources import files
from maxmoe.io.errors import InputError, first_line, require

_ROWS_AT_ONCE = 256


class _TableFile(RecordFile):
    """A file that pyarrow reads as batches of rows."""

    unit = "row"

    def batches(self, file: Any) -> Iterator[Any]:
        """Yields Arrow's record batches, with the wanted columns alone."""
        raise NotImplementedError

    def stored(self, advance: files.Advance) -> Iterator[tuple[int, Any]]:
        require("pyarrow", self.path, extra="data")
        import pyarrow

        number = 1
        try:
            for batch in self.batches(files.open_file(self.path, advance)):
                for start in range(0, len(batch), _ROWS_AT_ONCE):
                    for record in batch.slice(start, _ROWS_AT_ONCE).to_pylist():
                        yield number, {field.name: _with_json(record[field.name], field.type) for field in batch.schema}
                        number += 1
        except InputError:
            raise
        except (ValueError, OSError, pyarrow.ArrowException) as error:  # The file beneath has dealt with failed reads.
            raise InputError(f"{self.path}: {first_line(error).rstrip('.')}.") from None

    def parsed(self, stored: dict[str, Any]) -> Any:
        try:
            return plain_record(stored)
        except UnicodeDecodeError:
            raise ValueError("not UTF-8 text") from None


class ParquetFile(_TableFile):
    """A Parquet file, of which only the wanted columns are read."""

    def batches(self, file: Any) -> Iterator[Any]:
        import pyarrow.parquet

        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        columns = self.field.columns_of(table.schema_arrow.names)
        return table.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False)


class ArrowFile(_TableFile):
    """An Arrow IPC file or stream."""

    def batches(self, file: Any) -> Iterator[Any]:
        import pyarrow.ipc

        if file.peek(6).startswith(b"ARROW1"):
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pyarrow.ipc.open_stream(file)
        columns = self.field.columns_of(reader.schema.names)
        return (batch.select(columns) for batch in batches)


def _with_json(value: Any, kind: Any) -> Any:
    """Parses the values of Arrow's JSON type, in which `datasets` keeps objects whose fields differ by row."""
    if value is None or "json" not in str(kind):
        return value
    if isinstance(value, list):
        return [_with_json(item, kind.value_type) for item in value]
    if isinstance(value, dict):
        return {name: _with_json(item, kind.field(name).type) for name, item in value.items()}
    return json.loads(value)


def plain_record(record: dict[str, Any]) -> dict[str, Any]:
    """Returns a row of Arrow's as the record that JSON would give."""
    return {name: _plain(value) for name, value in record.items()}


def _plain(value: Any) -> Any:
    """Drops the null fields that Arrow adds to give all objects one schema, and decodes text stored as bytes."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if item is not None or key == "content"}
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return [_plain(item) for item in value]
    return value.decode() if isinstance(value, bytes) else value
