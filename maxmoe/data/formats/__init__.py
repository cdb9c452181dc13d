"""The file formats. Each is a class of Documents, made from a path, a Field and the folder of indexes."""

from collections.abc import Callable

from maxmoe.data.documents import Documents, Field
from maxmoe.data.formats.array_record import ArrayRecordFile
from maxmoe.data.formats.json_lines import JsonLinesFile, ParquetFile
from maxmoe.data.formats.text import TextFile
from maxmoe.data.formats.token_arrays import MegatronFile, NumpyFile

# For each grain_file_type, its class and extensions.
FORMATS: dict[str, tuple[Callable[[str, Field, str], Documents], tuple[str, ...]]] = {
    "text": (TextFile, (".txt", ".text")),
    "jsonl": (JsonLinesFile, (".jsonl", ".ndjson", ".json")),
    "parquet": (ParquetFile, (".parquet",)),
    "arrayrecord": (ArrayRecordFile, (".array_record", ".arrayrecord")),
    "npy": (NumpyFile, (".npy",)),
    "mmap": (MegatronFile, (".bin",)),
}
