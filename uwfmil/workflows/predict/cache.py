"""What `predict --cache` reads and keeps: a sweep's canvases and features, and what the heads made of each example."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from uwfmil.core.files import DamagedFile, Json, require_possible_folder
from uwfmil.core.version import code_version
from uwfmil.features.cache import feature_store, outputs_store, prepared_store
from uwfmil.imaging.reasons import Reason
from uwfmil.imaging.settings import Images
from uwfmil.mil.saved.ensemble import Ensemble
from uwfmil.mil.saved.head_results import HeadResults

if TYPE_CHECKING:
    from uwfmil.features.encode import EncodedImage

Hashes = Sequence[str]  # the content hash of each of an example's images. It is empty for one that has no file


class Reading(NamedTuple):
    """What came of one example's images."""

    outcomes: list[Json | Reason]  # for each image, its canvas's facts, or why it could not be used
    results: HeadResults | None  # None where none of them could

    @property
    def facts(self) -> list[Json]:
        """Of the usable images."""
        return [outcome for outcome in self.outcomes if not isinstance(outcome, Reason)]


class CacheWriter(NamedTuple):
    """Adds to the cache. What it has been given outlasts a kill."""

    keep_features: Callable[[str, "EncodedImage"], None]
    keep_reading: Callable[[Hashes, Reading], None]


class PredictionCache:
    """The stores of one cache that serve one ensemble. No canvas is added: they are large, and are needed only once."""

    def __init__(self, folder: Path, ensemble: Ensemble, images: Images) -> None:
        require_possible_folder(folder, "--cache")
        card = ensemble.card
        self.ensemble = ensemble
        self.prepared = prepared_store(folder, images)
        method = card.method.model_copy(update={"images": images})
        self.features = feature_store(folder, method, card.encoder, card.precision)
        # Running the heads again is cheap beside a wrong result, so they are not trusted across versions.
        self.outputs = outputs_store(folder, (code_version(), ensemble.networks_key(), images))
        self._used: set[str] = set()

    def reading(self, hashes: Hashes) -> Reading | None:
        try:
            arrays, about = self.outputs.read(_example_hash(hashes))
        except DamagedFile:
            return None
        self._used.add(_example_hash(hashes))
        outcomes = [Reason.read(each) if isinstance(each, str) else each for each in about["outcomes"]]
        reading = Reading(outcomes, None)
        if reading.facts:
            return Reading(outcomes, HeadResults.from_arrays(arrays))
        return reading

    def has_features(self, hashes: Hashes) -> bool:
        return all(sha256 and self.features.verified_file(sha256) for sha256 in hashes)

    def read_features(self, sha256: str) -> "EncodedImage":
        from uwfmil.features.encode import read_features

        return read_features(self.features, sha256)

    @contextmanager
    def writing(self) -> Iterator[CacheWriter]:
        card = self.ensemble.card
        # What a tuned model's encoder gives is tokens or pixels, which are many times the image's own size.
        # Joined encoders' features are only read, from their members' stores.
        keeps_features = not card.method.tunes_encoder and not card.encoder.joined
        writing_features = self.features.writing() if keeps_features else nullcontext()
        with writing_features as to_features, self.outputs.writing() as to_outputs:

            def keep_features(sha256: str, image: "EncodedImage") -> None:
                from uwfmil.features.encode import write_features

                if to_features:
                    write_features(to_features, sha256, self.ensemble.networks.encoder, *image)

            def keep_reading(hashes: Hashes, reading: Reading) -> None:
                outcomes = [str(each) if isinstance(each, Reason) else each for each in reading.outcomes]
                arrays = reading.results.to_arrays() if reading.results else {}
                to_outputs(_example_hash(hashes), arrays, {"outcomes": outcomes})
                self._used.add(_example_hash(hashes))

            yield CacheWriter(keep_features, keep_reading)

    def files(self) -> list[Path]:
        """Those that hold the readings which have been found or kept through this object."""
        return self.outputs.files(self._used)


def _example_hash(hashes: Hashes) -> str:
    return hashlib.sha256(" ".join(hashes).encode()).hexdigest()
