"""ArrayRecord files of tf.train.Example records, without TensorFlow."""

import functools
import json
import threading
from collections.abc import Iterator
from typing import Any

from maxmoe.data import files
from maxmoe.data.documents import Field
from maxmoe.data.formats.records import Records
from maxmoe.errors import InputError, first_line

_RECORDS_AT_ONCE = 1024
# Each message's fields, as name, type and whether it repeats. They are numbered from 1.
_SCHEMA = {
    "Bytes": [("value", "bytes", True)],
    "Floats": [("value", "float", True)],
    "Integers": [("value", "int64", True)],
    "Feature": [("bytes", "Bytes", False), ("floats", "Floats", False), ("integers", "Integers", False)],
    "Entry": [("key", "string", False), ("value", "Feature", False)],
    "Features": [("entries", "Entry", True)],
    "Example": [("features", "Features", False)],
}


@functools.cache
def _example_class() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="example", syntax="proto3")
    kinds = descriptor_pb2.FieldDescriptorProto
    for message, fields in _SCHEMA.items():
        added = file.message_type.add(name=message).field
        for number, (name, kind, repeats) in enumerate(fields, 1):
            typed = (
                {"type_name": kind, "type": kinds.TYPE_MESSAGE} if kind in _SCHEMA else {"type": f"TYPE_{kind.upper()}"}
            )
            added.add(
                name=name, number=number, label=kinds.LABEL_REPEATED if repeats else kinds.LABEL_OPTIONAL, **typed
            )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


@functools.lru_cache(maxsize=64)  # Each holds a file open.
def _reader(file: "ArrayRecordFile") -> tuple[Any, threading.Lock]:
    from array_record.python.array_record_module import ArrayRecordReader

    reader = ArrayRecordReader(file.path, "readahead_buffer_size:0,max_parallelism:0")
    if not reader.ok():
        raise InputError(f"{file.path} is not a whole ArrayRecord file.")
    return reader, threading.Lock()


class ArrayRecordFile(Records):
    def __init__(self, path: str, field: Field, directory: str) -> None:
        super().__init__(path, field, directory, files.stamp(path))

    def walk(self, copy: Any) -> Iterator[tuple[int, Any]]:
        count = _reader(self)[0].num_records()
        for first in range(0, count, _RECORDS_AT_ONCE):
            yield from ((0, stored) for stored in self.stored(first, min(first + _RECORDS_AT_ONCE, count)))

    def stored(self, first: int, end: int) -> list[Any]:
        reader, lock = _reader(self)
        try:
            with lock:
                return reader.read(first, end)
        except (RuntimeError, IndexError) as error:
            raise InputError(f"{self.path}, records {first + 1} to {end}: {first_line(error)}.") from None

    def content(self, stored: bytes) -> Any:
        from google.protobuf.message import DecodeError

        try:
            features = {entry.key: entry.value for entry in _example_class().FromString(stored).features.entries}
        except DecodeError:
            raise ValueError("not a tf.train.Example") from None
        self.field.check_present(features)
        feature = features[self.field.column]
        if len(feature.bytes.value) != 1:
            return self.field.checked([*feature.integers.value, *feature.floats.value, *feature.bytes.value])
        try:
            text = feature.bytes.value[0].decode()
        except UnicodeDecodeError:
            raise ValueError("not UTF-8 text") from None
        if self.field.kind != "messages":
            return self.field.checked(text)
        tools = b"".join(features["tools"].bytes.value).decode() if "tools" in features else None
        return self.field.of_record({self.field.column: json.loads(text), "tools": tools})
