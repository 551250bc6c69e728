"""The CSV files at the top of a sweep's folder."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from uwfmil.cohort.given_splits import PARTS
from uwfmil.cohort.units import identifying_cells, identifying_columns
from uwfmil.core.errors import listed
from uwfmil.core.files import Json
from uwfmil.core.spreadsheet import write_csv
from uwfmil.report.results.clinical import clinical_rows, decision_rows
from uwfmil.report.results.collected import ArmResults, RunResult, SweepResults, TargetResults
from uwfmil.report.results.comparisons import compare
from uwfmil.report.results.graders import grader_comparisons, grader_rows
from uwfmil.report.results.mistakes import ranking
from uwfmil.report.results.operating import threshold_rows
from uwfmil.report.results.summary import summary_rows
from uwfmil.report.results.survival import horizon_rows
from uwfmil.stats.bootstrap import Tested

TABLE_FILES = [
    "results.csv",
    "splits.csv",
    "predictions.csv",
    "validation.csv",
    "rejected.csv",
    "summary.csv",
    "comparisons.csv",
    "clinical.csv",
    "thresholds.csv",
    "decision-curve.csv",
    "subsets.csv",
    "errors.csv",
    "grader-comparisons.csv",
]

# The columns that each file always has. Those that only some studies need go after them.
ARM_KEYS = ("dataset", "encoder", "variant")
RUN_KEYS = (*ARM_KEYS, "seed", "fold")
METRICS = ("qwk", "auroc", "aupr", "accuracy", "f1", "kappa", "precision", "recall")
RESULTS = (*RUN_KEYS, "model", *METRICS, "best_epoch", "threshold", "note")
PREDICTIONS = (*RUN_KEYS, "image", "label", "predicted")
SUMMARY = (*ARM_KEYS, "metric", "mean", "std", "low", "high", "n", "planned")
PAIR_KEYS = ("dataset", "metric", "encoder_a", "variant_a", "encoder_b", "variant_b")
COMPARISONS = (*PAIR_KEYS, "difference", "low", "high", "p", "p_holm", "distinguishable")
CLINICAL = (*ARM_KEYS, "level", "group", "metric", "value", "low", "high", "question", "cases", "positives", "note")
GRADER_KEYS = (*ARM_KEYS, "grader", "level", "question", "metric")
GRADER_COMPARISONS = (*GRADER_KEYS, "cases", "model_value", "grader_value", "difference", "low", "high", "p")
THRESHOLDS = (*RUN_KEYS, "question", "level", "threshold", "cases", "note")
DECISIONS = (*ARM_KEYS, "question", "probability", "net_benefit", "net_benefit_all")
REJECTED = ("dataset", "image", "reason")
SUBSETS = ("dataset", "seed", "fold", "image", "split", "label_fraction")
ERRORS = (*ARM_KEYS, "image", "label", "predicted", "doubt", "seeds", "seeds_wrong")
SPLITS = ("dataset", "fold", "image", "patient", "split")


def write_results(collected: SweepResults, out: Path) -> list[Path]:
    datasets = collected.datasets

    def of_each_target(rows_of: Callable[[TargetResults], Iterable[Json]]) -> Iterator[Json]:
        for data in datasets:
            yield from rows_of(data)

    def of_each_arm(rows_of: Callable[[TargetResults, ArmResults], Iterable[Json]]) -> Iterator[Json]:
        for data in datasets:
            for arm in data.every_arm:
                yield from rows_of(data, arm)

    target_key = []
    if any(data.target_name for data in datasets):
        target_key.append("target")
    more_keys = list(target_key)
    if any(data.fractions != [1] for data in datasets if data.arms):
        more_keys.append("label_fraction")
    probabilities = dict.fromkeys(column for data in datasets for column in _probability_columns(data))
    predictions = [*PREDICTIONS, *probabilities, *more_keys]
    if any(data.cohort.target.needs_time for data in datasets):
        predictions += ["time", "risk"]
    predictions += dict.fromkeys(column for data in datasets for column in identifying_columns(data.cohort.spec))

    results = list(of_each_arm(_result_rows))
    write_csv(out / "results.csv", [*RESULTS, *more_keys, *_further_columns(results)], results)
    write_csv(out / "predictions.csv", predictions, of_each_arm(_test_rows))
    write_csv(out / "validation.csv", predictions, of_each_arm(_validation_rows))
    write_csv(out / "rejected.csv", [*REJECTED, *target_key], of_each_target(_rejected_rows))
    write_csv(out / "summary.csv", [*SUMMARY, *more_keys], of_each_arm(summary_rows))
    write_csv(out / "comparisons.csv", [*COMPARISONS, *target_key], of_each_target(compare))
    clinical = itertools.chain(of_each_target(clinical_rows), of_each_target(horizon_rows), of_each_target(grader_rows))
    write_csv(out / "clinical.csv", [*CLINICAL, *more_keys], clinical)
    write_csv(out / "grader-comparisons.csv", [*GRADER_COMPARISONS, *target_key], of_each_target(grader_comparisons))
    write_csv(out / "thresholds.csv", [*THRESHOLDS, *more_keys], of_each_arm(threshold_rows))
    write_csv(out / "decision-curve.csv", [*DECISIONS, *more_keys], of_each_arm(decision_rows))
    write_csv(out / "subsets.csv", [*SUBSETS, *target_key], of_each_target(_subset_rows))
    write_csv(out / "errors.csv", [*ERRORS, *predictions[len(PREDICTIONS) :]], of_each_arm(_error_rows))
    write_csv(out / "splits.csv", SPLITS, _split_rows(datasets))
    return [out / name for name in TABLE_FILES]


def _probability_columns(data: TargetResults) -> list[str]:
    return [f"p_{name}" for name in data.cohort.classes]


def _further_columns(results: list[Json]) -> list[str]:
    """Those of results.csv that depend on the kind of target, or on a grid."""
    columns = dict.fromkeys(name for row in results for name in row)
    return [name for name in columns if name not in (*RESULTS, "target", "label_fraction")]


def _run_keys(data: TargetResults, arm: ArmResults, run: RunResult) -> Json:
    return {**data.keys, **arm.keys, "seed": run.seed, "fold": run.fold}


def _result_rows(data: TargetResults, arm: ArmResults) -> Iterator[Json]:
    target = data.cohort.target
    for run in arm.every_run:
        scores = {metric: float(data.scores(run, metric)[0]) for metric in (*data.metrics, *target.details())}
        row = _run_keys(data, arm, run) | scores
        if data.baselines:
            row[f"baseline_{data.primary}"] = target.score(data.baselines[run.fold].scored)[data.primary]
        row["model"] = run.model
        row["best_epoch"] = run.about.get("best_epoch")
        row["note"] = _why_undefined(data, scores)
        row["val_score"] = data.validation_score(run)
        if run.chosen:
            row["chosen"] = run.chosen
        yield row | target.thresholds(run.about["decision"])


def _why_undefined(data: TargetResults, scores: dict[str, float]) -> str:
    undefined = [metric for metric, value in scores.items() if np.isnan(value)]
    if not undefined:
        return ""
    if data.cohort.target.has_classes:
        return f"{listed(undefined)} undefined: the test images hold one class only"
    if data.cohort.target.needs_time:
        return f"{listed(undefined)} undefined: nobody in the test set was followed beyond an event"
    return f"{listed(undefined)} undefined: the test labels or the predictions do not vary"


def _test_rows(data: TargetResults, arm: ArmResults) -> Iterator[Json]:
    for run in arm.every_run:
        yield from _prediction_rows(data, _run_keys(data, arm, run), run.tested)


def _validation_rows(data: TargetResults, arm: ArmResults) -> Iterator[Json]:
    for run in arm.every_run:
        if run.held_out:
            yield from _prediction_rows(data, _run_keys(data, arm, run), run.held_out)


def _error_rows(data: TargetResults, arm: ArmResults) -> Iterator[Json]:
    if not arm.runs:
        return
    ranked = ranking(data, arm)
    rows = _prediction_rows(data, data.keys | arm.keys, Tested(ranked.rows, ranked.scored))
    for row, doubt, seeds, seeds_wrong in zip(rows, ranked.doubt, ranked.seeds, ranked.seeds_wrong, strict=True):
        row["doubt"] = float(doubt)
        row["seeds"] = int(seeds)
        if data.cohort.target.has_classes:
            row["seeds_wrong"] = int(seeds_wrong)
        yield row


def _prediction_rows(data: TargetResults, keys: Json, tested: Tested) -> Iterator[Json]:
    target = data.cohort.target
    columns = _probability_columns(data)
    fields = [field.tolist() for field in tested.scored]
    for row, truth, predicted, probabilities in zip(tested.rows, *fields, strict=True):
        yield {
            **keys,
            "image": data.cohort.examples[row].name,
            **identifying_cells(data.cohort.examples[row], data.cohort.spec),
            "label": target.cell(truth),
            "predicted": target.cell(predicted),
            **dict(zip(columns, probabilities, strict=True)),
            **target.label_cells(truth),
            **target.prediction_cells(predicted, probabilities),
        }


def _rejected_rows(data: TargetResults) -> Iterator[Json]:
    for image, reason in data.left_out:
        yield {**data.keys, "image": image, "reason": reason}


def _subset_rows(data: TargetResults) -> Iterator[Json]:
    """The examples that each run with fewer labels was fitted to."""
    seeds = sorted({run.seed for arm in data.every_arm for run in arm.every_run})
    folds = range(len(data.audit.folds))
    fractions = [fraction for fraction in data.fractions if fraction < 1]
    for seed, fold, fraction in itertools.product(seeds, folds, fractions):
        keys = {**data.keys, "seed": seed, "fold": fold, "label_fraction": fraction}
        for split, rows in zip(("train", "val"), data.fitted_rows(seed, fold, fraction), strict=True):
            for row in rows:
                yield {**keys, "image": data.cohort.examples[row].name, "split": split}


def _split_rows(datasets: Sequence[TargetResults]) -> Iterator[Json]:
    one_of_each = {data.dataset: data for data in datasets}  # a data set's targets share their folds
    for data in one_of_each.values():
        for (number, fold), split in itertools.product(enumerate(data.shared_audit.folds), PARTS):
            keys = {"dataset": data.dataset, "fold": number, "split": split}
            for row in fold[split]:
                example = data.cohort.examples[row]
                yield {**keys, "image": example.name, "patient": example.patient}
