"""JSON Lines, and files that hold one JSON array of records."""

import codecs
import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json

from maxmoe.data.formats.base import RecordFile, decoded, open_text
from maxmoe.data.records.documents import MAX_RECORD_BYTES
from maxmoe.data.sources import files
from maxmoe.io.errors import InputError

_DECODER = json.JSONDecoder()
_ARRAY_OF_RECORDS = re.compile(rb"\s*\[\s*[{\]]")
_SEPARATORS = re.compile(r"[\s,]*")


class JsonFile(RecordFile):
    """A JSON Lines file, or one JSON array of records."""

    unit = "line"

    def stored(self, advance: files.Advance) -> Iterator[tuple[int, Any]]:
        stream = open_text(self.path, advance)
        if _ARRAY_OF_RECORDS.match(stream.peek(1 << 12)):
            self.unit = "record"
            return self._elements(stream)
        return self._lines(stream)

    def _lines(self, stream: io.BufferedReader) -> Iterator[tuple[int, bytes]]:
        for number in itertools.count(1):
            if not (line := stream.readline(MAX_RECORD_BYTES + 3)):
                return
            if len(line) > MAX_RECORD_BYTES + 2:
                raise InputError(f"{self.path}, line {number}: a record is larger than 256 MiB.")
            # Files that were joined have a byte order mark wherever one of them began.
            if line.startswith(b"{") or (line := line.removeprefix(codecs.BOM_UTF8)).strip():
                yield number, line

    def _elements(self, stream: io.BufferedReader) -> Iterator[tuple[int, Any]]:
        """Yields the records of an array. The file may be gigabytes long, so only the text around one is kept."""
        blocks = decoded(self.path, stream)
        text = next(blocks).lstrip().removeprefix("[")
        place = 0
        number = 1
        while True:
            place = _SEPARATORS.match(text, place).end()  # type: ignore[union-attr]
            if text.startswith("]", place):
                break
            try:
                record, place = _DECODER.raw_decode(text, place)
            except (ValueError, RecursionError) as error:
                # The record may only be incomplete so far. Doubling the text keeps the tries few.
                text = text[place:]
                place = 0
                more = "".join(itertools.islice(blocks, 1 + (len(text) >> 20)))
                if not more or len(text) > MAX_RECORD_BYTES:
                    reason = getattr(error, "msg", error)
                    raise InputError(f"{self.path}, record {number}: not JSON, or cut short: {reason}.") from None
                text += more
                continue
            yield number, record
            number += 1
        if any(rest.strip() for rest in itertools.chain([text[place + 1 :]], blocks)):
            raise InputError(f"{self.path}: more follows the array that ends after record {number - 1}.")

    def parsed(self, stored: Any) -> Any:
        if not isinstance(stored, bytes):
            return stored
        try:
            return from_json(stored, cache_strings="keys")
        except ValueError:
            return self._parsed_leniently(stored)

    def _parsed_leniently(self, line: bytes) -> Any:
        """Asks Python's slower parser, which allows half of a surrogate pair in a column that nothing reads."""
        try:
            return _DECODER.decode(line.decode())
        except UnicodeDecodeError:
            raise ValueError("not UTF-8 text. Save the file as UTF-8") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"not a JSON record on one line: {getattr(error, 'msg', error)}") from None
