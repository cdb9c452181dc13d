"""The formats of data files, known without importing any of them."""

from typing import NamedTuple


class FileType(NamedTuple):
    """A format of data files, with its reader and the extensions that imply it."""

    reader: str  # It names what makes a DataFile in data/formats, from a path, a Field and the DataSettings.
    extensions: tuple[str, ...]


FILE_TYPES = {
    "text": FileType("text:TextFile", (".txt", ".text", ".md", ".markdown")),
    "jsonl": FileType("json_files:JsonFile", (".jsonl", ".ndjson", ".json")),
    "csv": FileType("csv_files:CsvFile", (".csv", ".tsv")),
    "parquet": FileType("arrow_tables:ParquetFile", (".parquet",)),
    "arrow": FileType("arrow_tables:ArrowFile", (".arrow",)),
    "arrayrecord": FileType("array_record:ArrayRecordFile", (".array_record", ".arrayrecord")),
    "npy": FileType("token_arrays:NumpyFile", (".npy",)),
    "mmap": FileType("token_arrays:binary_file", (".bin",)),
}
