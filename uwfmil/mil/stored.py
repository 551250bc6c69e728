"""A trained model as one file that works on another machine, and holds no name or patient id."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from uwfmil.core.arrays import Array, read_arrays, write_arrays
from uwfmil.core.config import Settings, added
from uwfmil.core.files import Json
from uwfmil.core.version import __version__
from uwfmil.encoders.sources.registry import source_of
from uwfmil.encoders.weights import Weights
from uwfmil.method import Method
from uwfmil.targets.base import Target
from uwfmil.targets.registry import TARGETS


class ModelCard(Settings):
    method: Method
    classes: list[str]
    task: str
    decision: dict[str, Any]
    encoder: Weights
    precision: str
    uwfmil: str = __version__
    columns: list[str] = added([])  # that held its labels
    referable: str | None = added(None)  # the grade from which an image is referred
    referral_threshold: float | None = added(None)  # on the probability of that grade or above
    description: str = added("")  # in Markdown, from `uwfmil train`

    @property
    def target(self) -> Target:
        return TARGETS[self.task](self.classes)


def marks_of(facts: Json) -> list[int]:
    """Short hashes of an image's file and of its pixels, by which a model knows what it trained on."""
    return [int(facts[name][:15], 16) for name in ("sha256", "digest")]


def save_model(path: Path, card: ModelCard, arrays: Mapping[str, Array], seen: Iterable[Json]) -> None:
    extra = {"seen": np.unique([mark for facts in seen for mark in marks_of(facts)])}
    if packed := source_of(card.encoder).packed(card.encoder):
        extra["encoder_file"] = np.frombuffer(packed, np.uint8)
    placeless = card.encoder.model_copy(update={"path": "", "stamp": ""})
    about = {"card": card.model_copy(update={"encoder": placeless}).model_dump(mode="json")}
    write_arrays(path, {**arrays, **extra}, about, "model")


def read_card(path: Path) -> ModelCard:
    return ModelCard(**read_arrays(path, (), "model")[1]["card"])
