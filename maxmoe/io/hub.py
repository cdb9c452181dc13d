"""The files of a Hugging Face model or tokenizer, in a folder or on the hub. Only data is ever read from them."""

import functools
import json
import logging
import os
import re
import struct
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from maxmoe.io.errors import InputError, require
from maxmoe.io.faults import Missing, attempt
from maxmoe.io.paths import exists, read_bytes

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_LARGEST_JSON = 100_000_000  # The safetensors format's own limit for a header.


@dataclass(frozen=True)
class ModelFolder:
    """A Hugging Face model or tokenizer, named by a local folder or by a hub id."""

    name: str
    token: str = field(default="", repr=False)
    revision: str = ""  # A branch, tag or commit on the hub. Empty means its main branch.

    @property
    def is_on_the_hub(self) -> bool:
        """Whether the name is a hub id. One that starts with a local folder is a path, and is never sent anywhere."""
        return bool(_HUB_ID.fullmatch(self.name)) and not exists(Path(self.name).parts[0])

    def find(self, file_name: str) -> Path | None:
        """Returns a local path to the file, downloaded if need be, or None if the model has no such file."""
        if self.is_on_the_hub:
            return self._download(file_name)
        folder = Path(os.path.expanduser(self.name))
        if exists(folder) and folder.is_dir():
            path = folder / file_name
            return path if exists(path) and path.is_file() else None
        if folder.exists() or not _HUB_ID.fullmatch(self.name):
            raise InputError(f"{self.name} is neither a folder nor a Hugging Face id such as Qwen/Qwen3-30B-A3B.")
        start = folder.parts[0]
        raise InputError(f"{self.name} does not exist. It is not sent to the hub, since {start} is a folder here.")

    def commit(self) -> str:
        """Finds the commit that `revision` stands for now. Without any such file, it is `revision` itself."""
        if _COMMIT.fullmatch(self.revision):
            return self.revision
        # The hub's cache keeps each file in a folder that is named after its commit.
        names = ("config.json", "tokenizer_config.json", "tokenizer.json", "tokenizer.model")
        return next((path.parent.name for name in names if (path := self._download(name))), self.revision)

    def _download(self, file_name: str) -> Path | None:
        require("huggingface_hub", f"Fetching {self.name}, which is no folder here,", extra="hf")
        import huggingface_hub
        from huggingface_hub import errors

        _quiet_the_hub_client()
        where = {"repo_id": self.name, "filename": file_name, "revision": self.revision or None}

        def download() -> Path | None:
            try:
                return Path(huggingface_hub.hf_hub_download(**where, token="".join(self.token.split()) or None))
            except errors.LocalEntryNotFoundError:
                # The hub did not answer, but the cache may remember its earlier answer that there is no such file.
                if huggingface_hub.try_to_load_from_cache(**where) is huggingface_hub._CACHED_NO_EXIST:
                    return None
                raise
            except errors.HFValidationError as error:
                raise InputError(f"{self.name} is no folder here, and no Hugging Face id: {error}") from None

        try:
            return attempt(f"fetch {file_name} of {self.name}, which is no folder here, from the hub", download)
        except Missing:
            return None

    def read_json(self, file_name: str) -> dict[str, Any]:
        """Reads a JSON object, which is empty if there is no such file."""
        path = self.find(file_name)
        return {} if path is None else _parse(read_bytes(path, end=_LARGEST_JSON + 1), path)

    def tensor_files(self) -> dict[str, str]:
        """Returns the name of each tensor's file."""
        if self.find(INDEX) is None:
            if (path := self.find(SINGLE_FILE)) is None:
                raise InputError(
                    f"{self.name} has no {SINGLE_FILE} or {INDEX}. Weights in other formats are not read, "
                    "since unpickling one can run code: save the model as safetensors."
                )
            return dict.fromkeys(read_header(path)[0], SINGLE_FILE)
        files = self.read_json(INDEX).get("weight_map")
        if not isinstance(files, dict):
            raise InputError(f"{INDEX} in {self.name} has no weight_map.")
        for tensor, name in files.items():
            if not isinstance(name, str) or name.startswith("/") or ".." in PurePosixPath(name).parts:
                raise InputError(f"{INDEX} puts {tensor} in {name}, which is outside {self.name}.")
        return files


@functools.cache
def _quiet_the_hub_client() -> None:
    """Silences the client's several lines for each request that it repeats, since we report an error in one."""
    logging.getLogger("huggingface_hub.utils._http").setLevel(logging.ERROR)


def _parse(content: bytes, path: Path) -> dict[str, Any]:
    try:
        parsed = json.loads(content) if len(content) <= _LARGEST_JSON else None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(parsed, dict):
        raise InputError(f"{path} must hold one JSON object, of at most 100 MB.")
    return parsed


def read_header(path: Path) -> tuple[dict[str, Any], int]:
    """Returns a safetensors file's entry for each tensor, and the offset from which their own offsets count."""
    start = read_bytes(path, end=8)
    (size,) = struct.unpack("<Q", start.ljust(8, b"\xff"))
    content = read_bytes(path, 8, 8 + size) if size <= _LARGEST_JSON else b""
    if len(content) < size:
        hint = " It is a Git LFS pointer: run git lfs pull." if start == b"version " else ""
        raise InputError(f"{path} is cut short within its header, or is not a safetensors file.{hint}")
    header = _parse(content, path)
    header.pop("__metadata__", None)
    return header, 8 + size
