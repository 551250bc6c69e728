"""Saved models as one predictor: from their heads' outputs to probabilities and a label."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from uwfmil.cohort.covariates.reading import values_of
from uwfmil.cohort.example import Example
from uwfmil.cohort.fellows import fellow_rows
from uwfmil.core.arrays import Array
from uwfmil.core.errors import InputError
from uwfmil.core.files import Json
from uwfmil.core.keys import key_of
from uwfmil.core.machine import resolve_device
from uwfmil.encoders.sources.registry import identity_of
from uwfmil.mil.saved.alignment import combine_outputs, has_softmax
from uwfmil.mil.saved.model_file import SEEN, ModelCard, image_marks, member_arrays, read_card, read_model_arrays
from uwfmil.stats.fellow_eye import FellowBlend
from uwfmil.targets.base import Label, Target

if TYPE_CHECKING:
    from uwfmil.mil.saved.networks import Networks


class Prediction(NamedTuple):
    """What an ensemble says of one example."""

    probabilities: Array  # [classes]
    predicted: Label
    outputs: Array  # [outputs]: what the first model's decision rule read
    used_fellow_eye: bool = False


class _Model:
    """One model's file: how its heads' outputs are combined, and the decision that is taken on them."""

    def __init__(self, path: Path, target: Target, first_head: int) -> None:
        self.card = read_card(path)
        arrays = read_model_arrays(path)
        self.seen: list[int] = arrays[SEEN].tolist()
        self.fellow_blends = [FellowBlend.from_arrays(member_arrays(arrays, member)) for member in self.card.members]
        self.decision = target.stored_rule(self.card.decision)
        self.heads = slice(first_head, first_head + len(self.card.members))  # among all the ensemble's

    def combine(self, head_outputs: Array, example: Example) -> Array:
        """From the ensemble's [heads, outputs] to this model's [1, outputs]."""
        loss = self.card.loss
        outputs = []
        for member, own in zip(self.card.members, head_outputs[self.heads, None], strict=True):
            if member.covariates:
                values = values_of(example, [coding.covariate for coding in member.covariates.codings])
                outputs.append(member.covariates.joint_outputs([values], own, loss))
            else:
                outputs.append(own)
        return combine_outputs(self.card.members, outputs, has_softmax(loss))


class Ensemble:
    """One model's file, or those of a sweep's seeds and folds. They must have passed `require_alike`."""

    def __init__(self, paths: Sequence[Path], card: ModelCard, device: str, weights: str | None) -> None:
        """`card` is the first's, at the horizon that they all answer for. `weights` is a copy of their encoder's."""
        self.paths = paths
        self.card = card
        self._device = device
        self._weights = weights
        self.models: list[_Model] = []
        first_head = 0
        for path in paths:
            self.models.append(_Model(path, card.target, first_head))
            first_head = self.models[-1].heads.stop
        self.cards = [model.card for model in self.models]
        self._fellow_blends = [blend for model in self.models for blend in model.fellow_blends]  # one for each head
        self.uses_fellow_eye = any(self._fellow_blends)
        self._seen = {mark for model in self.models for mark in model.seen}

    @cached_property
    def networks(self) -> "Networks":
        """Loaded at their first use, so a run that finds everything in the cache does not even import torch."""
        from uwfmil.mil.saved.networks import Networks

        return Networks(self.paths, self.card, resolve_device(self._device), self._weights)

    def in_fp32_on_cpu(self) -> "Ensemble":
        """The same models, whatever precision they were trained in."""
        return Ensemble(self.paths, self.card.model_copy(update={"precision": "fp32"}), "cpu", self._weights)

    def networks_key(self) -> str:
        """Changes with all that the networks' results depend on. A recalibration keeps it."""
        weights = hashlib.sha256()
        for path in self.paths:
            for name, array in sorted(read_model_arrays(path).items()):
                if name != SEEN:
                    weights.update(name.encode() + array.tobytes())
        methods = [model.card.method for model in self.models]
        encoder = (identity_of(self.card.encoder), self.card.encoder.pooling, self.card.precision)
        return key_of(weights.hexdigest(), methods, encoder)

    def trained_on(self, facts: Json) -> bool:
        return not self._seen.isdisjoint(image_marks(facts))

    def predict(self, examples: Sequence[Example], head_outputs: Array) -> Iterator[Prediction]:
        """`head_outputs` is [examples, heads, outputs]: each one's `HeadResults.outputs`.

        An example's fellow eye is looked for among these. One that has none is predicted from its own images alone.
        """
        fellows = fellow_rows(examples) if self.uses_fellow_eye else [[] for _ in examples]
        blended = head_outputs.copy()
        for head, blend in enumerate(self._fellow_blends):
            if blend:
                blended[:, head] = blend.apply(head_outputs[:, head], fellows)
        for example, own, own_fellows in zip(examples, blended, fellows, strict=True):
            yield self._predict_example(example, own)._replace(used_fellow_eye=bool(own_fellows))

    def _predict_example(self, example: Example, head_outputs: Array) -> Prediction:
        outputs = [model.combine(head_outputs, example) for model in self.models]
        decisions = [model.decision for model in self.models]
        probabilities = [decision.probabilities(own)[0] for decision, own in zip(decisions, outputs, strict=True)]
        return Prediction(
            probabilities=np.mean(probabilities, axis=0),
            predicted=self.card.target.ensemble_label(decisions, outputs),
            outputs=outputs[0][0],
        )


def require_alike(cards: Sequence[ModelCard], *, from_grid: bool) -> None:
    """Refuses models that cannot be averaged. Those chosen from a grid may differ in how their heads were trained."""
    settings = {_settings_key(card, from_grid) for card in cards}
    questions = {card.labels.question_key() for card in cards if card.labels}
    if len(settings) == 1 and len(questions) <= 1:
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
    referral = (card.referable_grade, card.referral_threshold)
    return key_of(settings, encoder, covariates, card.classes, card.task, card.unit, referral)
