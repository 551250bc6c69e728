"""Finds the models that a path means: one file, a folder of them, or some of a sweep's."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from uwfmil.cluster.graph import Spec, Task
from uwfmil.cohort.covariates.variants import ALONE, image_variant
from uwfmil.core.choice import Choice, select_rows
from uwfmil.core.errors import InputError
from uwfmil.core.files import DamagedFile
from uwfmil.core.spreadsheet import read_csv
from uwfmil.mil.covariates.coding import Coding
from uwfmil.mil.saved.encoder_weights import fetched_weights
from uwfmil.mil.saved.ensemble import Ensemble, require_alike
from uwfmil.mil.saved.label_source import LabelSource, label_source_of
from uwfmil.mil.saved.locations import MODELS, sweeps_holding
from uwfmil.mil.saved.model_file import ModelCard, by_array_name, read_card, stored_encoder
from uwfmil.report.results.selection import SELECTED
from uwfmil.workflows.sweep.folder import SweepFolder
from uwfmil.workflows.sweep.steps.head import HeadStep
from uwfmil.workflows.sweep.steps.merge import MergeStep

RUN_NAME = re.compile(r"seed\d+-fold\d+-")


@dataclass(frozen=True)
class ChosenModels:
    """The files of the models to predict with, before anything is loaded."""

    files: list[Path]
    card: ModelCard  # the first's. The others agree with it in all that matters to a prediction
    labels: LabelSource | None  # None where there is no record of what they were trained on
    codings: list[Coding]  # how each of their heads reads each covariate

    @property
    def sweeps_referable(self) -> str | None:
        """The grade that their sweep screens for, while they lie in it."""
        for _, merge in _planned_steps(self.files[0], MergeStep):
            if self.card.target.is_referable(merge.clinical.referable or ""):
                return merge.clinical.referable
        return None

    def at_horizon(self, horizon: float) -> "ChosenModels":
        """The same models of a time to an event, giving its probability by another time."""
        longest = max(read_card(file).decision["times"][-1] for file in self.files)
        if horizon > longest:
            raise InputError(
                f"The patients that this model was calibrated on were followed for {longest:g} at most, so it knows "
                f"nothing of {horizon:g}; give --horizon in the unit of its times."
            )
        assert self.card.labels is not None
        if horizon == self.card.labels.horizon:
            return self
        changes: dict[str, object] = {"labels": self.card.labels.model_copy(update={"horizon": horizon})}
        if self.card.promise:  # its other figures are of its own horizon
            figures = [figure for figure in self.card.promise.figures if figure.metric in self.card.target.metrics]
            changes["promise"] = self.card.promise.model_copy(update={"figures": figures})
        return replace(self, card=self.card.model_copy(update=changes))

    def ensemble(self, device: str, weights: str | None) -> Ensemble:
        return Ensemble(self.files, self.card, device, weights or _weights_in_sweep(self.files[0], self.card))

    def weights_on_disk(self, given: str | None) -> str | None:
        """Their encoder's, fetched now if need be. None where the models or their sweep hold it."""
        model = self.files[0]
        fetched = fetched_weights(self.card, given or _weights_in_sweep(model, self.card), stored_encoder(model))
        if not fetched:
            return None
        paths = {name: str(Path(weights.path).absolute()) for name, weights in fetched.items()}
        return os.pathsep.join(paths.get(name, "") for name in by_array_name(self.card.encoder))


def choose_models(path: Path, choice: Choice) -> ChosenModels:
    files = _model_files(path, choice)
    cards = [read_card(file) for file in files]
    require_alike(cards, from_grid=image_variant(choice.get("variant") or "") == SELECTED)
    labels = next((card.labels for card in cards if card.labels), None)
    codings = [coding for card in cards for coding in card.codings]
    card = cards[0]
    if len(cards) > 1:  # one model's figures are not those of an ensemble
        card = card.model_copy(update={"description": "", "promise": None, "recalibrated_from": ""})
    return ChosenModels(files, card, labels or _labels_in_sweep(files[0]), codings)


def _model_files(path: Path, choice: Choice) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InputError(f"There is no model {path}; give a path from results.csv's model column, or a sweep's folder.")

    folder = path.resolve()
    for sweep in (folder, *sweeps_holding(folder)):
        if (sweep / "results.csv").is_file() and (sweep / MODELS).is_dir():
            files = _current_models(sweep, folder, choice)
            break
    else:
        files = _copied_models(path)
    if not files:
        raise InputError(f"{path} holds no finished models; give a path from results.csv's model column.")
    return files


def _current_models(sweep: Path, folder: Path, choice: Choice) -> list[Path]:
    """Those under `folder` that results.csv names. Others there are of earlier labels or splits."""
    results = read_csv(sweep / "results.csv")
    rows = [row for row in results if row["model"] and (sweep / row["model"]).is_relative_to(folder)]
    baselines = {row["variant"] for row in results if not row["model"]}
    if choice.get("variant") in baselines:
        raise InputError(f"The {ALONE} alone are a baseline, and keep no model; pass --variant NAME+{ALONE}")

    # The summary lists unfinished encoders and variants too, so a finished one is never taken for the one meant.
    summary = read_csv(sweep / "summary.csv") if folder == sweep else []
    summary = [row for row in summary if row["variant"] not in baselines]
    if summary:
        wanted = select_rows(summary, choice)[0]
        rows = [row for row in rows if all(row.get(column) == wanted.get(column) for column in choice)]

    # With a learning curve, the models are those that had the most labels.
    max_fraction = max(map(_label_fraction, summary or rows), default=1)
    rows = [row for row in rows if _label_fraction(row) == max_fraction]
    if not rows:
        return []
    return [sweep / row["model"] for row in select_rows(rows, choice)]


def _label_fraction(row: dict[str, str]) -> float:
    return float(row.get("label_fraction", 1))


def _copied_models(folder: Path) -> list[Path]:
    """A folder copied from a sweep can hold models of earlier labels or splits beside the current ones."""
    files = sorted(folder.glob("*.safetensors"))
    runs = [match[0] for match in (RUN_NAME.match(file.name) for file in files) if match]
    if len(set(runs)) < len(runs):
        raise InputError(f"{folder} has two models for one seed and fold; keep those that results.csv names.")
    return files


def _planned_steps(model: Path, stage: type[Spec]) -> list[tuple[Task, Spec]]:
    """Of the sweep that a model lies in. There are none outside a sweep, or once its state has been purged."""
    sweep = SweepFolder.holding(model)
    if sweep is None:
        return []
    try:
        plan, _ = sweep.ledger.current()
    except DamagedFile:
        return []
    return plan.steps(stage)


def _weights_in_sweep(model: Path, card: ModelCard) -> str | None:
    """While a model lies in its sweep, the weights that the sweep pinned serve, with no network."""
    for _, head in _planned_steps(model, HeadStep):
        weights = head.features.weights
        paths = [member.path for member in weights.members]
        if weights.sha256 == card.encoder.sha256 and all(Path(path).exists() for path in paths):
            return os.pathsep.join(paths)
    return None


def _labels_in_sweep(model: Path) -> LabelSource | None:
    """For a model that does not say what it was trained on. Its sweep still knows."""
    sweep = SweepFolder.holding(model)
    if sweep is None:
        return None
    name = str(model.resolve().relative_to(sweep.out))
    with suppress(FileNotFoundError, DamagedFile):  # the sweep's state has been purged
        for task, head in _planned_steps(model, HeadStep):
            if sweep.ledger.result(task.key).get("model") == name:
                return label_source_of(sweep.cohort(head.cohort).by_target[head.target], head.target)
    return None
