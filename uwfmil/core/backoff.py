"""Work on tiles that is done in smaller pieces each time that the GPU runs out of memory."""

from collections.abc import Callable
from typing import TypeVar

import torch

from uwfmil.core.messages import counted, say

Done = TypeVar("Done")


class MemoryBackoff:
    def __init__(self, what: str, most: int) -> None:
        self.what, self.most = what, most

    def run(self, work: Callable[[int], Done], tiles: int) -> Done:
        """`work` is told how many of the tiles to take at a time, and must change nothing if it fails."""
        while True:
            piece = min(self.most, tiles)
            try:
                return work(piece)
            except torch.OutOfMemoryError:
                if piece == 1:
                    raise
            self.most = (piece + 1) // 2
            say(f"The GPU ran out of memory, so {self.what} now takes {counted(self.most, 'tile')} at a time.")
