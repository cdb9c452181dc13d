"""The formats of data files, known without importing any of them."""

from typing import NamedTuple


class FileType(NamedTuple):
    reader: str  # In data/formats: a class of Documents, made from a path, a Field and the folder of indexes.
    extensions: tuple[str, ...]


FILE_TYPES = {
    "text": FileType("text:TextFile", (".txt", ".text")),
    "jsonl": FileType("json_lines:JsonLinesFile", (".jsonl", ".ndjson", ".json")),
    "parquet": FileType("json_lines:ParquetFile", (".parquet",)),
    "arrayrecord": FileType("array_record:ArrayRecordFile", (".array_record", ".arrayrecord")),
    "npy": FileType("token_arrays:NumpyFile", (".npy",)),
    "mmap": FileType("token_arrays:MegatronFile", (".bin",)),
}
