"""What can be learnt of a weights file without torch: its format, its tensors' names, and common damage."""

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
        start = file.read(9)
    return start[4:] == b"\0\0\0\0{"  # the high bytes of the header's length, and the start of its JSON


def own_description(path: Path) -> str | None:
    """The JSON that uwfmil put in a safetensors file; None for any other file, or a damaged one."""
    with suppress(SafetensorError, OSError), safe_open(path, "numpy") as file:
        return (file.metadata() or {}).get("uwfmil")
    return None


def tensor_names(path: Path) -> list[str]:
    with safe_open(path, "numpy") as file:
        return list(file.keys())


def mentions(path: Path, word: str) -> bool:
    """Whether the word is in a key of a safetensors file, or anywhere but in the tensors of one that torch saved."""
    with suppress(SafetensorError, zipfile.BadZipFile):
        if is_safetensors(path):
            return any(word in name for name in tensor_names(path))
        with zipfile.ZipFile(path) as archive:
            pickles = [name for name in archive.namelist() if name.endswith("data.pkl")]
            return any(word.encode() in archive.read(name) for name in pickles)
    return False


def require_weights(path: Path) -> None:
    """Refuses, by its cause, a file that cannot be weights."""
    fault = _fault(path)
    if fault:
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
