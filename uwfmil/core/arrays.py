"""Safetensors files with a JSON description, read and written without torch."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from uwfmil.core.files import DamagedFile, Json, check_format, versioned, write_bytes

Array = NDArray[Any]


def write_arrays(
    path: Path, arrays: Mapping[str, Array], about: Json, kind: str = "state", *, durable: bool = False
) -> None:
    """`about` is the description, and `kind` is the file's format: a name in `FORMATS`."""
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    metadata = {"uwfmil": json.dumps(versioned(kind, about))}
    write_bytes(path, save(contiguous, metadata), durable=durable)


def read_arrays(path: Path, names: tuple[str, ...] | None = None, kind: str = "state") -> tuple[dict[str, Array], Json]:
    """The named arrays (all of them by default) and the description."""
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            about = check_format(kind, json.loads(metadata.get("uwfmil", "{}")), path)
            wanted = file.keys() if names is None else names
            return {name: file.get_tensor(name) for name in wanted}, about
    except SafetensorError:
        raise DamagedFile(f"{path} is cut short or is not a uwfmil {kind} file; make or copy it again.") from None


def is_whole(path: Path, kind: str = "state") -> bool:
    """Whether the file exists and is not cut short. Opening it checks the header against its length."""
    try:
        read_arrays(path, (), kind)
    except (FileNotFoundError, DamagedFile):
        return False
    return True
