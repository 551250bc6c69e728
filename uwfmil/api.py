"""The Python API. Import these names from `uwfmil`; docs/python.md describes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from uwfmil.cohort.settings import Dataset
from uwfmil.core.errors import InputError
from uwfmil.core.spreadsheet import read_csv

if TYPE_CHECKING:
    from uwfmil.mil.saved.ensemble import Ensemble

StrPath = str | PathLike[str]
TEXT = {"dataset", "encoder", "variant", "model", "note", "image", "label", "predicted", "patient", "split", "metric"}
TEXT |= {"encoder_a", "variant_a", "encoder_b", "variant_b", "distinguishable", "target", "chosen"}


@dataclass(frozen=True)
class Results:
    """A sweep's tables. Names and labels are text, and an undefined number is NaN."""

    folder: Path
    runs: pd.DataFrame
    summary: pd.DataFrame
    predictions: pd.DataFrame
    splits: pd.DataFrame
    comparisons: pd.DataFrame


def load_results(folder: StrPath) -> Results:
    """Reads the tables of the sweep in `folder`."""
    place = Path(folder)
    if not (place / "results.csv").is_file():
        raise InputError(f"There is no {place / 'results.csv'}; give the folder of a sweep that has been merged.")
    names = ("results", "summary", "predictions", "splits", "comparisons")
    results = Results(place, *(_frame(place / f"{name}.csv") for name in names))
    if not results.predictions.columns.str.startswith("p_").any():  # every target is a number
        for column in ("label", "predicted"):
            results.predictions[column] = [float(text) for text in results.predictions[column]]
    return results


def _frame(path: Path) -> pd.DataFrame:
    header = pd.read_csv(path, nrows=0).columns
    frame = pd.DataFrame(read_csv(path), columns=header)
    for column in header.difference(list(TEXT)):
        # Python's own parser, since pandas' fast one can be a last digit out.
        frame[column] = [float(text or "nan") for text in frame[column]]
    return frame.astype(dict.fromkeys(header.intersection(["seed", "fold", "n", "planned"]), int))


def run_study(
    study: StrPath | None = None,
    *,
    data: StrPath | None = None,
    out: StrPath = "runs/sweep",
    settings: Mapping[str, Any] | None = None,
    cache: StrPath | None = None,
    device: str = "auto",
    slurm: bool = False,
    profile: StrPath | None = None,
    report: bool = True,
    targets: Sequence[str] | None = None,
    task: str | None = None,
) -> Results:
    """Does what `uwfmil sweep --wait` does. `settings` takes dotted keys, as --set does."""
    from uwfmil.workflows.launch import Launch, raise_if_failed
    from uwfmil.workflows.sweep.definition import resolve_study
    from uwfmil.workflows.sweep.start import run_sweep

    columns = [targets] if isinstance(targets, str) else list(targets or ())
    flags = {
        name: value for name, value in {"source": str(data or ""), "targets": columns, "task": task}.items() if value
    }
    definition = resolve_study(Path(study) if study else None, flags, settings or {})
    launch = Launch(slurm=slurm, wait=True, profile=Path(profile) if profile else None, device=device)
    run_sweep(definition, Path(out), Path(cache) if cache else None, launch, report)
    raise_if_failed(Path(out))
    return load_results(out)


class Model:
    """A trained model or an ensemble of them. Get one from `load_model`."""

    def __init__(self, ensemble: "Ensemble") -> None:
        self._ensemble = ensemble

    @property
    def classes(self) -> list[str]:
        return list(self._ensemble.card.classes)

    def predict(self, images: StrPath | Sequence[StrPath]) -> pd.DataFrame:
        """The table of `uwfmil predict`, for a folder, a table, an image or a list of images."""
        from uwfmil.commands.predict import list_inputs, predict_listed

        sources = [Path(images)] if isinstance(images, str | PathLike) else [Path(image) for image in images]
        if not sources:
            raise InputError("There are no images to predict; give at least one.")
        spec, card = Dataset(source=""), self._ensemble.card
        result = predict_listed(
            self._ensemble, list_inputs(sources, spec, card.columns), spec, card.method.images, None
        )
        numbers = () if card.classes else ("predicted", "label")
        blank = {column: "" for column in result.columns if not column.startswith("p_") and column not in numbers}
        blank.pop("referable_probability", None)
        return pd.DataFrame([blank | row for row in result.rows], columns=result.columns)


def load_model(
    path: StrPath,
    *,
    dataset: str | None = None,
    encoder: str | None = None,
    variant: str | None = None,
    device: str = "auto",
    weights: StrPath | None = None,
    target: str | None = None,
) -> Model:
    """A model's file, or the ensemble of a sweep's seeds and folds."""
    from uwfmil.commands.choose import open_models

    choice = {"dataset": dataset, "encoder": encoder, "variant": variant, "target": target}
    return Model(open_models(Path(path), choice, device, str(weights) if weights else None))
