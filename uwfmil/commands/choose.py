"""Finds the models that a path and a choice stand for."""

import re
from pathlib import Path

from uwfmil.core.choice import Choice, select_rows
from uwfmil.core.errors import InputError
from uwfmil.core.machine import resolve_device
from uwfmil.core.spreadsheet import read_csv
from uwfmil.mil.saved.ensemble import Ensemble
from uwfmil.mil.saved.locations import MODELS, sweeps_holding
from uwfmil.mil.saved.model_file import read_card
from uwfmil.report.results.selection import SELECTED
from uwfmil.workflows.sweep.folder import SweepFolder
from uwfmil.workflows.sweep.steps.head import HeadStep


def open_models(model: Path, choice: Choice, device: str, weights: str | None) -> Ensemble:
    files, is_chosen = model_files(model, choice), choice.get("variant") == SELECTED
    return Ensemble(files, resolve_device(device), weights or local_weights(files[0]), chosen=is_chosen)


def model_files(model: Path, choice: Choice) -> list[Path]:
    """A model's file, a folder of them, or a sweep, whose results.csv says which models are current."""
    if model.is_file():
        return [model]
    if not model.is_dir():
        raise InputError(
            f"There is no model {model}; give a path from results.csv's model column, or the sweep's folder."
        )
    inside = model.resolve()
    holders = (inside, *sweeps_holding(inside))
    sweep = next((out for out in holders if (out / "results.csv").is_file() and (out / MODELS).is_dir()), None)
    if not (files := _current_models(sweep, inside, choice) if sweep else _loose_models(model)):
        raise InputError(f"{model} holds no finished models; give a path from results.csv's model column.")
    return files


def _current_models(sweep: Path, inside: Path, choice: Choice) -> list[Path]:
    rows = [row for row in read_csv(sweep / "results.csv") if (sweep / row["model"]).is_relative_to(inside)]
    summary = read_csv(sweep / "summary.csv") if inside == sweep else []
    if summary:  # the summary has unfinished arms too, so another never stands in for the one meant
        arm = select_rows(summary, choice)[0]
        rows = [row for row in rows if all(row.get(column) == arm.get(column) for column in choice)]
    # With a learning curve, the models are those that had the most labels.
    most = max((float(row.get("label_fraction", 1)) for row in summary or rows), default=1)
    rows = [row for row in rows if float(row.get("label_fraction", 1)) == most]
    return [sweep / row["model"] for row in select_rows(rows, choice)] if rows else []


def _loose_models(folder: Path) -> list[Path]:
    """A folder copied from a sweep can hold models of earlier labels or splits beside the current ones."""
    files = sorted(folder.glob("*.safetensors"))
    runs = [match[0] for file in files if (match := re.match(r"seed\d+-fold\d+-", file.name))]
    if len(set(runs)) < len(runs):
        raise InputError(f"{folder} has two models for one seed and fold; keep those that results.csv names.")
    return files


def local_weights(model: Path) -> str | None:
    """While a model lies in its sweep, the weights that the sweep pinned serve, with no network."""
    folder, sha256 = SweepFolder.holding(model), read_card(model).encoder.sha256
    pinned = (head.features.weights for _, head in folder.ledger.current()[0].steps(HeadStep)) if folder else ()
    return next((each.path for each in pinned if each.sha256 == sha256 and Path(each.path).exists()), None)
