"""The Python API. Import these names from `uwfmil`; docs/python.md describes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from uwfmil.cohort.settings import Dataset
from uwfmil.core.errors import InputError
from uwfmil.core.messages import say
from uwfmil.core.spreadsheet import read_csv
from uwfmil.targets.registry import TARGETS

if TYPE_CHECKING:
    from uwfmil.mil.covariates.coding import Coding
    from uwfmil.mil.saved.ensemble import Ensemble
    from uwfmil.mil.saved.label_source import LabelSource

StrPath = str | PathLike[str]

# In a sweep's tables. Every other column is a float.
TEXT_COLUMNS = [
    *("dataset", "target", "encoder", "variant", "model", "chosen", "note", "metric"),
    *("image", "label", "predicted", "patient", "eye", "visit", "split"),
    *("encoder_a", "variant_a", "encoder_b", "variant_b", "distinguishable"),
]
INTEGER_COLUMNS = ["seed", "fold", "n", "planned"]


@dataclass(frozen=True)
class Results:
    """A sweep's tables. Names and labels are text, and an undefined number is NaN."""

    folder: Path
    runs: pd.DataFrame
    summary: pd.DataFrame
    predictions: pd.DataFrame
    splits: pd.DataFrame
    comparisons: pd.DataFrame


def _labels_are_numbers(summary: pd.DataFrame) -> bool:
    """Whether that holds for every target of the sweep. The tables name a target's metrics, and not its kind."""
    metrics = {metric for kind in TARGETS.values() if kind.label_is_number for metric in kind.metrics}
    return all(metric.removeprefix("baseline_") in metrics for metric in summary.metric)


def load_results(folder: StrPath) -> Results:
    """Reads the tables of the sweep in `folder`."""
    sweep = Path(folder)
    if not (sweep / "results.csv").is_file():
        raise InputError(f"There is no {sweep / 'results.csv'}; give the folder of a sweep that has been merged.")

    predictions = _read_frame(sweep / "predictions.csv")
    summary = _read_frame(sweep / "summary.csv")
    if _labels_are_numbers(summary):
        for column in ("label", "predicted"):
            predictions[column] = [float(text) for text in predictions[column]]
    return Results(
        folder=sweep,
        runs=_read_frame(sweep / "results.csv"),
        summary=summary,
        predictions=predictions,
        splits=_read_frame(sweep / "splits.csv"),
        comparisons=_read_frame(sweep / "comparisons.csv"),
    )


def _read_frame(path: Path) -> pd.DataFrame:
    header = pd.read_csv(path, nrows=0).columns
    frame = pd.DataFrame(read_csv(path), columns=header)
    for column in header.difference(TEXT_COLUMNS):
        # Python's own parser, since pandas' fast one can be a last digit out.
        frame[column] = [float(text or "nan") for text in frame[column]]
    return frame.astype(dict.fromkeys(header.intersection(INTEGER_COLUMNS), int))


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

    dataset: dict[str, Any] = {}
    if data:
        dataset["source"] = str(data)
    if targets:
        dataset["targets"] = [targets] if isinstance(targets, str) else list(targets)
    if task:
        dataset["task"] = task

    resolved = resolve_study(_optional_path(study), dataset, settings or {})
    launch = Launch(slurm=slurm, wait=True, profile=_optional_path(profile), device=device)
    run_sweep(resolved, Path(out), _optional_path(cache), launch, report)
    raise_if_failed(Path(out))
    return load_results(out)


def _optional_path(path: StrPath | None) -> Path | None:
    return Path(path) if path else None


class Model:
    """A trained model, or an ensemble of them. Get one from `load_model`."""

    def __init__(self, ensemble: "Ensemble", labels: "LabelSource | None", codings: "list[Coding]") -> None:
        self._ensemble = ensemble
        self._labels = labels
        self._codings = codings

    @property
    def classes(self) -> list[str]:
        return list(self._ensemble.card.classes)

    def predict(self, images: StrPath | Sequence[StrPath]) -> pd.DataFrame:
        """The table of `uwfmil predict`, for a folder, a table, an image or a list of images."""
        from uwfmil.workflows.predict.examples import list_examples
        from uwfmil.workflows.predict.inputs import find_truth, list_inputs
        from uwfmil.workflows.predict.reading import ExampleReader
        from uwfmil.workflows.predict.table import predict_table

        if isinstance(images, str | PathLike):
            images = [images]
        sources = [Path(image) for image in images]
        if not sources:
            raise InputError("There are no images to predict; give at least one.")

        card = self._ensemble.card
        spec = Dataset(source="")
        listing = list_inputs(sources, spec, self._labels, self._codings)
        truth = find_truth(listing, spec, card.target, self._labels)
        examples = list_examples(listing, truth, card)
        for note in filter(None, [*listing.notes, truth.note]):
            say(note)
        table = predict_table(ExampleReader(self._ensemble, card.method.images), examples, listing.spec)

        # A missing number is NaN, and missing text is empty.
        numbers = {"referable_probability", *(f"p_{name}" for name in card.classes)}
        if card.target.label_is_number:
            numbers |= {"predicted", "label"}
        if card.target.needs_time:
            numbers |= {"predicted", "risk", "horizon", "event_probability", "time"}
        blanks = {column: "" for column in table.columns if column not in numbers}
        return pd.DataFrame([blanks | row for row in table.rows], columns=table.columns)

    def bundle(self, out: StrPath) -> float:
        """Writes it as one ONNX file, as `uwfmil bundle` does. Returns the check's largest difference from predict."""
        from uwfmil.commands.bundle.write import write_onnx

        return write_onnx(self._ensemble, Path(out))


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
    from uwfmil.workflows.predict.choose import choose_models

    choice = {"dataset": dataset, "encoder": encoder, "variant": variant, "target": target}
    chosen = choose_models(Path(path), choice)
    ensemble = chosen.ensemble(device, str(weights) if weights else None)
    _ = ensemble.networks  # loaded now, so that missing weights fail here and not at the first image
    return Model(ensemble, chosen.labels, chosen.codings)
