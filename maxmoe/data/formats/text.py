"""A text file, which is one document of any size."""

from collections.abc import Iterator

from maxmoe.data.formats.base import DataFile, decoded, open_text
from maxmoe.data.sources import files


class TextFile(DataFile):
    """A text file, which is one document."""

    holds = "plain text"
    kinds = ("text",)

    def blocks(self, advance: files.Advance) -> Iterator[str]:
        return decoded(self.path, open_text(self.path, advance))
