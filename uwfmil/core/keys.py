"""Hashes that name content."""

import hashlib
import json
import os
from pathlib import Path

from pydantic import BaseModel


def _plain(value: object) -> object:
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if isinstance(value, Path):
        return str(value)
    raise TypeError(f"cannot put a {type(value).__name__} in a key")


_as_json = json.JSONEncoder(sort_keys=True, default=_plain).encode  # made once: planning hashes every patient


def key_of(*parts: object) -> str:
    return hashlib.sha256(_as_json(parts).encode()).hexdigest()[:24]


def hash_file(path: Path | str) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stamp_of(path: Path | str) -> str:
    """Size and time: while they stand, a file is taken to be unchanged and is not read."""
    status = os.stat(path)  # noqa: PTH116 (three times as fast, and it is asked of every image)
    return f"{status.st_size}:{status.st_mtime_ns}"
