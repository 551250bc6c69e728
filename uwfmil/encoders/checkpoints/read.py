"""A checkpoint's tensors, by their dotted path in it. Nothing that a pickle names is imported or called."""

import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from uwfmil.core.errors import InputError, listed
from uwfmil.encoders.checkpoints.sniff import is_safetensors, require_weights

Tensors = dict[str, Tensor]
# These would get an inert placeholder too. But a file that names them is hostile, which its user should hear.
RUNS_CODE = re.compile(r"(os|posix|nt|sys|subprocess|runpy|shutil|socket)\..*|builtins\.(exec|eval|open|__import__)")
MAX_DEPTH = 40  # an object can hold itself


class _DictPlaceholder:
    """Unpickled in place of a configuration or a module. Its items and attributes are kept as data."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


class _EmptyPlaceholder:
    """Unpickled in place of what keeps its state in a tuple. It keeps nothing."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


def read_tensors(path: Path) -> Tensors:
    require_weights(path)
    if is_safetensors(path):
        return load_file(path)
    try:
        return dict(_walk(_unpickle(path), "", MAX_DEPTH))
    except (InputError, MemoryError, PermissionError):
        raise
    except Exception:  # an unpickler raises all kinds of errors on damaged input
        raise InputError(
            f"{path} is cut off, is no PyTorch checkpoint, or holds more than tensors and plain settings; "
            "download it again, or save the model's state_dict() with torch.save."
        ) from None


def _unpickle(path: Path) -> object:
    is_zip = zipfile.is_zipfile(path)  # from PyTorch 1.6 on. An older file cannot be searched for what it names
    names = get_unsafe_globals_in_checkpoint(path) if is_zip else ["argparse.Namespace"]
    hostile = sorted(name for name in names if RUNS_CODE.fullmatch(name))
    if hostile:
        raise InputError(f"{path} would run code when opened ({listed(hostile, 3)}), and was not; do not trust it.")

    placeholders: list[Any] = []
    for name in names:
        has_tuple_state = name.startswith(("numpy.", "functools."))
        placeholders.append((_EmptyPlaceholder if has_tuple_state else _DictPlaceholder, name))
    # Mapped, so that an optimiser's state, twice the size of the weights, is never read.
    with safe_globals(placeholders), warnings.catch_warnings(action="ignore"):
        return torch.load(path, "cpu", weights_only=True, mmap=is_zip)


def _walk(value: object, path: str, depth_left: int) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value.detach()
    elif isinstance(value, dict | list | tuple) and depth_left:
        for name, child in _children(value):
            child_path = f"{path}.{name}" if path else str(name)
            yield from _walk(child, child_path, depth_left - 1)


def _children(value: dict[Any, Any] | Sequence[Any]) -> Iterator[tuple[object, object]]:
    if not isinstance(value, dict):
        yield from enumerate(value)
        return
    yield from value.items()
    attributes = getattr(value, "__dict__", {})  # those of a module that was pickled whole
    for kind in ("_parameters", "_buffers", "_modules"):
        yield from attributes.get(kind, {}).items()
