"""A text file, which is one document of any size."""

from collections.abc import Iterator

from maxmoe.config.schema import Config
from maxmoe.data.formats.base import DataFile, decoded, open_text
from maxmoe.data.records.documents import Field
from maxmoe.data.sources import files
from maxmoe.io.errors import InputError


class TextFile(DataFile):
    """A text file, which is one document."""

    def __init__(self, path: str, field: Field, config: Config) -> None:
        if field.kind != "text":
            raise InputError(f"{path} is plain text, and {field.chosen_by} asks for records with {field.kind}.")
        super().__init__(path, field, config)

    def blocks(self, advance: files.Advance) -> Iterator[str]:
        return decoded(self.path, open_text(self.path, advance))
