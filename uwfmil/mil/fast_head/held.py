"""Frozen features, embedded once and held on the head's device."""

import numpy as np
import torch

from uwfmil.core.arrays import Array
from uwfmil.core.iterables import chunks
from uwfmil.mil.examples import BagSource
from uwfmil.mil.model import HeadInput, MilModel, padding_mask
from uwfmil.mil.trainer import WINDOW

CPU_BUDGET = 800_000_000  # bytes
FLOAT_BYTES = 4


class HeldBags:
    """Some examples' bags, ready for the head. Where they do not fit in memory, they are read each time instead."""

    def __init__(self, model: MilModel, source: BagSource, rows: Array) -> None:
        self.model = model
        self.source = source
        self.slot_of_row = np.zeros(rows.max() + 1, np.int64)
        self.slot_of_row[rows] = np.arange(len(rows))
        self.tile_counts = np.zeros(len(rows), np.int64)  # by slot
        self.x = self._hold(rows)  # [slots, tiles, features], or None

    def _hold(self, rows: Array) -> torch.Tensor | None:
        device = self.model.device
        budget = torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else CPU_BUDGET
        features = len(self.model.head.centre)
        held = torch.zeros(len(rows), 0, features, device=device)
        start = 0
        for bags in chunks(self.source.read(rows), WINDOW):
            x, mask = self.model.head_input(bags)
            longest = x.shape[1]
            if longest > held.shape[1]:
                # While it grows, the old tensor and the new are both in memory.
                if FLOAT_BYTES * len(rows) * (longest + held.shape[1]) * features > budget:
                    return None
                held = torch.nn.functional.pad(held, (0, 0, 0, longest - held.shape[1]))
            slots = slice(start, start + len(bags))
            held[slots, :longest] = x
            self.tile_counts[slots] = mask.sum(axis=1)
            start += len(bags)
        return held

    def batch(self, rows: Array) -> HeadInput:
        if self.x is None:
            return self.model.head_input(list(self.source.read(rows)))
        slots = self.slot_of_row[rows]
        index = torch.from_numpy(slots).to(self.x.device, non_blocking=True)
        return HeadInput(self.x.index_select(0, index), padding_mask(self.tile_counts[slots], self.x.shape[1]))
