"""CSV and TSV files with a header, whose delimiter is a comma, a semicolon or a tab."""

import csv
import io
import itertools
import json
from collections.abc import Iterator
from typing import Any

from maxmoe.data.formats.base import RecordFile, open_text
from maxmoe.data.records.documents import MAX_RECORD_BYTES
from maxmoe.data.sources import files
from maxmoe.io.errors import InputError

_LINES_BEFORE_A_HEADER = 10  # Spreadsheets put a title there, or a line such as sep=;


class CsvFile(RecordFile):
    """A CSV or TSV file with a header."""

    unit = "line"

    def stored(self, advance: files.Advance) -> Iterator[tuple[int, Any]]:
        csv.field_size_limit(MAX_RECORD_BYTES)
        # Bytes that are not UTF-8 are kept, so that the error can name their record.
        text = io.TextIOWrapper(open_text(self.path, advance), "utf-8", errors="surrogateescape")
        lines = iter(lambda: text.readline(MAX_RECORD_BYTES + 1), "")
        header_line, delimiter, cells = self._find_header(lines)
        self._header = self._names(cells)
        # Where the header has a space after each delimiter, so have the rows, and it is no part of their text.
        is_spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
        self._columns = self.field.columns_of(self._header)
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
        number = header_line + 1
        try:
            for cells in rows:
                if any(cell.strip() for cell in cells) and self._names(cells) != self._header:
                    yield number, cells
                number = header_line + rows.line_num + 1
        except csv.Error as error:
            raise InputError(f"{self.path}, line {number}: its quotes do not match: {error}.") from None

    def _find_header(self, lines: Iterator[str]) -> tuple[int, str, list[str]]:
        """Returns the number, the delimiter and the cells of the first line that names the wanted column."""
        delimiters = "\t,;" if files.extension(self.path) == ".tsv" else ",;\t"
        first: list[str] = []
        for number, line in enumerate(itertools.islice(lines, _LINES_BEFORE_A_HEADER), 1):
            splits = {delimiter: next(csv.reader([line], delimiter=delimiter)) for delimiter in delimiters}
            for delimiter, cells in splits.items():
                if self.field.is_in(self._names(cells)):
                    return number, delimiter, cells
            first = first or self._names(max(splits.values(), key=len))
        try:
            self.field.check_present(first)
        except ValueError as error:
            raise InputError(f"{self.path}, line 1: {error}.") from None
        raise AssertionError("A header with the column would have been found.")

    def _names(self, cells: list[str]) -> list[str]:
        """Returns a header's column names, without spaces around them, and known ones in their usual case."""
        known = {name.lower(): name for name in self.field.known_columns}
        names = (cell.strip(' "\ufeff') for cell in cells)
        return [known.get(name.lower(), name) if len(name) < 100 else name for name in names]

    def parsed(self, stored: list[str]) -> Any:
        if any(stored[len(self._header) :]):
            raise ValueError(f"it has {len(stored)} cells for {len(self._header)} columns. Put text in double quotes")
        cells = dict(zip(self._header, stored, strict=False))
        record: dict[str, Any] = {name: cells.get(name) or None for name in self._columns}
        for name, cell in record.items():
            try:
                (cell or "").encode()
                record[name] = json.loads(cell) if cell and self.field.kind == "ids" else cell
            except UnicodeEncodeError:
                raise ValueError("not UTF-8 text. Save the file as UTF-8") from None
            except (ValueError, RecursionError):
                raise ValueError(f"the column {name} does not hold a JSON list of ids") from None
        return record
