"""A trained model's file: one head from a sweep, or all the folds' heads from `uwfmil train`.

It is one safetensors file, with a `ModelCard` as its description. It holds no file name or patient id.

| Arrays             | What they are                                                                  |
| PREFIX head.*      | A head's weights. Each `Member` of the card has its own prefix                 |
| PREFIX blocks.*    | The encoder's blocks that were tuned with that head                            |
| PREFIX usual       | The mean bag vector of its training images, against which evidence is drawn    |
| PREFIX familiar.*  | Its out-of-distribution detector                                               |
| seen               | Short hashes of the images that any of the heads or thresholds were fitted to  |
| encoder_file       | The bytes of an encoder that cannot be fetched again                           |
| encoder_file.N     | The same, for the Nth of some joined encoders                                  |
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from uwfmil.core.arrays import Array, is_whole, read_arrays, write_arrays
from uwfmil.core.config import Settings, added
from uwfmil.core.errors import InputError
from uwfmil.core.files import DamagedFile, Json
from uwfmil.core.version import __version__
from uwfmil.encoders.checkpoints.sniff import tensor_names
from uwfmil.encoders.sources.registry import source_of
from uwfmil.encoders.weights import Weights
from uwfmil.method import Method
from uwfmil.migrations.model import upgrade_card
from uwfmil.mil.covariates.coding import Coding
from uwfmil.mil.covariates.model import CovariateModel, covariate_loss
from uwfmil.mil.saved.label_source import LabelSource
from uwfmil.mil.saved.locations import ENCODERS, encoder_file_name, sweeps_holding
from uwfmil.mil.saved.promise import Promise
from uwfmil.stats.metrics import Scored
from uwfmil.stats.screening import Answers
from uwfmil.targets.base import Target
from uwfmil.targets.losses import Loss
from uwfmil.targets.registry import TARGETS

ENCODER_BYTES = "encoder_file"
SEEN = "seen"


class Member(Settings):
    """One head of a model, and the linear map that puts its outputs on the scale that all the model's heads share."""

    prefix: str = ""  # of its arrays' names
    scale: list[float] = []  # for each output. Empty where the head is the model's only one
    shift: list[float] = []
    covariates: CovariateModel | None = added(None)  # it takes the head's outputs, and gives those that are mapped


class ModelCard(Settings):
    """All that a model's file says of the model, apart from its arrays."""

    method: Method
    classes: list[str]
    task: str
    decision: dict[str, Any]  # from the heads' combined outputs to probabilities and a label
    encoder: Weights
    precision: str
    uwfmil: str = __version__
    members: list[Member] = [Member()]
    labels: LabelSource | None = None  # None where that was not recorded
    referable: str | None = added(None)  # the grade from which an image is referred
    referral_threshold: float | None = added(None)  # on the probability of that grade or above
    description: str = added("")  # in Markdown, from `uwfmil train`
    promise: Promise | None = added(None)  # the description's figures, as numbers
    recalibrated_from: str = added("")  # the SHA-256 of the file that `uwfmil recalibrate` made this one from

    @property
    def unit(self) -> str:
        """What it makes one prediction for: an image, an eye or a patient."""
        return self.labels.unit if self.labels else "image"

    @property
    def target(self) -> Target:
        return TARGETS[self.task](self.classes).with_horizon(self.labels.horizon if self.labels else None)

    @property
    def referable_grade(self) -> int | None:
        """The number of `referable`, which is kept as the user spelt it."""
        return self.target.parse(self.referable) if self.referable else None

    @property
    def codings(self) -> list[Coding]:
        """How each member reads each covariate. Empty for a model of the images alone."""
        return [coding for member in self.members if member.covariates for coding in member.covariates.codings]

    @property
    def loss(self) -> Loss:
        """That which the members' outputs were fitted by."""
        if self.codings:
            return covariate_loss(self.target)
        return self.method.head.solver.loss(self.target)

    def answers(self, scored: Scored) -> dict[str, Answers]:
        """By question, at the model's own thresholds."""
        questions = self.target.questions(scored, self.referable)
        if self.referral_threshold is None:
            return questions
        return {question: answers.at(self.referral_threshold) for question, answers in questions.items()}


def read_card(path: Path) -> ModelCard:
    _, about = read_arrays(path, (), "model")
    if "card" not in about:
        raise InputError(f"{path} is an encoder that a sweep's models share, and not a model; see results.csv.")
    try:
        return ModelCard(**upgrade_card(about["card"], about["version"]))
    except ValidationError:
        raise DamagedFile(
            f"{path} has a damaged card, or one from a later uwfmil; copy it again, or upgrade."
        ) from None


def read_model_arrays(path: Path) -> dict[str, Array]:
    """All but the encoder, which can be hundreds of megabytes."""
    names = tuple(name for name in tensor_names(path) if not name.startswith(ENCODER_BYTES))
    return read_arrays(path, names, "model")[0]


def member_arrays(arrays: Mapping[str, Array], member: Member) -> dict[str, Array]:
    """One head's arrays, named as they are in a model that has no other."""
    prefix = member.prefix
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def image_marks(facts: Json) -> list[int]:
    """Short hashes of an image's file and of its pixels, by which a model knows what it trained on."""
    return [int(facts[name][:15], 16) for name in ("sha256", "digest")]


