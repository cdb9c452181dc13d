"""The interfaces of file formats. A file is read once, from its start to its end, while it is indexed."""

import codecs
import io
import os
from collections.abc import Collection, Iterator
from typing import Any

from maxmoe.config.groups.data import DataSettings, RecordKind
from maxmoe.data.records.documents import Field
from maxmoe.data.sources import files
from maxmoe.io import paths
from maxmoe.io.errors import InputError

# The setting that asks for each kind of record.
_KEY_OF_KIND: dict[RecordKind, str] = {
    "text": "tokenize_{split}_data=true",
    "ids": "tokenize_{split}_data=false",
    "messages": "use_sft=true",
    "pairs": "use_dpo=true",
    "prompts": "use_grpo=true",
}


class DataFile:
    """One file of a data set, and the field that is taken from it."""

    holds = "records"  # This is what an error says that such a file holds.
    kinds: Collection[str] = tuple(_KEY_OF_KIND)  # These are the kinds of record that it can give.

    def __init__(self, path: str, field: Field, settings: DataSettings) -> None:
        if field.kind not in self.kinds:
            key = _KEY_OF_KIND[field.kind].format(split=field.split)
            raise InputError(f"{path} holds {self.holds}, and {key} needs records with {field.kind}.")
        self.path = path
        self.name = os.path.basename(path)
        self.field = field
        self.stamp = self.current_stamp()

    def current_stamp(self) -> files.Stamp:
        return files.stamp(self.path)

    @property
    def identity(self) -> list[Any]:
        """The facts that, together with the stamp, decide what is read from the file."""
        return [type(self).__name__, os.fspath(paths.as_path(self.path))]


class RecordFile(DataFile):
    """A file that holds one document in each record."""

    unit = "record"  # This is what its errors count.

    def stored(self, advance: files.Advance) -> Iterator[tuple[int, Any]]:
        """Yields each record as it is stored, after its number."""
        raise NotImplementedError

    def parsed(self, stored: Any) -> Any:
        """Returns a record's columns by name. It raises ValueError with a reason, which is about this record alone."""
        return stored


def open_text(path: str, advance: files.Advance) -> io.BufferedReader:
    """Opens the unpacked file, after its byte order mark."""
    stream = files.open_unpacked(path, advance)
    start = stream.peek(3)[:3]
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or 0 in start[:2]:
        raise InputError(f"{path}, line 1: this looks like UTF-16, not UTF-8. Save the file as UTF-8.")
    stream.read(len(start) if start == codecs.BOM_UTF8 else 0)
    return stream


def decoded(path: str, stream: io.BufferedReader, block_bytes: int = 1 << 20) -> Iterator[str]:
    """Yields the text in blocks, with each CRLF as one line feed."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    line = 1
    while True:
        block = stream.read(block_bytes)
        if block.endswith(b"\r") and stream.peek(1).startswith(b"\n"):
            block += stream.read(1)
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].count(b"\n")
            raise InputError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None
        if not block:
            return
        line += block.count(b"\n")
        yield text.replace("\r\n", "\n")
