"""The sweep's CSV files."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from uwfmil.cohort.given_splits import PARTS
from uwfmil.core.arrays import Array
from uwfmil.core.errors import listed
from uwfmil.core.files import Json
from uwfmil.core.spreadsheet import write_csv
from uwfmil.report.results.clinical import clinical_rows, decision_rows
from uwfmil.report.results.collected import ArmResults, RunResult, SweepResults, TargetResults
from uwfmil.report.results.comparisons import compare
from uwfmil.report.results.operating import threshold_rows
from uwfmil.stats.bootstrap import Tested

KEYS = ("dataset", "encoder", "variant", "seed", "fold")
METRICS = ("qwk", "auroc", "aupr", "accuracy", "f1", "kappa", "precision", "recall")  # each has a column, used or not
RESULTS = (*KEYS, "model", *METRICS, "best_epoch", "threshold", "note")
CONSTANT = "undefined: the test labels or the predictions do not vary"
SUMMARY = (*KEYS[:3], "metric", "mean", "std", "low", "high", "n", "planned")
COMPARISONS = (
    *("dataset", "metric", "encoder_a", "variant_a", "encoder_b", "variant_b"),
    *("difference", "low", "high", "p", "p_holm", "distinguishable"),
)
CLINICAL = (*KEYS[:3], "level", "group", "metric", "value", "low", "high", "question", "cases", "positives", "note")
THRESHOLDS = (*KEYS, "question", "level", "threshold", "cases", "note")
DECISIONS = (*KEYS[:3], "question", "probability", "net_benefit", "net_benefit_all")
TABLE_FILES = [
    f"{name}.csv"
    for name in (
        *("results", "splits", "predictions", "validation", "rejected", "summary", "comparisons"),
        *("clinical", "thresholds", "decision-curve", "subsets"),
    )
]
UNDEFINED = "undefined: the test images hold one class only"


def write_results(collected: SweepResults, out: Path) -> list[Path]:
    datasets = collected.datasets
    classes = dict.fromkeys(f"p_{name}" for data in datasets for name in data.cohort.classes)
    target = ["target"] if any(data.target_name for data in datasets) else []
    more = [*target, *(["label_fraction"] if any(data.fractions != [1] for data in datasets if data.arms) else [])]
    results = [row for data in datasets for row in _of_each_arm(_results)(data)]
    newer = dict.fromkeys(name for row in results for name in row if name not in (*RESULTS, "target", "label_fraction"))
    write_csv(out / "results.csv", [*RESULTS, *more, *newer], results)
    predictions = (*KEYS, "image", "label", "predicted", *classes, *more)
    tables: dict[str, tuple[Sequence[str], Callable[[TargetResults], Iterable[Json]]]] = {
        "predictions": (predictions, _of_each_arm(partial(_predictions, part=lambda run: run.tested))),
        "validation": (predictions, _of_each_arm(partial(_predictions, part=lambda run: run.held_out))),
        "rejected": (("dataset", "image", "reason", *target), _rejected),
        "summary": ((*SUMMARY, *more), _of_each_arm(_summary)),
        "comparisons": ((*COMPARISONS, *target), compare),
        "clinical": ((*CLINICAL, *more), clinical_rows),
        "thresholds": ((*THRESHOLDS, *more), _of_each_arm(threshold_rows)),
        "decision-curve": ((*DECISIONS, *more), _of_each_arm(decision_rows)),
        "subsets": (("dataset", "seed", "fold", "image", "split", "label_fraction", *target), _subsets),
    }
    for name, (header, rows_of) in tables.items():
        write_csv(out / f"{name}.csv", header, (row for data in datasets for row in rows_of(data)))
    once = {data.dataset: data for data in datasets}.values()  # the targets share their folds
    write_csv(out / "splits.csv", ("dataset", "fold", "image", "patient", "split"), chain(*map(_splits, once)))
    return [out / name for name in TABLE_FILES]


def _of_each_arm(
    rows_of: Callable[[TargetResults, ArmResults], Iterable[Json]],
) -> Callable[[TargetResults], Iterable[Json]]:
    return lambda data: (row for arm in data.every_arm for row in rows_of(data, arm))


def _keys(data: TargetResults, arm: ArmResults, run: RunResult) -> Json:
    return {**data.keys, **arm.keys, "seed": run.seed, "fold": run.fold}


def _results(data: TargetResults, arm: ArmResults) -> Iterator[Json]:
    target = data.cohort.target
    for run in arm.every_run:
        values = {metric: float(data.scores(run, metric)[0]) for metric in (*data.metrics, *target.details())}
        undefined = [metric for metric, value in values.items() if np.isnan(value)]
        if data.baselines:
            values[f"baseline_{data.primary}"] = target.score(data.baselines[run.fold].scored)[data.primary]
        note = f"{listed(undefined)} {UNDEFINED if target.classes else CONSTANT}" if undefined else ""
        told = {"model": run.model, "best_epoch": run.about.get("best_epoch"), "note": note}
        told |= {"val_score": data.validation_score(run), **({"chosen": run.chosen} if run.chosen else {})}
        yield {**_keys(data, arm, run), **values, **told, **target.thresholds(run.about["decision"])}


def _predictions(data: TargetResults, arm: ArmResults, part: Callable[[RunResult], Tested | None]) -> Iterator[Json]:
    cell, columns = data.cohort.target.cell, [f"p_{name}" for name in data.cohort.classes]
    for run in arm.every_run:
        if tested := part(run):
            keys, parts = _keys(data, arm, run), (each.tolist() for each in tested.scored)
            for row, truth, predicted, shares in zip(tested.rows, *parts, strict=True):
                named = {"image": data.cohort.examples[row].name, "label": cell(truth), "predicted": cell(predicted)}
                yield {**keys, **named, **dict(zip(columns, shares, strict=True))}


def _subsets(data: TargetResults) -> Iterator[Json]:
    seeds = sorted({run.seed for arm in data.every_arm for run in arm.every_run})
    smaller = [fraction for fraction in data.fractions if fraction < 1]
    for seed, fold, fraction in itertools.product(seeds, range(len(data.audit.folds)), smaller):
        keys = {**data.keys, "seed": seed, "fold": fold, "label_fraction": fraction}
        for split, rows in zip(PARTS, data.fitted_rows(seed, fold, fraction), strict=False):
            yield from ({**keys, "image": data.cohort.examples[row].name, "split": split} for row in rows)


def summarise(data: TargetResults, arm: ArmResults, metric: str) -> Json:
    found = figures(data, [data.scores(run, metric) for run in arm.runs], arm.planned)
    return {**data.keys, **arm.keys, "metric": metric, **found}


def _summary(data: TargetResults, arm: ArmResults) -> Iterator[Json]:
    rows = [summarise(data, arm, metric) for metric in (*data.metrics, *data.cohort.target.details())]
    yield from rows
    if data.baselines:
        yield rows[0] | {"metric": f"baseline_{data.primary}"} | summarise_baseline(data, data.primary)


def _splits(data: TargetResults) -> Iterator[Json]:
    for (number, fold), part in itertools.product(enumerate(data.shared_audit.folds), PARTS):
        known = {"dataset": data.dataset, "fold": number, "split": part}
        for example in (data.cohort.examples[row] for row in fold[part]):
            yield {**known, "image": example.name, "patient": example.patient}


def _rejected(data: TargetResults) -> Iterator[Json]:
    for image, reason in data.left_out:
        yield {**data.keys, "image": image, "reason": reason}


def figures(data: TargetResults, runs: Sequence[Array], planned: int) -> Json:
    """From each run's score on its test set and then on the resamples."""
    values = [value for run in runs if np.isfinite(value := float(run[0]))]
    mean, low, high, _ = data.resampler.of_runs(runs if values else [])
    std = float(np.std(values, ddof=1)) if len(values) > 1 else np.nan
    return {"mean": mean, "std": std, "low": low, "high": high, "n": len(values), "planned": planned}


def summarise_baseline(data: TargetResults, metric: str) -> Json:
    return figures(data, [data.resampled(tested)[metric] for tested in data.baselines], len(data.baselines))
