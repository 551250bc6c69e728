"""One encoder's features under one method: as they are planned, and as a worker finds them."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from uwfmil.core.config import Settings, added
from uwfmil.core.errors import WorkError
from uwfmil.core.files import DamagedFile
from uwfmil.core.keys import key_of
from uwfmil.core.machine import resolve_device, resolve_precision
from uwfmil.core.messages import say
from uwfmil.core.stop import Stop
from uwfmil.encoders.pinning import verified
from uwfmil.encoders.settings import Use
from uwfmil.encoders.sources.registry import source_of
from uwfmil.encoders.weights import Weights, joined_precision
from uwfmil.features.cache import feature_recipe, feature_store, prepared_store
from uwfmil.features.joined_store import JoinedStore
from uwfmil.features.prepare import inspect_image
from uwfmil.features.store import ArrayStore
from uwfmil.method import Method
from uwfmil.workflows.sweep.folder import SweepFolder

if TYPE_CHECKING:
    import torch

    from uwfmil.encoders.encoder import Encoder

# The fields of Weights that say which file it is and where. In a key, `weights_id` takes their place.
_FILE_FIELDS = {"name", "path", "stamp", "sha256", "checksum", "repository", "revision"}


class FeatureSet(Settings):
    """The plan for one encoder's features under one method."""

    weights: Weights
    weights_id: str  # names the weights' content. For a pretrain run it is the run's id, known while it still trains
    method: Method
    cache: str  # relative to the sweep where it can be, so that a finished folder can be moved
    device: str
    member_ids: tuple[str, ...] = added(())  # the `weights_id` of each encoder that it joins

    @classmethod
    def of_members(cls, weights: Weights, members: Sequence["FeatureSet"]) -> "FeatureSet":
        """`members` has the feature set of each of `weights.members`."""
        if not weights.joined:
            (only,) = members
            return only
        ids = tuple(member.weights_id for member in members)
        joined = weights.with_members([member.weights for member in members])
        return members[0].model_copy(update={"weights": joined, "weights_id": key_of(ids), "member_ids": ids})

    @property
    def members(self) -> list["FeatureSet"]:
        """The feature sets that are encoded and stored: itself, unless it joins others."""
        if not self.weights.joined:
            return [self]
        members = zip(self.weights.joined, self.member_ids, strict=True)
        return [self.model_copy(update={"weights": each, "weights_id": own, "member_ids": ()}) for each, own in members]

    def key(self) -> str:
        """Changes with the weights, with any setting of the encoder, and with any that the features depend on."""
        if self.weights.joined:
            members = zip(self.weights.joined, self.member_ids, strict=True)
            return key_of([_key(self.method, *member) for member in members])
        return _key(self.method, self.weights, self.weights_id)

    def has_same_weights(self, used_sha256: Callable[[], str | None]) -> bool:
        """Whether finished work used today's weights. Keys cannot show it where a run keeps its id and trains again."""
        if not any(source_of(member).run_folder(member) for member in self.weights.members):
            return True
        return used_sha256() == self.weights.sha256

    def resolve(self, folder: SweepFolder, device_name: str | None = None) -> "ResolvedFeatures":
        device = resolve_device(device_name or self.device)
        members = tuple(member.resolve(folder, device_name) for member in self.members if self.weights.joined)
        if members:
            weights = self.weights.with_members([member.weights for member in members])
            precision = joined_precision([member.precision for member in members])
        else:
            weights = verified(self.weights)
            precision = self.method.encode.precision
        if precision == "auto":
            precision = folder.precision(self.weights_id, lambda: self._auto_precision(weights, device))
        cache = folder.out / self.cache
        if members:  # their own stores, which see what is added to them
            store: ArrayStore = JoinedStore([member.features for member in members], weights.joined)
        else:
            store = feature_store(cache, self.method, weights, precision)
        return ResolvedFeatures(
            method=self.method,
            weights=weights,
            device=device,
            precision=precision,
            prepared=prepared_store(cache, self.method.images),
            features=store,
            joined=members,
        )

    def _auto_precision(self, weights: Weights, device: "torch.device") -> str:
        """The fastest that the device has, unless a GPU finds that this encoder's features come out wrong in it."""
        precision = resolve_precision("auto", device)
        if device.type == "cpu" or _encoder_for(self.method, weights, device, precision).agrees_with_fp32:
            return precision
        say(f"So {weights.name} is encoded in fp32.")
        return "fp32"


@lru_cache(maxsize=16)  # each of thousands of heads asks several times
def _key(method: Method, weights: Weights, weights_id: str) -> str:
    encoder_settings = weights.model_dump(mode="json", exclude=_FILE_FIELDS)
    return key_of(feature_recipe(method), method.encode.precision, weights_id, encoder_settings)


class ResolvedFeatures(NamedTuple):
    """A feature set with what only a worker can know: its device, its precision and the hash of its weights."""

    method: Method
    weights: Weights
    device: "torch.device"
    precision: str
    prepared: ArrayStore
    features: ArrayStore
    joined: tuple[Any, ...] = ()  # the ResolvedFeatures of each encoder that it joins

    def encoder(self) -> "Encoder":
        return _encoder_for(self.method, self.weights, self.device, self.precision)

    def encode(self, sources: Mapping[str, str], stop: Stop) -> None:
        """Encodes these images. `sources` gives each one's file by its hash, in case its pixels are lost too."""
        from uwfmil.features.encode import encode_to_store

        if not sources:
            return
        if self.joined:
            for member in self.joined:
                member.encode(missing_from(member.features, sources), stop)
            return
        try:
            encode_to_store(self.encoder(), self.prepared, self.features, list(sources), self.method.tiles, stop)
        except DamagedFile:
            remaining = missing_from(self.features, sources)
            self.prepare(remaining, stop)
            encode_to_store(self.encoder(), self.prepared, self.features, list(remaining), self.method.tiles, stop)

    def prepare(self, sources: Mapping[str, str], stop: Stop) -> None:
        """Decodes again those of these images whose pixels are missing or damaged."""
        missing = missing_from(self.prepared, sources)
        self.prepared.mark_changed(missing)
        with self.prepared.writing() as keep:
            for sha256, path in missing.items():
                stop.check()
                image = inspect_image(path, self.method.images, None, keep)
                if image.facts["sha256"] != sha256:
                    raise WorkError("An image has changed since it was prepared; run the sweep again.")


def missing_from(store: ArrayStore, sources: Mapping[str, str]) -> dict[str, str]:
    """Those of `sources`, which are paths by hash, that the store lacks or holds damaged."""
    return {sha256: path for sha256, path in sources.items() if not store.verified_file(sha256)}


def _encoder_for(method: Method, weights: Weights, device: "torch.device", precision: str) -> "Encoder":
    return _load_encoder(weights, device, precision, method.encoder_use)


@lru_cache(maxsize=1)  # a worker's next task usually wants the same one
def _load_encoder(weights: Weights, device: "torch.device", precision: str, use: Use) -> "Encoder":
    from uwfmil.encoders.loading import load_encoder

    return load_encoder(weights, device, precision, use)
