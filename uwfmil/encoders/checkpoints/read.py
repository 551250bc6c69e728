"""A checkpoint's tensors, by their dotted path in it. Nothing that a pickle names is imported or called."""

import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from uwfmil.core.errors import InputError, listed
from uwfmil.encoders.checkpoints.sniff import is_safetensors, require_weights

Tensors = dict[str, Tensor]
# These would be stood in for like any other. A file that names them is hostile, which its owner should hear.
PROGRAMS = re.compile(r"(os|posix|nt|sys|subprocess|runpy|shutil|socket)\..*|builtins\.(exec|eval|open|__import__)")
DEEPEST = 40  # an object can hold itself


class _Record:
    """Stands in for a configuration or a module: its items and attributes are kept as data."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


class _Opaque:
    """Stands in for what keeps its state in a tuple."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


def read_tensors(path: Path) -> Tensors:
    require_weights(path)
    if is_safetensors(path):
        return load_file(path)
    try:
        return dict(_walk(_unpickled(path), "", DEEPEST))
    except InputError:
        raise
    except Exception as error:  # an unpickler raises all kinds of errors on damaged input
        if isinstance(error, MemoryError | PermissionError):
            raise
        raise InputError(
            f"{path} is cut off, is no PyTorch checkpoint, or holds more than tensors and plain settings; "
            "download it again, or save the model's state_dict() with torch.save."
        ) from None


def _unpickled(path: Path) -> object:
    is_zip = zipfile.is_zipfile(path)
    named = get_unsafe_globals_in_checkpoint(path) if is_zip else ["argparse.Namespace"]
    if programs := sorted(filter(PROGRAMS.fullmatch, named)):
        raise InputError(f"{path} would run code when opened ({listed(programs, 3)}), and was not; do not trust it.")
    stand_ins: list[Any] = [(_Opaque if name.startswith(("numpy.", "functools.")) else _Record, name) for name in named]
    # Mapped, so that an optimiser's state, twice the size of the weights, is never read.
    with safe_globals(stand_ins), warnings.catch_warnings(action="ignore"):
        return torch.load(path, "cpu", weights_only=True, mmap=is_zip)


def _walk(value: object, path: str, depth: int) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value.detach()
    elif isinstance(value, dict | list | tuple) and depth:
        for name, child in _children(value):
            yield from _walk(child, f"{path}.{name}" if path else str(name), depth - 1)


def _children(value: dict[Any, Any] | Sequence[Any]) -> Iterable[tuple[object, object]]:
    if not isinstance(value, dict):
        return enumerate(value)
    attributes = getattr(value, "__dict__", {})  # those of a module that was pickled whole
    return chain(value.items(), *(attributes.get(kind, {}).items() for kind in ("_parameters", "_buffers", "_modules")))
