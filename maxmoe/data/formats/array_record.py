"""ArrayRecord files of tf.train.Example records, read without TensorFlow."""

import errno
import functools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from array_record.python.array_record_module import ArrayRecordReader
from google.protobuf.message import DecodeError

from maxmoe.data.formats import example_pb2
from maxmoe.data.formats.base import RecordFile
from maxmoe.data.sources import files
from maxmoe.io import paths
from maxmoe.io.errors import InputError, first_line
from maxmoe.io.faults import attempt

_RECORDS_AT_ONCE = 1024


class ArrayRecordFile(RecordFile):
    """An ArrayRecord file of `tf.train.Example` records."""

    def stored(self, advance: files.Advance) -> Iterator[tuple[int, Any]]:
        if not paths.is_remote(self.path):
            yield from self._records(self.path, advance)
            return
        # The library would reach a bucket with a client of its own, whose faults we could not judge.
        with tempfile.TemporaryDirectory(prefix="maxmoe-") as folder:
            copy = os.path.join(folder, self.name)
            paths.write_with(copy, lambda file: shutil.copyfileobj(files.open_file(self.path, advance), file))
            yield from self._records(copy, lambda _: None)

    def _records(self, local: str, advance: files.Advance) -> Iterator[tuple[int, Any]]:
        @functools.cache
        def reader() -> Any:
            opened = ArrayRecordReader(local, "readahead_buffer_size:0,max_parallelism:0")
            if not opened.ok():
                opened.close()  # This raises the reason.
            return opened

        def call(method: Callable[..., Any], *arguments: int) -> Any:
            try:
                return method(reader(), *arguments)
            except (RuntimeError, IndexError) as error:
                reader.cache_clear()  # A reader that has failed stays so.
                damage = InputError(f"{self.path} is not a whole ArrayRecord file: {first_line(error)}.")
                raise _failed_read(str(error)) or damage from None

        def ask(method: Callable[..., Any], *arguments: int) -> Any:
            return attempt(f"read {self.path}", lambda: call(method, *arguments))

        count = ask(ArrayRecordReader.num_records)
        for first in range(0, count, _RECORDS_AT_ONCE):
            end = min(first + _RECORDS_AT_ONCE, count)
            yield from enumerate(ask(ArrayRecordReader.read, first, end), first + 1)
            advance(self.stamp.size * (end - first) // count)

    def parsed(self, stored: bytes) -> Any:
        try:
            features = example_pb2.Example.FromString(stored).features.feature  # type: ignore[attr-defined]
            return {name: _value(features[name]) for name in self.field.columns_of(sorted(features))}
        except DecodeError:
            raise ValueError("not a tf.train.Example") from None
        except UnicodeDecodeError:
            raise ValueError("not UTF-8 text") from None


def _failed_read(message: str) -> OSError | None:
    """Recovers a failed system call from the library's text, such as "pread() failed: Input/output error; ..."."""
    reason = message.partition("() failed: ")[2].partition(";")[0]
    return next((OSError(number, reason) for number in errno.errorcode if os.strerror(number) == reason), None)


def _value(feature: Any) -> Any:
    if len(feature.bytes_list.value) == 1:
        return feature.bytes_list.value[0].decode()
    return [*feature.int64_list.value, *feature.float_list.value, *feature.bytes_list.value]
