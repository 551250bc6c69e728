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

# From an image's hash to its ViT tokens (tiles, tokens, width) and its tiles' positions in the grid (tiles, 2).
ReadBag = Callable[[str], tuple[Tensor, Array]]
LEFT_FREE = 0.1  # of the disk, for the node's other jobs


def is_on_own_disk(folder: Path) -> bool:
    """False on a network, and in memory, where a file would count against the job's limit."""
    device = folder.stat().st_dev
    return Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}").exists()


def with_node_copy(read: ReadBag, cache: Path) -> ReadBag:
    """`read`, made to cross the network once for each bag, where the cache is remote and the node has a disk."""
    if not cache.exists() or is_on_own_disk(cache):
        return read
    scratch = Path(tempfile.gettempdir())
    if is_on_own_disk(scratch):
        return NodeCopy(read, scratch).read
    say(f"{scratch} is not on this node's disk, so each epoch reads the cache; see TMPDIR and finetune.cache.")
    return read


class _CopiedBag(NamedTuple):
    """Where a bag's tokens are in the local file, and what is needed to make a tensor of them."""

    offset: int
    shape: torch.Size
    dtype: torch.dtype
    positions: Array


class NodeCopy:
    """A local copy of the bags that have been read so far. Those that do not fit are read from the cache each time.

    Its file has no name, so a killed job leaves nothing behind.
    """

    def __init__(self, read_source: ReadBag, folder: Path) -> None:
        self.read_source = read_source
        self.folder = folder
        self.lock = threading.Lock()
        self.file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115 (it lasts as long as this does)
        self.copied: dict[str, _CopiedBag] = {}

    def read(self, sha256: str) -> tuple[Tensor, Array]:
        bag = self.copied.get(sha256)
        if bag is None:
            tokens, positions = self.read_source(sha256)
            self._copy(sha256, tokens, positions)
            return tokens, positions
        tokens = torch.empty(bag.shape, dtype=bag.dtype)
        if os.preadv(self.file.fileno(), [_bytes_of(tokens)], bag.offset) == tokens.nbytes:
            return tokens, bag.positions
        return self.read_source(sha256)

    def _copy(self, sha256: str, tokens: Tensor, positions: Array) -> None:
        # The copy only saves time, so a disk that fails or fills up is no error.
        with self.lock, suppress(OSError):
            disk = shutil.disk_usage(self.folder)
            if disk.free - tokens.nbytes <= LEFT_FREE * disk.total:
                return
            offset = self.file.tell()
            if self.file.write(_bytes_of(tokens)) == tokens.nbytes:
                self.copied[sha256] = _CopiedBag(offset, tokens.shape, tokens.dtype, positions)


def _bytes_of(tokens: Tensor) -> memoryview:
    return tokens.view(torch.uint8).flatten().numpy().data
