"""The features of joined encoders, read from each one's own store. Nothing is encoded or stored a second time."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.core.files import Json
from uwfmil.core.keys import key_of
from uwfmil.encoders.feature_blocks import FeatureBlock, joined_blocks
from uwfmil.encoders.weights import JOINED, Weights
from uwfmil.features.store import ArrayStore
from uwfmil.imaging.tiles import LAYOUT_ARRAYS


class JoinedStore(ArrayStore):
    """It reads as a `JoinedEncoder`'s store would. It has no folder, and only its members can be written to."""

    def __init__(self, stores: Sequence[ArrayStore], weights: Sequence[Weights]) -> None:
        self.stores = stores
        self.chosen_poolings = [member.pooling for member in weights]  # None leaves it to the network

    @property
    def key(self) -> str:
        return key_of([store.key for store in self.stores], self.chosen_poolings)

    def count(self) -> int:
        return min(store.count() for store in self.stores)

    def read(self, sha256: str, names: Sequence[str] | None = None) -> tuple[dict[str, Array], Json]:
        abouts = [store.read(sha256, ())[1] for store in self.stores]
        about = _joined_description(abouts)
        if names is None:
            names = [*about["kinds"], *LAYOUT_ARRAYS]
        layout_names = [name for name in names if name in LAYOUT_ARRAYS]
        arrays, _ = self.stores[0].read(sha256, layout_names)  # every member saw the same tiles

        poolings = [chosen or own["pooling"] for chosen, own in zip(self.chosen_poolings, abouts, strict=True)]
        for kind in set(names).difference(layout_names):
            pieces = []
            for store, pooling in zip(self.stores, poolings, strict=True):
                own_kind = pooling if kind == JOINED else kind
                pieces.append(store.read(sha256, (own_kind,))[0][own_kind])
            arrays[kind] = np.concatenate(pieces, axis=1)
        return arrays, about

    def verified_file(self, sha256: str) -> Path | None:
        files = [store.verified_file(sha256) for store in self.stores]
        return files[0] if all(files) else None

    def files(self, hashes: Iterable[str]) -> list[Path]:
        hashes = list(hashes)
        return [file for store in self.stores for file in store.files(hashes)]

    def mark_changed(self, hashes: Iterable[str]) -> None:
        """Only where they are damaged, so that a sound member's encoding still counts as done."""
        hashes = list(hashes)
        for store in self.stores:
            store.mark_changed([sha256 for sha256 in hashes if not store.verified_file(sha256)])


def _joined_description(abouts: Sequence[Json]) -> Json:
    kinds = [kind for kind in abouts[0]["kinds"] if all(kind in about["kinds"] for about in abouts)]
    if all(about["pooling"] in about["kinds"] for about in abouts):
        kinds.append(JOINED)
    blocks = joined_blocks([[FeatureBlock(*block) for block in about.get("blocks", ())] for about in abouts])
    return {"pooling": JOINED, "kinds": kinds, "blocks": blocks}
