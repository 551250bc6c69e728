"""Fine-tuning reads every bag's tokens each epoch: 59 GB at the paper's size. This keeps them on the node's disk."""

import os
import shutil
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from uwfmil.core.arrays import Array
from uwfmil.core.messages import say

Read = Callable[[str], tuple[Tensor, Array]]  # an image's hash to its tokens and places
LEFT_FREE = 0.1  # of the disk, for the node's other jobs


def is_on_own_disk(folder: Path) -> bool:
    """Not so on a network, nor in memory, where a file would count against the job's limit."""
    device = folder.stat().st_dev
    return Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}").exists()


def with_node_copy(read: Read, cache: Path) -> Read:
    if not cache.exists() or is_on_own_disk(cache):
        return read
    if is_on_own_disk(scratch := Path(tempfile.gettempdir())):
        return NodeCopy(read, scratch).read
    say(f"{scratch} is not on this node's disk, so each epoch reads the cache; see TMPDIR and finetune.cache.")
    return read


class _Kept(NamedTuple):
    offset: int
    shape: torch.Size
    dtype: torch.dtype
    places: Array


class NodeCopy:
    """Its file has no name, so a killed job leaves nothing behind. What does not fit is read from the cache."""

    def __init__(self, source: Read, folder: Path) -> None:
        self.source, self.folder, self.lock = source, folder, threading.Lock()
        self.file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115 (it lasts as long as this does)
        self.kept: dict[str, _Kept] = {}

    def read(self, sha256: str) -> tuple[Tensor, Array]:
        if kept := self.kept.get(sha256):
            tokens = torch.empty(kept.shape, dtype=kept.dtype)
            if os.preadv(self.file.fileno(), [_bytes_of(tokens)], kept.offset) == tokens.nbytes:
                return tokens, kept.places
        tokens, places = self.source(sha256)
        with self.lock, suppress(OSError):
            disk, offset = shutil.disk_usage(self.folder), self.file.tell()
            fits = disk.free - tokens.nbytes > LEFT_FREE * disk.total
            if fits and not kept and self.file.write(_bytes_of(tokens)) == tokens.nbytes:
                self.kept[sha256] = _Kept(offset, tokens.shape, tokens.dtype, places)
        return tokens, places


def _bytes_of(tokens: Tensor) -> memoryview:
    return tokens.view(torch.uint8).flatten().numpy().data
