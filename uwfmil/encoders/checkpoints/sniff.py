"""Tells from a file's first bytes that it cannot be weights. It needs no torch."""

import codecs
import zipfile
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from uwfmil.core.errors import InputError

CUT_OFF = "is cut off, as an interrupted download is; download or copy it again"


def is_safetensors(path: Path) -> bool:
    """By content: a file's suffix is often lost or wrong."""
    with path.open("rb") as file:
        return file.read(9)[4:] == b"\0\0\0\0{"  # the top of the header's length, and the header's start


def own_description(path: Path) -> str | None:
    """What uwfmil says of a whole safetensors file that it wrote."""
    with suppress(SafetensorError, OSError), safe_open(path, "numpy") as file:
        return (file.metadata() or {}).get("uwfmil")
    return None


def tensor_names(path: Path) -> list[str]:
    with safe_open(path, "numpy") as file:
        return list(file.keys())


def require_weights(path: Path) -> None:
    if fault := _fault(path):
        raise InputError(f"{path} {fault}.")


def _fault(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(256).removeprefix(codecs.BOM_UTF8).lstrip()
    if is_safetensors(path):
        try:
            tensor_names(path)
        except SafetensorError:
            return CUT_OFF
    elif not start:
        return "is empty; download or copy it again"
    elif start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, and not the weights; run `git lfs pull` in its repository"
    elif start.startswith((b"<", b"{")):
        return "is a web page or a server's reply, and not weights; log in where they are, and download the file itself"
    elif start.startswith(b"PK") and not zipfile.is_zipfile(path):
        return CUT_OFF
    return ""
