"""Applies saved models to new images, by the same path that the sweep took."""

import itertools
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from uwfmil.cohort.covariates.reading import values_of
from uwfmil.cohort.example import Example, ImageFile
from uwfmil.core.arrays import Array
from uwfmil.core.errors import InputError
from uwfmil.core.files import Json
from uwfmil.core.keys import key_of
from uwfmil.encoders.encoder import Encoder
from uwfmil.encoders.loading import load_encoder
from uwfmil.encoders.pinning import pin
from uwfmil.encoders.sources.registry import identity_of, source_of
from uwfmil.encoders.weights import Weights
from uwfmil.features.encode import Features, encode_bags
from uwfmil.imaging.canvas import Canvas
from uwfmil.imaging.tiles import Layout, cut
from uwfmil.mil.examples import bag_of
from uwfmil.mil.model import MilModel
from uwfmil.mil.saved.fold_ensemble import combine_outputs, has_softmax
from uwfmil.mil.saved.model_file import (
    ENCODER_BYTES,
    SEEN,
    ModelCard,
    image_marks,
    member_arrays,
    read_card,
    read_model_arrays,
    stored_encoder,
)
from uwfmil.mil.saved.out_of_distribution import OodDetector, mean_features
from uwfmil.targets.base import Label

EncodedImage = tuple[Features, Layout]


class LoadedExample(NamedTuple):
    """An example with the canvases of its usable images, of which it has at least one."""

    row: int  # its number among all the examples that were asked for
    example: Example
    images: list[ImageFile]
    canvases: list[Canvas]  # one for each of `images`


class Prediction(NamedTuple):
    """What an ensemble says of one example."""

    probabilities: Array  # [classes]
    predicted: Label
    tiles: Array | None  # [tiles of all its images]: attention or evidence. None where the model has no heatmaps
    is_unfamiliar: bool | None  # None where the model has no out-of-distribution detector
    layouts: list[Layout]  # one for each usable image
    outputs: Array  # [outputs]: what the first model's decision rule read
    offset: Array | None  # [width]: its features less the training images', by the first head's detector

    def tiles_by_image(self) -> list[Array]:
        assert self.tiles is not None
        ends = np.cumsum([len(layout.coords) for layout in self.layouts])
        return np.split(self.tiles, ends[:-1])


class _HeadResult(NamedTuple):
    """What one head gives for one example."""

    outputs: Array  # [1, outputs]
    tiles: Array | None
    ood_distance: float | None
    offset: Array | None


class _LoadedHead:
    """One trained head, with any of the encoder that was tuned with it."""

    def __init__(self, arrays: Mapping[str, Array], card: ModelCard, encoder: Encoder) -> None:
        self.model = MilModel.from_arrays(arrays, card.method, card.target, encoder)
        self.detector = OodDetector.from_arrays(arrays)
        self.has_heatmaps = self.model.has_tile_scores
        self.frozen_kind = card.method.frozen_kind(encoder.pooling)  # which the detector reads
        self.feature_kind = "pixels" if card.method.tunes_whole_encoder else self.frozen_kind

    def predict(self, images: Sequence[EncodedImage]) -> _HeadResult:
        bag = bag_of((features[self.feature_kind], layout.positions) for features, layout in images)
        frozen = mean_features(torch.cat([features[self.frozen_kind] for features, _ in images]))
        result = self.model.predict([bag])
        return _HeadResult(
            outputs=result.outputs,
            tiles=result.tile_scores[0] if self.has_heatmaps else None,
            ood_distance=self.detector.distance(frozen).item() if self.detector else None,
            offset=self.detector.offset(frozen).numpy() if self.detector else None,
        )


class _LoadedModel:
    """The heads of one model's file, and the decision that is taken on their combined outputs."""

    def __init__(self, path: Path, card: ModelCard, encoder: Encoder) -> None:
        arrays = read_model_arrays(path)
        self.card = card
        self.seen: set[int] = set(arrays[SEEN].tolist())
        self.decision = card.target.stored_rule(card.decision)
        self.heads = [_LoadedHead(member_arrays(arrays, member), card, encoder) for member in card.members]

    def combine(self, results: Sequence[_HeadResult], example: Example) -> Array:
        loss = self.card.loss
        outputs = []
        for member, result in zip(self.card.members, results, strict=True):
            if member.covariates:
                values = values_of(example, [coding.covariate for coding in member.covariates.codings])
                outputs.append(member.covariates.joint_outputs([values], result.outputs, loss))
            else:
                outputs.append(result.outputs)
        return combine_outputs(self.card.members, outputs, has_softmax(loss))


