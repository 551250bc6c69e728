"""Makes the few evidence maps that a report asks for, on the CPU of the task that draws it.

No run pays for maps, since which mistakes to show is known only when all have finished. Each map is kept under state/,
so drawing the report again needs no encoder.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from uwfmil.cohort.cohort import UsableImage
from uwfmil.core.arrays import Array, read_arrays, write_arrays
from uwfmil.core.files import DamagedFile
from uwfmil.core.keys import key_of
from uwfmil.core.machine import cores, has_fast_bf16
from uwfmil.encoders.pinning import verified
from uwfmil.encoders.settings import Use
from uwfmil.encoders.sources.registry import source_of
from uwfmil.encoders.weights import Weights
from uwfmil.features.cache import feature_store
from uwfmil.imaging.canvas import Canvas, load_canvas
from uwfmil.imaging.evidence import REVISION, EvidenceMap, NotMapped
from uwfmil.imaging.pixels import content_hash
from uwfmil.imaging.settings import Images
from uwfmil.mil.saved.model_file import ModelCard, read_card, read_model_arrays
from uwfmil.report.results.collected import ArmResults, RunResult
from uwfmil.workflows.sweep.folder import SweepFolder

if TYPE_CHECKING:
    from uwfmil.encoders.encoder import Encoder
    from uwfmil.features.encode import EncodedImage

MAX_MINUTES = 5  # of a merge's hour, however many data sets and targets there are
MAX_ENCODER_BYTES = 2e9  # a ViT-L fits. A larger one, with its gradients, could overrun the merge's memory


class ReportMaps:
    """A `MapSource` for one drawing of a sweep's report."""

    def __init__(self, folder: SweepFolder, cache: Path) -> None:
        self.folder = folder
        self.seconds_left = 60.0 * MAX_MINUTES
        self._encoder = lru_cache(maxsize=1)(_load_encoder)  # a row of a gallery is all of one encoder
        self._store = lru_cache(maxsize=1)(partial(feature_store, cache))  # it reads its index at its first use

    def __call__(
        self, arm: ArmResults, run: RunResult, images: Sequence[UsableImage], probabilities: Array
    ) -> list[EvidenceMap]:
        # The name of a model's file holds the key of all that made it.
        hashes = [image.facts["sha256"] for image in images]
        paths = [self.folder.path("maps", key_of(REVISION, run.model, hashes, n)) for n in range(len(images))]
        with suppress(OSError, DamagedFile):
            return [_read_map(path) for path in paths]

        deadline = time.monotonic() + self.seconds_left
        try:
            maps = self._make(self.folder.out / run.model, arm.weights, images, probabilities, deadline)
        except NotMapped:
            raise
        except Exception as error:  # a map must not cost the report. The message could name a patient's file
            raise NotMapped(f"A map raised {type(error).__name__}; `uwfmil predict --heatmaps` says more.") from None
        finally:
            self.seconds_left = deadline - time.monotonic()
        with suppress(OSError):  # they can be made again
            for path, evidence in zip(paths, maps, strict=True):
                write_arrays(path, {name: np.asarray(field) for name, field in evidence._asdict().items()}, {})
        return maps

    def _make(
        self, model: Path, planned: Weights, images: Sequence[UsableImage], probabilities: Array, deadline: float
    ) -> list[EvidenceMap]:
        def require_time() -> None:
            if time.monotonic() >= deadline:
                raise NotMapped(f"A report spends at most {MAX_MINUTES} minutes on maps; `uwfmil report` makes more.")

        require_time()
        if not model.is_file():
            raise NotMapped("A model's file has been removed; run the sweep again for its maps.")
        from uwfmil.mil.maps.example import Mapper
        from uwfmil.mil.model import MilModel

        card = read_card(model)
        canvases = [_canvas(image, card.method.images) for image in images]
        encoder = self._encoder(planned, card.encoder.sha256, card.precision, card.method.encoder_use)
        head = MilModel.from_arrays(read_model_arrays(model), card.method, card.target, encoder)
        mapper = Mapper(encoder, card.method, card.target, [head], require_time)
        return mapper.maps(canvases, probabilities, self._cached_features(card, images))

    def _cached_features(self, card: ModelCard, images: Sequence[UsableImage]) -> "list[EncodedImage]":
        """Empty where the cache has lost any, or the encoder was tuned."""
        from uwfmil.features.encode import read_features

        if card.method.tunes_encoder:
            return []
        store = self._store(card.method, card.encoder, card.precision)
        try:
            return [read_features(store, image.facts["sha256"]) for image in images]
        except (DamagedFile, OSError):
            return []


def _read_map(path: Path) -> EvidenceMap:
    arrays, _ = read_arrays(path)
    box = tuple(arrays.pop("box").tolist())
    return EvidenceMap(**arrays, box=box)


def _canvas(image: UsableImage, settings: Images) -> Canvas:
    path = Path(image.file.path)
    if not path.is_file() or content_hash(path) != image.facts["sha256"]:
        raise NotMapped("An image has been moved or replaced since it was tested; run the sweep again.")
    return load_canvas(path, settings)


def _load_encoder(planned: Weights, trained_with: str, precision: str, use: Use) -> "Encoder":
    """`trained_with` is the hash of the weights that the head knows, and `precision` is that of its features."""
    import torch

    from uwfmil.encoders.loading import load_encoder

    if not all(Path(member.path).exists() for member in planned.members):
        raise NotMapped("The encoder's weights are no longer where the sweep found them; run the sweep again.")
    files = [file for member in planned.members for file in source_of(member).files(member)]
    if sum(file.stat().st_size for file in files) > MAX_ENCODER_BYTES:
        raise NotMapped("This encoder is too large for the report's task; use `uwfmil predict --heatmaps`.")
    weights = planned.with_members([verified(member) for member in planned.members])
    if weights.sha256 != trained_with:
        raise NotMapped("The encoder has been trained again since this sweep; run the sweep again.")
    torch.set_num_threads(cores())
    cpu = torch.device("cpu")
    # A GPU's precision can be many times slower than fp32 on a CPU that lacks it.
    if precision != "bf16" or not has_fast_bf16(cpu):
        precision = "fp32"
    return load_encoder(weights, cpu, precision, use)
