"""Applies stored models to new images, by the same path that the sweep took."""

import itertools
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from uwfmil.core.arrays import Array, read_arrays
from uwfmil.core.errors import InputError
from uwfmil.core.files import Json
from uwfmil.core.keys import key_of
from uwfmil.core.tensors import to_tensors
from uwfmil.encoders.encoder import Encoder
from uwfmil.encoders.pinning import pin
from uwfmil.encoders.sources.registry import identity_of, source_of
from uwfmil.encoders.weights import Weights
from uwfmil.features.encode import Features, encode_bags
from uwfmil.heads.head import Head
from uwfmil.imaging.tiles import Layout, cut
from uwfmil.mil.bags import padded
from uwfmil.mil.learners import Applied, apply_head, through_tail
from uwfmil.mil.saved.model_file import CARRIED, ModelCard, carrier_of, marks_of, read_card
from uwfmil.mil.saved.out_of_distribution import OodDetector, mean_features
from uwfmil.targets.base import Label

Tag = TypeVar("Tag")


class Prediction(NamedTuple):
    probabilities: Array
    predicted: Label
    tiles: Array | None  # what the pooling shows
    is_unfamiliar: bool | None  # None where the model cannot tell
    layout: Layout


class _Member:
    def __init__(self, path: Path, encoder: Encoder) -> None:
        arrays, card = read_arrays(path, kind="model")[0], read_card(path)
        how, pooling = card.method.head, card.method.encode.pooling
        self.decision, self.seen = card.target.decider(card.decision), arrays["seen"]
        self.detector, self.usual = OodDetector.from_arrays(arrays), arrays.get("usual")
        self.head = Head(how, len(arrays["head.centre"]), card.target.goal(how.objective).outputs)
        self.head.to(encoder.device).load_state_dict(to_tensors(arrays, "head."))
        self.kind = card.method.encode.kind(encoder.pooling)
        self.tail = encoder.tail(pooling) if encoder.blocks else None
        if self.tail:
            self.tail.blocks.load_state_dict(to_tensors(arrays, "blocks."))

    def __call__(self, features: Features, layout: Layout) -> Applied:
        bag = [(self._bag(features), layout.positions)]
        windows = through_tail(self.head, self.tail, bag) if self.tail else [padded(self.head, bag)]
        return apply_head(self.head, windows, usual=self.usual)

    def _bag(self, features: Features) -> torch.Tensor:
        return features["tokens" if self.tail else self.kind]

    def strangeness(self, features: Features) -> float | None:
        return self.detector.distance(mean_features(self._bag(features))).item() if self.detector else None


class Ensemble:
    """One model, or the seeds and folds of one encoder and variant. The encoder runs once for them all."""

    def __init__(
        self, paths: Sequence[Path], device: torch.device, weights: str | None, *, chosen: bool = False
    ) -> None:
        """Models that were `chosen` on validation may differ in how their heads were trained."""
        cards = [read_card(path) for path in paths]
        if len({_kind(card, chosen) for card in cards}) > 1:
            remedy = (
                "pass --variant one of those in results.csv's chosen column" if chosen else "give those of one kind"
            )
            raise InputError(f"These models differ in encoder, settings or target; {remedy}.")
        self.card = cards[0]
        self.encoder = _load_encoder(paths[0], self.card, device, weights)
        self.members = [_Member(path, self.encoder) for path in paths]
        self.has_heatmaps = all(each.head.how.pool.has_attention or each.usual is not None for each in self.members)
        self.seen = {int(mark) for member in self.members for mark in member.seen}

    def trained_on(self, facts: Json) -> bool:
        return not self.seen.isdisjoint(marks_of(facts))

    def predict(self, canvases: Iterable[tuple[Tag, Array]]) -> Iterator[tuple[Tag, Prediction]]:
        """Each canvas's tag comes back with its prediction."""
        tags, pixels = itertools.tee(canvases)
        bags = encode_bags(self.encoder, (cut(canvas, self.card.method.tiles) for _, canvas in pixels))
        for (tag, _), (features, layout) in zip(tags, bags, strict=True):
            results = [member(features, layout) for member in self.members]
            outputs = [result.outputs for result in results]
            each = [member.decision.probabilities(out)[0] for member, out in zip(self.members, outputs, strict=True)]
            tiles = np.mean([result.tiles[0] for result in results], axis=0) if self.has_heatmaps else None
            predicted = self.card.target.agreed([member.decision for member in self.members], outputs)
            yield tag, Prediction(np.mean(each, axis=0), predicted, tiles, self._is_unfamiliar(features), layout)

    def _is_unfamiliar(self, features: Features) -> bool | None:
        known = [value for member in self.members if (value := member.strangeness(features)) is not None]
        return bool(np.mean(known) > 1) if known else None


def _kind(card: ModelCard, chosen: bool) -> str:
    method = card.method
    shared = method.images, method.tiles, method.encode, method.finetune.blocks
    settings = (*shared, method.head.objective, method.head.pool.shows) if chosen else method
    encoder = identity_of(card.encoder), card.encoder.pooling, card.precision
    return key_of(settings, card.classes, card.task, card.columns, encoder, card.referable, card.referral_threshold)


def _load_encoder(model: Path, card: ModelCard, device: torch.device, given: str | None) -> Encoder:
    how = card.precision, card.method.encode.normalise, card.method.finetune.blocks, card.method.encode.depths
    if carrier := carrier_of(model):
        with tempfile.NamedTemporaryFile() as file:
            read_arrays(carrier, (CARRIED,), "model")[0][CARRIED].tofile(file.name)
            return Encoder(card.encoder.model_copy(update={"path": file.name}), device, *how)
    if not given and source_of(card.encoder).run_folder(card.encoder):
        given = _where_it_was_named(card.encoder)
    weights = pin(card.encoder.model_copy(update={"path": given or ""}))
    if weights.sha256 != card.encoder.sha256:
        remedy = "name the right copy with --weights"
        raise InputError(f"These weights of {weights.name} are not those that the model was trained with; {remedy}.")
    return Encoder(weights, device, *how)


def _where_it_was_named(weights: Weights) -> str:
    if found := source_of(weights).recognise(weights.name, Path.cwd()):
        return found.path
    remedy = (
        "make one file of the two with `uwfmil bundle` where its sweep is, or name the encoder's file with --weights"
    )
    raise InputError(f"This model was copied out of its sweep without its encoder, {weights.name}; {remedy}.")
