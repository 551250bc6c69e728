"""Goes on with smaller batches when the GPU runs out of memory."""

from collections.abc import Callable
from typing import TypeVar

import torch

from uwfmil.core.messages import counted, say

Result = TypeVar("Result")


class MemoryBackoff:
    """A limit on the tiles in one batch, which halves each time that the GPU runs out of memory."""

    def __init__(self, name: str, max_tiles: int) -> None:
        self.name = name  # of the work, for the message
        self.max_tiles = max_tiles

    def run(self, work: Callable[[int], Result], tiles: int) -> Result:
        """`work` is given how many of the tiles to take at a time. It must change nothing if it fails."""
        while True:
            batch_size = min(self.max_tiles, tiles)
            try:
                return work(batch_size)
            except torch.OutOfMemoryError:
                if batch_size == 1:
                    raise
            self.max_tiles = (batch_size + 1) // 2
            say(f"The GPU ran out of memory, so {self.name} now takes {counted(self.max_tiles, 'tile')} at a time.")
