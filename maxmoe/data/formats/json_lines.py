"""JSON Lines, plain or compressed, and Parquet, whose one column is unpacked into JSON Lines."""

import codecs
import json
from collections.abc import Iterator
from typing import Any

from maxmoe.data import files
from maxmoe.data.documents import MAX_RECORD_BYTES, Field
from maxmoe.data.formats.records import Records
from maxmoe.data.formats.text import open_text
from maxmoe.errors import InputError, first_line, require

_decode = json.JSONDecoder().decode


class JsonLinesFile(Records):
    unit = "line"

    def __init__(self, path: str, field: Field, directory: str) -> None:
        unpacks = self.needs_unpacking(path)
        super().__init__(path, field, directory, files.stamp(path), unpacks)
        self._readable = self.index.unpacked if unpacks else path

    def needs_unpacking(self, path: str) -> bool:
        return bool(files.compression(path))

    def lines(self) -> Iterator[bytes]:
        stream, mark = open_text(self.path)
        with stream:
            yield mark + stream.readline(MAX_RECORD_BYTES + 3)
            while line := stream.readline(MAX_RECORD_BYTES + 3):
                yield line

    def walk(self, copy: Any) -> Iterator[tuple[int, Any]]:
        end = 0
        for line in self.lines():
            end += len(line)
            yield end, None if _is_blank(line) else line
            if copy:
                copy.write(line)

    def stored(self, first: int, end: int) -> list[Any]:
        marks = self.index.table[1]
        content = files.read_exactly(self._readable, int(marks[first - 1]) if first else 0, int(marks[end - 1]))
        return [line for line in content.split(b"\n") if not _is_blank(line)]

    def content(self, stored: bytes) -> Any:
        if len(stored) > MAX_RECORD_BYTES + 2:
            raise ValueError("a record is larger than 256 MiB")
        try:
            record = _decode(stored.removeprefix(codecs.BOM_UTF8).decode())
        except UnicodeDecodeError:
            raise ValueError("not UTF-8 text. Save the file as UTF-8") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"not a JSON record on one line: {getattr(error, 'msg', error)}") from None
        return self.field.of_record(record)


def _is_blank(line: bytes) -> bool:
    """Files that were joined have a byte order mark wherever one of them began."""
    return not line.startswith(b"{") and not line.removeprefix(codecs.BOM_UTF8).strip()


class ParquetFile(JsonLinesFile):
    unit = "row"

    def needs_unpacking(self, path: str) -> bool:
        return True  # A row group can be the whole file.

    def lines(self) -> Iterator[bytes]:
        require("pyarrow", self.path, extra="data")
        import pyarrow.parquet

        with files.open_file(self.path) as file:
            try:
                table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                self.field.check_present(table.schema_arrow.names)
                columns = self.field.columns_of(table.schema_arrow.names)
                for batch in table.iter_batches(256, columns=columns, use_threads=False):
                    for record in batch.to_pylist():
                        line = json.dumps(self.field.of_arrow(record), ensure_ascii=False, default=_as_text)
                        yield line.encode(errors="surrogateescape") + b"\n"
            except (ValueError, OSError, pyarrow.ArrowException) as error:
                raise InputError(f"{self.path}: {first_line(error).rstrip('.')}.") from None


def _as_text(value: Any) -> Any:
    """Some writers store text as plain bytes."""
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else [repr(value)]