class Ensemble:
    """One model's file, or those of a sweep's seeds and folds. The encoder runs once for them all."""

    def __init__(self, paths: Sequence[Path], device: torch.device, weights: str | None) -> None:
        """The models must have passed `require_alike`. `weights` is a copy on disk of their encoder's."""
        self.card = read_card(paths[0])
        self.encoder = _load_encoder(paths[0], self.card, device, weights)
        self.models = [_LoadedModel(path, read_card(path), self.encoder) for path in paths]
        self.has_heatmaps = all(head.has_heatmaps for model in self.models for head in model.heads)
        self._seen = {mark for model in self.models for mark in model.seen}

    def trained_on(self, facts: Json) -> bool:
        return not self._seen.isdisjoint(image_marks(facts))

    def predict(self, examples: Iterable[LoadedExample]) -> Iterator[tuple[LoadedExample, Prediction]]:
        """Each example comes back, in order, with its prediction."""
        for loaded, images in self._encoded(examples):
            yield loaded, self._predict_example(loaded.example, images)

    def _encoded(self, examples: Iterable[LoadedExample]) -> Iterator[tuple[LoadedExample, list[EncodedImage]]]:
        """The encoder's batches run across examples, so it reads a little ahead."""
        ours, encoders = itertools.tee(examples)
        tiled = (cut(canvas.pixels, self.card.method.tiles) for loaded in encoders for canvas in loaded.canvases)
        images = encode_bags(self.encoder, tiled)
        for loaded in ours:
            yield loaded, list(itertools.islice(images, len(loaded.canvases)))

    def _predict_example(self, example: Example, images: Sequence[EncodedImage]) -> Prediction:
        every_result = []
        outputs = []
        probabilities = []
        for model in self.models:
            results = [head.predict(images) for head in model.heads]
            combined = model.combine(results, example)
            every_result += results
            outputs.append(combined)
            probabilities.append(model.decision.probabilities(combined)[0])

        tiles = [result.tiles for result in every_result if result.tiles is not None]
        distances = [result.ood_distance for result in every_result if result.ood_distance is not None]
        return Prediction(
            probabilities=np.mean(probabilities, axis=0),
            predicted=self.card.target.ensemble_label([model.decision for model in self.models], outputs),
            tiles=np.mean(tiles, axis=0) if self.has_heatmaps else None,
            is_unfamiliar=bool(np.mean(distances) > 1) if distances else None,
            layouts=[layout for _, layout in images],
            outputs=outputs[0][0],
            offset=every_result[0].offset,
        )


def require_alike(cards: Sequence[ModelCard], *, from_grid: bool) -> None:
    """Refuses models that cannot be averaged. Those chosen from a grid may differ in how their heads were trained."""
    settings = {_settings_key(card, from_grid) for card in cards}
    columns = {tuple(card.labels.columns) for card in cards if card.labels}
    if len(settings) == 1 and len(columns) <= 1:
        return
    remedy = "give those of one kind"
    if from_grid:
        remedy = "pass --variant one of those in results.csv's chosen column"
    raise InputError(f"These models differ in encoder, settings or target; {remedy}.")


def _settings_key(card: ModelCard, from_grid: bool) -> str:
    method = card.method
    settings: object = method
    if from_grid:
        features = (method.images, method.tiles, method.encode, method.finetune.blocks)
        settings = (features, method.head.objective, method.head.pool.shows)
    encoder = (identity_of(card.encoder), card.encoder.pooling, card.precision)
    covariates = {coding.covariate.name: coding.covariate for coding in card.codings}
    return key_of(settings, encoder, covariates, card.classes, card.task, card.referable, card.referral_threshold)


def _load_encoder(model: Path, card: ModelCard, device: torch.device, given: str | None) -> Encoder:
    """From the model or its sweep if either holds it; else from the path that was `given`; else fetched."""

    def load(weights: Weights) -> Encoder:
        return load_encoder(weights, device, card.precision, card.method.encoder_use)

    stored = stored_encoder(model)
    if stored:
        with tempfile.NamedTemporaryFile() as file:
            stored.pop(ENCODER_BYTES).tofile(file.name)
            return load(card.encoder.model_copy(update={"path": file.name}))

    if not given and source_of(card.encoder).run_folder(card.encoder):
        given = _pretrained_encoder_path(card.encoder)
    weights = pin(card.encoder.model_copy(update={"path": given or ""}))
    if weights.sha256 != card.encoder.sha256:
        raise InputError(
            f"These weights of {weights.name} are not those that the model was trained with; "
            "name the right copy with --weights."
        )
    return load(weights)


def _pretrained_encoder_path(weights: Weights) -> str:
    """An encoder from `uwfmil pretrain` is named after its folder, which may still be here."""
    found = source_of(weights).recognise(weights.name, Path.cwd())
    if not found:
        raise InputError(
            f"This model was copied out of its sweep without its encoder, {weights.name}; make one file of the two "
            "with `uwfmil bundle` where its sweep is, or name the encoder's file with --weights."
        )
    return found.path