def save_model(
    path: Path, card: ModelCard, arrays: Mapping[str, Array], seen: Iterable[Json], encoder_at: Path | None = None
) -> None:
    """Saves one head. With `encoder_at`, a copy of the model finds its encoder wherever that path can be read."""
    marks = np.unique([mark for facts in seen for mark in image_marks(facts)])
    _write(path, card, {**arrays, SEEN: marks}, encoder_at)


def save_with_covariates(path: Path, head: Path, covariates: CovariateModel, decision: Json) -> None:
    """Saves a copy of a one-head model, whose outputs now go through `covariates` to a new decision rule."""
    arrays, about = read_arrays(head, kind="model")
    card = read_card(head).model_copy(update={"members": [Member(covariates=covariates)], "decision": decision})
    _write(path, card, arrays, about.get("encoder_at"))


def save_recalibrated(path: Path, card: ModelCard, model: Path, seen: Iterable[Json]) -> None:
    """Saves a copy of `model` and its encoder under a new card. The images in `seen` join those that it knows."""
    arrays = read_model_arrays(model)
    marks = np.array([mark for facts in seen for mark in image_marks(facts)], dtype=np.int64)
    arrays[SEEN] = np.union1d(arrays[SEEN], marks)
    _write(path, card, arrays | stored_encoder(model))


def correct_label_source(path: Path, labels: LabelSource) -> None:
    """A head is kept when the same labels come from a renamed or recoded column. Its card must then name that."""
    card = read_card(path)
    if card.labels is None or card.labels == labels:
        return
    arrays, about = read_arrays(path, kind="model")
    _write(path, card.model_copy(update={"labels": labels}), arrays, about.get("encoder_at"))


def join_models(path: Path, card: ModelCard, folds: Sequence[Path], encoder: Mapping[str, Array]) -> None:
    """Saves the heads of one-head models in one file. `card.members` has an entry for each of `folds`."""
    joined = dict(encoder)
    marks = []
    for member, fold in zip(card.members, folds, strict=True):
        arrays = read_model_arrays(fold)
        marks.append(arrays.pop(SEEN))
        joined |= {member.prefix + name: array for name, array in arrays.items()}
    joined[SEEN] = np.unique(np.concatenate(marks))
    _write(path, card, joined)


def _write(path: Path, card: ModelCard, arrays: Mapping[str, Array], encoder_at: Path | None = None) -> None:
    # The encoder's path on this machine means nothing on another.
    members = [member.model_copy(update={"path": "", "stamp": ""}) for member in card.encoder.members]
    encoder = card.encoder.with_members(members)
    about: Json = {"card": card.model_copy(update={"encoder": encoder}).model_dump(mode="json")}
    if encoder_at:
        about["encoder_at"] = str(encoder_at)
    write_arrays(path, arrays, about, "model")


def carried_encoder(weights: Weights) -> dict[str, Array]:
    """The arrays that hold an encoder which cannot be fetched again. Empty for one that can."""
    arrays = {}
    for name, member in by_array_name(weights).items():
        packed = source_of(member).packed(member)
        if packed:
            arrays[name] = np.frombuffer(packed, np.uint8)
    return arrays


def by_array_name(weights: Weights) -> dict[str, Weights]:
    """Each member of an encoder, by the name of the array that would hold it."""
    if not weights.joined:
        return {ENCODER_BYTES: weights}
    return {f"{ENCODER_BYTES}.{number}": member for number, member in enumerate(weights.joined)}


def stored_encoder(model: Path) -> dict[str, Array]:
    """As `carried_encoder` gave it: from the model itself, or from the file that its sweep keeps for all its models."""
    name = encoder_file_name(read_card(model).encoder)
    candidates = [model]
    candidates += [sweep / ENCODERS / name for sweep in sweeps_holding(model.resolve().parent)]
    recorded = read_arrays(model, (), "model")[1].get("encoder_at")
    if recorded and Path(recorded).name == name and os.access(recorded, os.R_OK):
        candidates.append(Path(recorded))

    for path in candidates:
        if not is_whole(path, "model"):
            continue
        names = tuple(name for name in tensor_names(path) if name.startswith(ENCODER_BYTES))
        if names:
            return read_arrays(path, names, "model")[0]
    return {}


def bundle_model(model: Path, out: Path) -> bool:
    """Copies a model and its encoder to `out`. Returns False where `predict` has to fetch an encoder."""
    card = read_card(model)
    sources = [model]
    if os.path.lexists(out):
        if out.is_symlink() or not _is_copy_of(model, out):
            raise InputError(f"{out} is there already, and is not a copy of this model; give --out another name.")
        sources.append(out)  # it may by now be the only file that has the encoder
    encoder = next(filter(None, map(stored_encoder, sources)), {})
    _write(out, card, read_model_arrays(model) | encoder)
    return len(encoder) == len(card.encoder.members)


def _is_copy_of(model: Path, other: Path) -> bool:
    """Whether `other` is another file that holds the same model, with or without its encoder."""
    if not other.is_file() or other.samefile(model):
        return False
    try:
        if read_card(other) != read_card(model):
            return False
    except InputError:
        return False
    ours = read_model_arrays(model)
    theirs = read_model_arrays(other)
    return ours.keys() == theirs.keys() and all(ours[name].tobytes() == theirs[name].tobytes() for name in ours)
