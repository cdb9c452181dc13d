"""The files of a Hugging Face model or tokenizer, in a folder or on the hub. Only data is ever read from them."""

import json
import os
import re
import struct
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from maxmoe.errors import InputError, first_line, require

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_VITAL = ("config.json", "tokenizer.json", SINGLE_FILE)
_LARGEST_JSON = 100_000_000  # The safetensors format's own limit for a header.


@dataclass(frozen=True)
class ModelFolder:
    name: str
    token: str = field(default="", repr=False)

    def find(self, file_name: str) -> Path | None:
        """A local path to the file, downloaded if need be."""
        folder = Path(os.path.expanduser(self.name))
        if folder.is_dir():
            return folder / file_name if (folder / file_name).is_file() else None
        if folder.exists() or not _HUB_ID.fullmatch(self.name):
            raise InputError(f"{self.name} is neither a folder nor a Hugging Face id such as Qwen/Qwen3-30B-A3B.")
        if Path(start := folder.parts[0]).exists():  # Most likely a mistyped path.
            raise InputError(f"{self.name} does not exist. It is not sent to the hub, since {start} is a folder here.")
        require("huggingface_hub", f"Fetching {self.name}, which is no folder here,", extra="hf")
        import huggingface_hub
        from huggingface_hub import errors

        try:
            return Path(
                huggingface_hub.hf_hub_download(self.name, file_name, token="".join(self.token.split()) or None)
            )
        except errors.EntryNotFoundError as error:
            # Offline, only the cache can tell that a file is absent.
            is_known = huggingface_hub.try_to_load_from_cache(self.name, file_name) is not None
            if is_known or file_name not in _VITAL or not isinstance(error, errors.LocalEntryNotFoundError):
                return None
            reason = "it cannot be reached"
        except (OSError, ValueError, errors.HfHubHTTPError) as error:
            reason = first_line(error)
        raise InputError(f"{self.name} is no folder here, and the Hugging Face hub did not give {file_name}: {reason}")

    def read_json(self, file_name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        if (path := self.find(file_name)) is None:
            return {}
        try:
            with path.open("rb") as file:
                return _parse(file.read(_LARGEST_JSON + 1), path)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None

    def tensor_files(self) -> dict[str, str]:
        """The name of each tensor's file."""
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


def _parse(content: bytes, path: Path) -> dict[str, Any]:
    try:
        parsed = json.loads(content) if len(content) <= _LARGEST_JSON else None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(parsed, dict):
        raise InputError(f"{path} must hold one JSON object, of at most 100 MB.")
    return parsed


def read_header(path: Path) -> tuple[dict[str, Any], int]:
    """A safetensors file's entry for each tensor, and the offset from which their own offsets count."""
    if not os.access(path, os.R_OK):
        raise InputError(f"Cannot read {path}: Permission denied.")
    with path.open("rb") as file:
        start = file.read(8)
        (size,) = struct.unpack("<Q", start.ljust(8, b"\xff"))
        if size > min(_LARGEST_JSON, path.stat().st_size - 8):
            hint = " It is a Git LFS pointer: run git lfs pull." if start == b"version " else ""
            raise InputError(f"{path} is cut short within its header, or is not a safetensors file.{hint}")
        header = _parse(file.read(size), path)
    header.pop("__metadata__", None)
    return header, 8 + size
