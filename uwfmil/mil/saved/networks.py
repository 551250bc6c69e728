"""The encoder and the heads of saved models, loaded onto a device. They run by the same path that the sweep took."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from uwfmil.core.arrays import Array
from uwfmil.core.errors import InputError
from uwfmil.core.files import DamagedFile
from uwfmil.encoders.encoder import Encoder
from uwfmil.encoders.loading import load_encoder
from uwfmil.features.encode import EncodedImage, encode_bags
from uwfmil.imaging.canvas import Canvas
from uwfmil.imaging.tiles import cut
from uwfmil.mil.examples import bag_of
from uwfmil.mil.model import MilModel
from uwfmil.mil.saved.encoder_weights import fetched_weights
from uwfmil.mil.saved.head_results import HeadResults
from uwfmil.mil.saved.model_file import (
    ModelCard,
    by_array_name,
    member_arrays,
    read_card,
    read_model_arrays,
    stored_encoder,
)
from uwfmil.mil.saved.out_of_distribution import OodDetector, mean_features


class LoadedHead:
    """One trained head, with any of the encoder that was tuned with it."""

    def __init__(self, arrays: Mapping[str, Array], card: ModelCard, encoder: Encoder) -> None:
        self.model = MilModel.from_arrays(arrays, card.method, card.target, encoder)
        self.detector = OodDetector.from_arrays(arrays)
        self.frozen_kind = card.method.frozen_kind(encoder.pooling)  # which the detector reads
        self.bag_kind = card.method.bag_kind(encoder.pooling)

    def run(self, images: Sequence[EncodedImage]) -> HeadResults:
        bag = bag_of((features[self.bag_kind], layout.positions) for features, layout in images)
        frozen = mean_features(torch.cat([features[self.frozen_kind] for features, _ in images]))
        pooled = self.model.pool_one(bag)
        return HeadResults(
            outputs=pooled.outputs.cpu().numpy(),
            attention=None if pooled.attention is None else pooled.attention[0].cpu().numpy(),
            ood_distance=self.detector.distance(frozen).numpy() if self.detector else None,
            offset=self.detector.offset(frozen).numpy() if self.detector else None,
        )


class Networks:
    """The heads of some models' files, and the one encoder that runs for them all."""

    def __init__(self, paths: Sequence[Path], first: ModelCard, device: torch.device, weights: str | None) -> None:
        """The models must have passed `require_alike`. `weights` is a copy on disk of their encoder's."""
        self.tiling = first.method.tiles
        self.encoder = _load_encoder(paths[0], first, device, weights)
        self.heads: list[LoadedHead] = []
        for path in paths:
            card = read_card(path)
            arrays = read_model_arrays(path)
            try:
                self.heads += [LoadedHead(member_arrays(arrays, each), card, self.encoder) for each in card.members]
            except torch.OutOfMemoryError:
                raise
            except (KeyError, RuntimeError) as error:  # an array is missing, or has the wrong shape
                raise DamagedFile(
                    f"{path} is damaged: its weights are not those of its card; copy it again."
                ) from error

    def encode(self, canvases: Iterable[Canvas]) -> Iterator[EncodedImage]:
        """In order. The encoder's batches run across images, so it reads a little ahead."""
        return encode_bags(self.encoder, (cut(canvas.pixels, self.tiling) for canvas in canvases))

    def run_heads(self, images: Sequence[EncodedImage]) -> HeadResults:
        """`images` are those of one example."""
        results = [head.run(images) for head in self.heads]
        outputs = np.concatenate([result.outputs for result in results])
        if not np.isfinite(outputs).all():
            raise InputError("This model gives outputs that are not numbers, so its file is damaged; copy it again.")
        attention = [result.attention for result in results if result.attention is not None]
        distances = [result.ood_distance for result in results if result.ood_distance is not None]
        return results[0]._replace(
            outputs=outputs,
            attention=np.mean(attention, axis=0) if attention else None,
            ood_distance=np.array(np.mean(distances, dtype=np.float64)) if distances else None,
        )


def _load_encoder(model: Path, card: ModelCard, device: torch.device, given: str | None) -> Encoder:
    """From the model or its sweep if either holds it; else from the path that was `given`; else fetched."""
    stored = stored_encoder(model)
    members = by_array_name(card.encoder) | fetched_weights(card, given, stored)
    with tempfile.TemporaryDirectory() as folder:
        for name in list(stored):
            file = Path(folder, name)
            stored.pop(name).tofile(file)
            members[name] = members[name].model_copy(update={"path": str(file)})
        weights = card.encoder.with_members(list(members.values()))
        return load_encoder(weights, device, card.precision, card.method.encoder_use)
