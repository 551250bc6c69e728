"""The sweep's CSV files."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from uwfmil.cohort.splits import PARTS
from uwfmil.core.files import Json
from uwfmil.core.spreadsheet import write_csv
from uwfmil.report.collected import ArmResults, Collected, Data, RunResult
from uwfmil.report.comparisons import compare
from uwfmil.stats.metrics import METRICS

KEYS = ("dataset", "encoder", "variant", "seed", "fold")
SUMMARY = (*KEYS[:3], "metric", "mean", "std", "low", "high", "n", "planned")
COMPARISONS = (
    *("dataset", "metric", "encoder_a", "variant_a", "encoder_b", "variant_b"),
    *("difference", "low", "high", "p", "p_holm", "distinguishable"),
)
UNDEFINED = "undefined: the test images hold one class only"


def write_results(collected: Collected, out: Path) -> list[Path]:
    datasets = collected.datasets
    classes = dict.fromkeys(f"p_{name}" for data in datasets for name in data.cohort.classes)
    tables = {
        "results": ((*KEYS, "model", *METRICS, "best_epoch", "threshold", "note"), _results),
        "predictions": ((*KEYS, "image", "label", "predicted", *classes), _predictions),
        "splits": (("dataset", "fold", "image", "patient", "split"), _splits),
        "rejected": (("dataset", "image", "reason"), _rejected),
        "summary": (SUMMARY, summary_rows),
        "comparisons": (COMPARISONS, compare),
    }
    for name, (columns, rows_of) in tables.items():
        write_csv(out / f"{name}.csv", columns, (row for data in datasets for row in rows_of(data)))
    return [out / f"{name}.csv" for name in tables]


def _runs(data: Data) -> Iterator[tuple[Json, RunResult]]:
    for arm in data.arms:
        for run in arm.runs:
            arm_keys = {"dataset": data.name, "encoder": arm.encoder, "variant": arm.variant}
            yield {**arm_keys, "seed": run.seed, "fold": run.fold}, run


def _results(data: Data) -> Iterator[Json]:
    for keys, run in _runs(data):
        values = {metric: float(data.scores(run, metric)[0]) for metric in data.metrics}
        undefined = [metric for metric, value in values.items() if np.isnan(value)]
        yield {
            **keys,
            **values,
            "model": run.model,
            "best_epoch": run.about.get("best_epoch"),
            "threshold": run.about["decision"]["threshold"],
            "note": f"{', '.join(undefined)} {UNDEFINED}" if undefined else "",
        }


def _predictions(data: Data) -> Iterator[Json]:
    classes = data.cohort.classes
    columns = [f"p_{name}" for name in classes]
    for keys, run in _runs(data):
        for row, truth, predicted, shares in zip(
            run.tested.rows, *(a.tolist() for a in run.tested.scored), strict=True
        ):
            named = {"image": data.cohort.samples[row].name, "label": classes[truth], "predicted": classes[predicted]}
            yield {**keys, **named, **dict(zip(columns, shares, strict=True))}


def _splits(data: Data) -> Iterator[Json]:
    for number, fold in enumerate(data.audit.folds):
        for part in PARTS:
            for sample in (data.cohort.samples[row] for row in fold[part]):
                yield {
                    "dataset": data.name,
                    "fold": number,
                    "image": sample.name,
                    "patient": sample.patient,
                    "split": part,
                }


def _rejected(data: Data) -> Iterator[Json]:
    for image, reason in [*data.cohort.left_out, *data.audit.rejected]:
        yield {"dataset": data.name, "image": image, "reason": reason}


def summarise(data: Data, arm: ArmResults, metric: str) -> Json:
    values = [value for run in arm.runs if np.isfinite(value := float(data.scores(run, metric)[0]))]
    row = {"dataset": data.name, "encoder": arm.encoder, "variant": arm.variant, "metric": metric}
    row_counts = {"n": len(values), "planned": arm.planned}
    if not values:
        return {**row, **dict.fromkeys(("mean", "std", "low", "high"), np.nan), **row_counts}
    mean, low, high, _ = data.resampler.interval(data.mean_scores(arm.runs, metric))
    std = float(np.std(values, ddof=1)) if len(values) > 1 else np.nan
    return {**row, "mean": mean, "std": std, "low": low, "high": high, **row_counts}


def summary_rows(data: Data) -> list[Json]:
    return [summarise(data, arm, metric) for arm in data.arms for metric in data.metrics]
