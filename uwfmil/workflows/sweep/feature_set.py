"""One encoder's features under one method: as they are planned, and as a worker finds them."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from uwfmil.core.config import Settings
from uwfmil.core.errors import WorkError
from uwfmil.core.files import DamagedFile
from uwfmil.core.keys import key_of
from uwfmil.core.machine import resolve_device, resolve_precision
from uwfmil.core.stop import Stop
from uwfmil.encoders.pinning import verified
from uwfmil.encoders.sources.registry import source_of
from uwfmil.encoders.weights import Weights
from uwfmil.features.cache import feature_recipe, feature_store, prepared_store
from uwfmil.features.prepare import inspect_image
from uwfmil.features.store import ArrayStore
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
        return _key(self.method, self.token)

    def has_same_weights(self, weights: Callable[[], str | None]) -> bool:
        """Whether work that used those weights is still this set's. A run's token stays when it is trained again."""
        return not source_of(self.weights).run_folder(self.weights) or weights() == self.weights.sha256

    def resolve(self, folder: SweepFolder, device_name: str | None = None) -> "ResolvedFeatures":
        device, weights = resolve_device(device_name or self.device), verified(self.weights)
        asked = self.method.encode.precision
        precision = folder.precision(self.token, lambda: resolve_precision(asked, device)) if asked == "auto" else asked
        cache = folder.out / self.cache
        stores = prepared_store(cache, self.method.images), feature_store(cache, self.method, weights, precision)
        return ResolvedFeatures(self.method, weights, device, precision, *stores)


class ResolvedFeatures(NamedTuple):
    """What only a worker can know."""

    method: Method
    weights: Weights
    device: "torch.device"
    precision: str
    prepared: ArrayStore
    features: ArrayStore

    def encoder(self) -> "Encoder":
        how, blocks = self.method.encode, self.method.finetune.blocks
        return _encoder(self.weights, self.device, self.precision, how.normalise, blocks, how.depths)

    def encode(self, sources: Mapping[str, str], stop: Stop) -> None:
        """`sources` gives each image's file by its hash, for where its pixels have to be prepared again."""
        from uwfmil.features.encode import encode_to_store

        if not sources:
            return
        try:
            encode_to_store(self.encoder(), self.prepared, self.features, list(sources), self.method.tiles, stop)
        except DamagedFile:
            self.prepare(left := missing_from(self.features, sources), stop)
            encode_to_store(self.encoder(), self.prepared, self.features, list(left), self.method.tiles, stop)

    def prepare(self, sources: Mapping[str, str], stop: Stop) -> None:
        self.prepared.mark_changed(lacking := missing_from(self.prepared, sources))
        with self.prepared.writing() as keep:
            for sha256, path in lacking.items():
                stop.check()
                if inspect_image(path, self.method.images, None, keep).facts["sha256"] != sha256:
                    raise WorkError("An image has changed since it was prepared; run the sweep again.")


@lru_cache(maxsize=16)  # each of thousands of heads asks several times
def _key(method: Method, token: str) -> str:
    return key_of(feature_recipe(method), token, method.encode.precision)


def missing_from(store: ArrayStore, sources: Mapping[str, str]) -> dict[str, str]:
    return {sha256: path for sha256, path in sources.items() if not store.verified_file(sha256)}


@lru_cache(maxsize=1)  # a worker's next task usually wants the same one
def _encoder(*settings: Any) -> "Encoder":
    from uwfmil.encoders.encoder import Encoder

    return Encoder(*settings)
