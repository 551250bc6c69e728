"""The report's figures where each fold is small. The predictions are simulated, so nothing is trained."""

from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit
from sklearn import metrics as reference
from support import numbered_example

from uwfmil.cohort.audit import Audit
from uwfmil.cohort.cohort import Cohort
from uwfmil.cohort.settings import Dataset
from uwfmil.core.arrays import write_arrays
from uwfmil.method import Method
from uwfmil.report.drawing import plots
from uwfmil.report.results.attention import on_the_frame
from uwfmil.report.results.clinical import clinical_rows
from uwfmil.report.results.collected import ArmResults, RunResult, TargetResults
from uwfmil.report.results.subgroups import pooled_scores
from uwfmil.report.sections.clinical import subgroup_table
from uwfmil.report.settings import Clinical
from uwfmil.stats import bootstrap
from uwfmil.stats.metrics import Scored

IMAGES_A_PATIENT = 4  # two of each eye


def results(task, classes, labels, by_seed, folds, validation_patients=0, **clinical):
    """`by_seed` has each seed's predicted labels and probabilities for every example."""
    rows = np.arange(len(labels))
    patients = rows // IMAGES_A_PATIENT
    examples = []
    for row, label in enumerate(labels.tolist()):
        example = numbered_example(row, label, f"p{patients[row]}")
        examples.append(example._replace(covariates={"eye": "LR"[row % 2]}))
    splits = []
    for fold in range(folds):
        test = rows[patients // 2 % folds == fold]
        held = IMAGES_A_PATIENT * validation_patients
        rest = np.roll(np.setdiff1d(rows, test), held * fold)
        splits.append({"train": rest[held:].tolist(), "val": rest[:held].tolist(), "test": test.tolist()})

    runs = []
    for seed, (predicted, probabilities) in enumerate(by_seed):
        everyone = bootstrap.Tested(rows, Scored(labels, predicted, probabilities))
        for fold, split in enumerate(splits):
            tested = everyone.among(split["test"])
            runs.append(RunResult(seed, fold, "", Path(f"{seed}-{fold}"), tested, everyone.among(split["val"]), {}))
    arm = ArmResults("e", "default", Method(), None, True, len(runs), runs)
    cohort = Cohort(Dataset(source="t"), [str(number) for number in range(classes)], task, examples)
    audit = Audit(rows.tolist(), groups=patients.tolist(), folds=splits)
    return TargetResults("d", "", cohort, audit, [], [arm], 200, Clinical(**clinical))


def test_a_subgroups_qwk_and_its_interval_are_those_of_the_pooled_folds():
    rng = np.random.default_rng(0)
    labels = rng.integers(5, size=40).repeat(IMAGES_A_PATIENT)
    guesses = [np.clip(labels + rng.integers(-2, 3, len(labels)), 0, 4) for _ in range(2)]
    data = results("graded", 5, labels, [(guess, np.eye(5)[guess]) for guess in guesses], folds=10)
    left = np.arange(0, len(labels), 2)

    def qwk(weights):
        settings = {"labels": range(5), "weights": "quadratic", "sample_weight": weights}
        return np.mean([reference.cohen_kappa_score(labels[left], guess[left], **settings) for guess in guesses])

    resampled = [qwk(draw[left // IMAGES_A_PATIENT].astype(float)) for draw in data.resampler.draws]
    expected = data.resampler.interval(np.array(resampled))
    (arm,) = data.arms
    assert pooled_scores(data, arm, left)["qwk"][:3] == pytest.approx(expected[:3])
    assert subgroup_table(data).rows[0][2:5] == ["L", "80", f"{expected.value:.3f}"]
    of_folds = [data.cohort.target.score(run.tested.among(left).scored)["qwk"] for run in arm.runs]
    assert np.mean(of_folds) < expected.value - 0.05  # so the two ways can be told apart here


def test_a_rare_labels_pooled_scores_are_scikit_learns():
    rng = np.random.default_rng(0)
    labels = (rng.random((160, 2)) < [0.5, 0.06]).astype(int)
    scores = expit(2 * labels + rng.normal(size=labels.shape) - 1.5)
    predicted = (scores > 0.5).astype(int)
    data = results("multilabel", 2, labels, [(predicted, scores)], folds=10)
    ours = pooled_scores(data, data.arms[0])
    assert ours["f1_1"].value == pytest.approx(reference.f1_score(labels[:, 1], predicted[:, 1]))
    assert ours["aupr_1"].value == pytest.approx(reference.average_precision_score(labels[:, 1], scores[:, 1]))


def test_limits_of_agreement_are_a_models_own_and_not_those_of_the_seeds_mean():
    rng = np.random.default_rng(0)
    ages = rng.uniform(20, 80, 400)
    seeds = [(ages + rng.normal(0, 5, 400), np.zeros((400, 0))) for _ in range(4)]
    (axes,) = plots.bland_altman(results("regression", 0, ages, seeds, folds=2).arms).axes
    assert [line.get_ydata()[0] for line in axes.lines] == pytest.approx([-9.8, 0, 9.8], abs=0.6)


def test_attention_on_the_frame_is_reported_in_full():
    labels = np.arange(80) // IMAGES_A_PATIENT % 2
    data = results("binary", 2, labels, [(labels, np.eye(2)[labels])], folds=10)
    for run in data.arms[0].runs:
        bags = len(run.tested.rows)
        arrays = {
            "counts": np.full(bags, 4),
            "attention": np.tile([0.7, 0.1, 0.1, 0.1], bags),
            "black": np.tile([0.95, 0.8, 0, 0], bags),
            "coords": np.zeros((4 * bags, 2)),
            "canvas": np.zeros((bags, 2)),
        }
        write_arrays(run.outputs, arrays, {})
    share, excess = on_the_frame(data, data.arms[0])
    assert (share, *excess[:3]) == pytest.approx((0.25, 0.45, 0.45, 0.45))


@pytest.mark.parametrize("aim", ["sensitivity", "specificity"])
def test_clinical_csv_meets_its_target_at_each_level_with_five_validation_patients_a_class(aim):
    rng = np.random.default_rng(0)
    labels = np.arange(100).repeat(IMAGES_A_PATIENT) % 2
    seeds = []
    for _ in range(40):
        noise = rng.normal(size=100).repeat(IMAGES_A_PATIENT) + 0.3 * rng.normal(size=len(labels))
        scores = expit(3 * (labels - 0.5) + noise)
        seeds.append(((scores > 0.5).astype(int), np.c_[1 - scores, scores]))
    data = results("binary", 2, labels, seeds, folds=5, validation_patients=10, **{aim: 0.9})
    data.arms[0].is_candidate = True  # which leaves the subgroups out
    rows = [row for row in clinical_rows(data) if row["metric"] == aim]
    assert [row["level"] for row in rows] == ["image", "eye", "patient"]
    for row in rows:
        assert 0.9 <= row["value"] < 0.99
        assert "that takes 9" in row["note"] and "it has 5" in row["note"]
