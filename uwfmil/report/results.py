"""The sweep's CSV files."""

import itertools
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from uwfmil.cohort.given_splits import PARTS
from uwfmil.core.arrays import Array
from uwfmil.core.errors import listed
from uwfmil.core.files import Json
from uwfmil.core.spreadsheet import write_csv
from uwfmil.report.collected import ArmResults, Collected, Data, RunResult
from uwfmil.report.comparisons import compare
from uwfmil.stats.bootstrap import Estimate, mean_of_runs

KEYS = ("dataset", "encoder", "variant", "seed", "fold")
METRICS = ("qwk", "auroc", "aupr", "accuracy", "f1", "kappa", "precision", "recall")  # each has a column, used or not
RESULTS = (*KEYS, "model", *METRICS, "best_epoch", "threshold", "note")
CONSTANT = "undefined: the test labels or the predictions do not vary"
SUMMARY = (*KEYS[:3], "metric", "mean", "std", "low", "high", "n", "planned")
COMPARISONS = (
    *("dataset", "metric", "encoder_a", "variant_a", "encoder_b", "variant_b"),
    *("difference", "low", "high", "p", "p_holm", "distinguishable"),
)
UNDEFINED = "undefined: the test images hold one class only"


def write_results(collected: Collected, out: Path) -> list[Path]:
    datasets = collected.datasets
    classes = dict.fromkeys(f"p_{name}" for data in datasets for name in data.cohort.classes)
    target = ["target"] if any(data.target_name for data in datasets) else []
    results = [row for data in datasets for row in _results(data)]
    newer = dict.fromkeys(name for row in results for name in row if name not in (*RESULTS, "target"))
    write_csv(out / "results.csv", [*RESULTS, *target, *newer], results)
    tables = {
        "predictions": ((*KEYS, "image", "label", "predicted", *classes, *target), _predictions),
        "rejected": (("dataset", "image", "reason", *target), _rejected),
        "summary": ((*SUMMARY, *target), summary_rows),
        "comparisons": ((*COMPARISONS, *target), compare),
    }
    for name, (header, rows_of) in tables.items():
        write_csv(out / f"{name}.csv", header, (row for data in datasets for row in rows_of(data)))
    once = {data.dataset: data for data in datasets}.values()  # the targets share their folds
    write_csv(out / "splits.csv", ("dataset", "fold", "image", "patient", "split"), chain(*map(_splits, once)))
    return [out / f"{name}.csv" for name in ("results", "splits", *tables)]


def _runs(data: Data) -> Iterator[tuple[Json, RunResult]]:
    for arm in data.arms:
        for run in arm.runs:
            yield {**data.keys, "encoder": arm.encoder, "variant": arm.variant, "seed": run.seed, "fold": run.fold}, run


def _results(data: Data) -> Iterator[Json]:
    target = data.cohort.target
    for keys, run in _runs(data):
        values = {metric: float(data.scores(run, metric)[0]) for metric in (*data.metrics, *target.details())}
        undefined = [metric for metric, value in values.items() if np.isnan(value)]
        if data.baselines:
            values[f"baseline_{data.primary}"] = target.score(data.baselines[run.fold].scored)[data.primary]
        note = f"{listed(undefined)} {UNDEFINED if target.classes else CONSTANT}" if undefined else ""
        told = {"model": run.model, "best_epoch": run.about.get("best_epoch"), "note": note}
        yield {**keys, **values, **told, **target.thresholds(run.about["decision"])}


def _predictions(data: Data) -> Iterator[Json]:
    cell, columns = data.cohort.target.cell, [f"p_{name}" for name in data.cohort.classes]
    for keys, run in _runs(data):
        parts = (part.tolist() for part in run.tested.scored)
        for row, truth, predicted, shares in zip(run.tested.rows, *parts, strict=True):
            named = {"image": data.cohort.samples[row].name, "label": cell(truth), "predicted": cell(predicted)}
            yield {**keys, **named, **dict(zip(columns, shares, strict=True))}


def _splits(data: Data) -> Iterator[Json]:
    for (number, fold), part in itertools.product(enumerate(data.shared_audit.folds), PARTS):
        known = {"dataset": data.dataset, "fold": number, "split": part}
        for sample in (data.cohort.samples[row] for row in fold[part]):
            yield {**known, "image": sample.name, "patient": sample.patient}


def _rejected(data: Data) -> Iterator[Json]:
    for image, reason in data.left_out:
        yield {**data.keys, "image": image, "reason": reason}


def figures(data: Data, runs: Sequence[Array], planned: int) -> Json:
    """From each run's score on its test set and then on the resamples."""
    values = [value for run in runs if np.isfinite(value := float(run[0]))]
    mean, low, high, _ = data.resampler.interval(mean_of_runs(runs)) if values else Estimate(np.nan, np.nan, np.nan)
    std = float(np.std(values, ddof=1)) if len(values) > 1 else np.nan
    return {"mean": mean, "std": std, "low": low, "high": high, "n": len(values), "planned": planned}


def summarise(data: Data, arm: ArmResults, metric: str) -> Json:
    found = figures(data, [data.scores(run, metric) for run in arm.runs], arm.planned)
    return {**data.keys, "encoder": arm.encoder, "variant": arm.variant, "metric": metric, **found}


def summarise_baseline(data: Data, metric: str) -> Json:
    return figures(data, [data.resampled(tested)[metric] for tested in data.baselines], len(data.baselines))


def summary_rows(data: Data) -> Iterator[Json]:
    for arm in data.arms:
        rows = [summarise(data, arm, metric) for metric in (*data.metrics, *data.cohort.target.details())]
        yield from rows
        if data.baselines:
            yield rows[0] | {"metric": f"baseline_{data.primary}"} | summarise_baseline(data, data.primary)
