"""A trained model's file, which holds no name or patient id."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from uwfmil.core.arrays import Array, is_whole, read_arrays, write_arrays
from uwfmil.core.config import Settings, added
from uwfmil.core.files import Json
from uwfmil.core.version import __version__
from uwfmil.encoders.checkpoints.sniff import tensor_names
from uwfmil.encoders.sources.registry import source_of
from uwfmil.encoders.weights import Weights
from uwfmil.method import Method
from uwfmil.mil.saved.locations import ENCODERS, encoder_file_name, sweeps_holding
from uwfmil.targets.base import Target
from uwfmil.targets.registry import TARGETS

CARRIED = "encoder_file"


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


def carried_encoder(weights: Weights) -> dict[str, Array]:
    """What a model must hold of an encoder that cannot be fetched again."""
    packed = source_of(weights).packed(weights)
    return {CARRIED: np.frombuffer(packed, np.uint8)} if packed else {}


def carrier_of(model: Path) -> Path | None:
    """The file that holds a model's encoder: itself, or the one that its sweep keeps for all its models."""
    name, hint = encoder_file_name(read_card(model).encoder), read_arrays(model, (), "model")[1].get("encoder_at")
    places = [model, *(out / ENCODERS / name for out in sweeps_holding(model.resolve().parent))]
    places += [Path(hint)] if hint and Path(hint).name == name and os.access(hint, os.R_OK) else []
    return next((place for place in places if is_whole(place, "model") and CARRIED in tensor_names(place)), None)


def bundle_model(model: Path, out: Path) -> bool:
    """Whether the new file holds its encoder. One that does not will fetch it."""
    (arrays, about), carrier = read_arrays(model, kind="model"), carrier_of(model)
    carried = read_arrays(carrier, (CARRIED,), "model")[0] if carrier else {}
    write_arrays(out, arrays | carried, {"card": about["card"]}, "model")
    return bool(carried)


def save_model(
    path: Path, card: ModelCard, arrays: Mapping[str, Array], seen: Iterable[Json], encoder_at: Path | None = None
) -> None:
    """With `encoder_at`, a copy of the model finds its encoder wherever that path can be read."""
    extra = {"seen": np.unique([mark for facts in seen for mark in marks_of(facts)])}
    placeless = card.encoder.model_copy(update={"path": "", "stamp": ""})
    about = {"card": card.model_copy(update={"encoder": placeless}).model_dump(mode="json")}
    write_arrays(path, {**arrays, **extra}, about | ({"encoder_at": str(encoder_at)} if encoder_at else {}), "model")


def read_card(path: Path) -> ModelCard:
    return ModelCard(**read_arrays(path, (), "model")[1]["card"])
