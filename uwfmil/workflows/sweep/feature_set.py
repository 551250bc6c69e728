"""One encoder's features under one method: as they are planned, and as a worker finds them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from uwfmil.core.config import Settings
from uwfmil.core.keys import key_of
from uwfmil.core.machine import resolve_device, resolve_precision
from uwfmil.core.stop import Stop
from uwfmil.encoders.pinning import verified
from uwfmil.encoders.weights import Weights
from uwfmil.features.cache import Shelf, feature_recipe, feature_shelf, prepared_shelf
from uwfmil.method import Method
from uwfmil.workflows.sweep.folder import SweepFolder

if TYPE_CHECKING:
    import torch

    from uwfmil.encoders.encoder import Encoder


class FeatureSet(Settings):
    weights: Weights
    token: str  # stands for the weights in keys, since they may still be training
    method: Method
    cache: str  # relative to the sweep where it can be, so that a finished folder can be moved
    device: str

    def key(self) -> str:
        return key_of(feature_recipe(self.method), self.token, self.method.encode.precision)

    def resolve(self, folder: SweepFolder, device_name: str | None = None) -> "Resolved":
        device, weights = resolve_device(device_name or self.device), verified(self.weights)
        asked = self.method.encode.precision
        precision = folder.precision(self.token, resolve_precision(asked, device)) if asked == "auto" else asked
        cache = folder.out / self.cache
        shelves = prepared_shelf(cache, self.method.images), feature_shelf(cache, self.method, weights, precision)
        return Resolved(self.method, weights, device, precision, *shelves)


class Resolved(NamedTuple):
    """What only a worker can know."""

    method: Method
    weights: Weights
    device: "torch.device"
    precision: str
    prepared: Shelf
    features: Shelf

    def encoder(self) -> "Encoder":
        how, blocks = self.method.encode, self.method.finetune.blocks
        return _encoder(self.weights, self.device, self.precision, how.normalise, blocks, how.depths)

    def encode(self, hashes: Sequence[str], stop: Stop) -> None:
        from uwfmil.features.encode import encode_to_shelf

        if hashes:
            encode_to_shelf(self.encoder(), self.prepared, self.features, hashes, self.method.tiles, stop)


@lru_cache(maxsize=1)  # a worker's next task usually wants the same one
def _encoder(*settings: Any) -> "Encoder":
    from uwfmil.encoders.encoder import Encoder

    return Encoder(*settings)
