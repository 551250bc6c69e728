"""Frozen features for a head: held on its device where they fit, and read a window at a time where they do not."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from uwfmil.core.arrays import Array
from uwfmil.features.encode import read_bag
from uwfmil.features.store import ArrayStore
from uwfmil.heads.head import Head

WINDOW = 64  # bags that are fetched, and on a GPU replayed, together
CPU_BUDGET = 800_000_000


class Window(NamedTuple):
    x: Tensor  # [bags, tiles, features], padded
    valid: Array  # [bags, tiles]


def windows_of(rows: Array) -> list[Array]:
    return [rows[start : start + WINDOW] for start in range(0, len(rows), WINDOW)]


def valid_mask(counts: Sequence[int] | Array, tiles: int) -> Array:
    return np.arange(tiles) < np.asarray(counts)[:, None]


def padded(head: Head, bags: Sequence[tuple[Tensor, Array]]) -> Window:
    device = head.centre.device
    features = pad_sequence([values for values, _ in bags], batch_first=True).to(device)
    places = pad_sequence([torch.from_numpy(places) for _, places in bags], batch_first=True).to(device)
    return Window(head.placed(features, places), valid_mask([len(values) for values, _ in bags], features.shape[1]))


class Bags:
    def __init__(self, store: ArrayStore, hashes: Sequence[str], kind: str, head: Head) -> None:
        self.store, self.hashes, self.kind, self.head = store, hashes, kind, head
        self.held: Tensor | None = None
        self.counts = np.zeros(len(hashes), np.int64)
        self.places = np.zeros(len(hashes), np.int64)

    def read(self, rows: Array) -> list[tuple[Tensor, Array]]:
        return [read_bag(self.store, self.hashes[row], self.kind) for row in rows]

    def standardise_on(self, rows: Array) -> None:
        """Sets the head's centre and spread from the tiles of these bags."""
        count, total, squares = 0, torch.zeros(1).double(), torch.zeros(1).double()
        for part in windows_of(rows):
            tiles = torch.cat([values for values, _ in self.read(part)]).double()
            count, total, squares = (count + len(tiles), total + tiles.sum(dim=0), squares + tiles.square().sum(dim=0))
        spread = (squares / count - (total / count) ** 2).clamp(min=0).sqrt()
        self.head.centre.copy_(total / count)
        # A feature that barely varies in training would otherwise be magnified without bound on new images.
        self.head.spread.copy_(spread.clamp(min=max(0.05 * spread.mean().item(), 1e-12)))

    def hold(self, rows: Array) -> None:
        """Keeps these bags on the device, if they fit."""
        device = self.head.centre.device
        budget = torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else CPU_BUDGET
        held = torch.zeros(len(rows), 0, len(self.head.centre), device=device)
        self.places[rows] = np.arange(len(rows))
        for part in windows_of(rows):
            x, valid = padded(self.head, self.read(part))
            if x.shape[1] > held.shape[1]:
                if 4 * len(rows) * (x.shape[1] + held.shape[1]) * x.shape[2] > budget:
                    return
                held = torch.nn.functional.pad(held, (0, 0, 0, x.shape[1] - held.shape[1]))
            held[self.places[part[0]] : self.places[part[-1]] + 1, : x.shape[1]] = x
            self.counts[part] = valid.sum(axis=1)
        self.held = held

    def windows(self, parts: Sequence[Array]) -> Iterator[Window]:
        for rows in parts:
            if self.held is None or not self.counts[rows].all():
                yield padded(self.head, self.read(rows))
            else:
                index = torch.from_numpy(self.places[rows]).to(self.held.device, non_blocking=True)
                yield Window(self.held.index_select(0, index), valid_mask(self.counts[rows], self.held.shape[1]))
