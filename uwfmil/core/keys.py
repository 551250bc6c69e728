"""Hashes that name content, stamps that show when a file may have changed, and file names that stay apart."""

import hashlib
import json
import os
import unicodedata
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from pydantic import BaseModel

from uwfmil.core.files import file_name

HASH_MARK = "~"  # `file_name` never gives it, so a name with a hash cannot equal one without


def _as_plain_data(value: object) -> object:
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if isinstance(value, Path):
        return str(value)
    raise TypeError(f"cannot put a {type(value).__name__} in a key")


_as_json = json.JSONEncoder(sort_keys=True, default=_as_plain_data).encode  # made once: planning hashes every patient


def key_of(*parts: object) -> str:
    """24 hex digits that change with any of the parts, which are JSON values, paths or settings."""
    return hashlib.sha256(_as_json(parts).encode()).hexdigest()[:24]


def hash_file(path: Path | str) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stamp_of(path: Path | str) -> str:
    """A file's size, modification time, inode and change time. While these stay the same, it need not be read again.

    A stamp that differs says only that the file must be hashed: a copy, a chmod or a new hard link changes it too.
    The device number is left out, since the nodes of a cluster give one shared disk different numbers.
    """
    status = os.stat(path)  # noqa: PTH116 (three times as fast, and it is asked of every image)
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ino}:{status.st_ctime_ns}"


def size_and_time(path: Path | str) -> str:
    """The part of a stamp that a copy can keep. It is for files that uwfmil itself wrote."""
    status = os.stat(path)  # noqa: PTH116
    return f"{status.st_size}:{status.st_mtime_ns}"


def distinct_file_names(texts: Iterable[str]) -> dict[str, str]:
    """A file name for each text. Those that would meet, even on a disk that ignores case, end in their text's hash."""
    names = {text: file_name(text) for text in texts}
    counts = Counter(_as_disks_compare(name) for name in names.values())
    for text, name in names.items():
        if counts[_as_disks_compare(name)] > 1:
            names[text] = f"{name}{HASH_MARK}{key_of(text)[:8]}"
    return names


def _as_disks_compare(name: str) -> str:
    return unicodedata.normalize("NFC", name.casefold())
