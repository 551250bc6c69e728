"""A sweep's results with no images, from outputs that a test makes up."""

from dataclasses import asdict

import numpy as np
from support import numbered_example

from uwfmil.cohort.audit import Audit
from uwfmil.cohort.cohort import Cohort
from uwfmil.cohort.settings import Dataset
from uwfmil.core.arrays import write_arrays
from uwfmil.core.spreadsheet import read_csv
from uwfmil.method import Method
from uwfmil.report.results.collected import ArmResults, SweepResults, TargetResults
from uwfmil.report.settings import Report
from uwfmil.report.tables.csv_files import write_results

FOLDS = 3


def cohort_results(task, classes, labels):
    """With no arm yet. A patient has two images."""
    rows = np.arange(len(labels))
    patients = rows // 2
    examples = [numbered_example(row, label, f"p{row // 2}") for row, label in enumerate(np.array(labels).tolist())]
    folds = []
    for fold in range(FOLDS):
        is_tested = patients % FOLDS == fold
        folds.append({"train": rows[~is_tested].tolist(), "val": [], "test": rows[is_tested].tolist()})
    audit = Audit(rows.tolist(), groups=patients.tolist(), folds=folds)
    return TargetResults("d", "", Cohort(Dataset(source="t"), list(classes), task, examples), audit, [], [], 200)


def written(data, folder, name):
    """The rows of one of the sweep's tables."""
    write_results(SweepResults([data], [], Report(), "", {}), folder)
    return read_csv(folder / name)


def add_arm(data, folder, predict, seeds=1):
    """`predict(seed, training rows, test rows)` gives the test rows' outputs, and the rule that decides on them."""
    name = f"e{len(data.every_arm)}"
    runs = []
    for seed in range(seeds):
        for fold, split in enumerate(data.audit.folds):
            outputs, rule = predict(seed, np.array(split["train"]), np.array(split["test"]))
            arrays = {"probabilities": rule.probabilities(outputs), "predicted": rule.predicted(outputs)}
            path = folder / f"{name}-{seed}-{fold}.safetensors"
            write_arrays(path, {"outputs": outputs, **arrays}, {"decision": asdict(rule), "history": []})
            runs.append(data.read_run(seed, fold, 1.0, "", path))
    arm = ArmResults(name, "default", Method(), None, True, len(runs), runs)
    data.every_arm.append(arm)
    return arm
