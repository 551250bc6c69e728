"""The cache as release 8465f5d wrote it: a file for each image, with no checksums and no list of users."""

import re
from collections.abc import Sequence
from pathlib import Path

from uwfmil.core.arrays import Array, read_arrays
from uwfmil.core.files import DamagedFile, Json

_NEVER_ALL_ZEROS = ("pixels", "mean", "cls", "tokens")


def entry_file(store: Path, sha256: str) -> Path:
    return store / sha256[:2] / f"{sha256[2:32]}.safetensors"


def entry_files(store: Path) -> list[Path]:
    return [path for path in store.glob("??/*.safetensors") if re.fullmatch("[0-9a-f]{30}", path.stem)]


def read_entry(store: Path, sha256: str, names: Sequence[str] | None) -> tuple[dict[str, Array], Json]:
    """The named arrays, or all of them, and the description. Without checksums, zeros are the only damage it finds."""
    path = entry_file(store, sha256)
    arrays, about = read_arrays(path, None if names is None else tuple(names))
    for name in _NEVER_ALL_ZEROS:
        if name in arrays and not arrays[name].any():
            raise DamagedFile(f"{path} holds only zeros")
    return arrays, about
