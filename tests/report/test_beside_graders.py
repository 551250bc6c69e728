"""A model beside a grader, against scikit-learn, and from the command line."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from in_process import without_workers
from simulated import add_arm, cohort_results, written
from sklearn import metrics as reference
from support import CLASSES, SMALL, stamps, uwfmil

from uwfmil.core.spreadsheet import read_csv, write_csv
from uwfmil.report.card import CardEvidence, _grader_parts
from uwfmil.report.sections.clinical import clinical_section
from uwfmil.report.settings import Clinical
from uwfmil.stats.bootstrap import Resampler
from uwfmil.stats.decision import ClassRule

ROWS = np.arange(120)
READ = ROWS[(ROWS % 5 > 0) & (ROWS < 90)]


@pytest.fixture
def study(tmp_path):
    rng = np.random.default_rng(0)
    truth = rng.integers(3, size=len(ROWS))
    model, grader = np.where(rng.random((2, len(ROWS))) < [[0.5], [0.7]], truth, rng.integers(3, size=(2, len(ROWS))))
    data = cohort_results("graded", "012", truth)
    data.cohort = replace(data.cohort, readings={"": {"second": {str(row): int(grader[row]) for row in READ}}})
    data.clinical = Clinical(referable="2")
    add_arm(data, tmp_path, lambda seed, train, test: (np.eye(3)[model[test]], ClassRule()))
    return data, truth[READ], model[READ], grader[READ]


def test_a_grader_s_rows_of_clinical_csv(study, tmp_path):
    data, truth, _, grader = study
    rows = [row for row in written(data, tmp_path, "clinical.csv") if row["encoder"] == "grader: second"]
    for level, units in {"image": READ, "patient": READ // 2}.items():
        worst = [[labels[units == unit].max() == 2 for unit in np.unique(units)] for labels in (truth, grader)]
        ours = {row["metric"]: float(row["value"]) for row in rows if row["level"] == level}
        assert [ours[cell] for cell in ("tn", "fp", "fn", "tp")] == reference.confusion_matrix(*worst).ravel().tolist()
        assert ours["sensitivity"] == pytest.approx(reference.recall_score(*worst))
        assert "auroc" not in ours


def test_the_differences_are_paired_by_patient_on_what_both_read(study, tmp_path):
    data, truth, model, grader = study
    rows = {row["metric"]: row for row in written(data, tmp_path, "grader-comparisons.csv") if row["level"] == "image"}
    scorers = {
        "qwk": lambda said, weights: reference.cohen_kappa_score(
            truth, said, weights="quadratic", sample_weight=weights
        ),
        "sensitivity": lambda said, weights: np.average(said == 2, weights=weights * (truth == 2)),
    }
    resampler = Resampler(ROWS // 2, READ, 200)
    draws = resampler.draws[:, resampler.group_of[READ]].astype(float)
    for metric, scorer in scorers.items():
        expected = resampler.difference(np.array([scorer(model, draw) - scorer(grader, draw) for draw in draws]))
        row = rows[metric]
        assert [float(row[column]) for column in ("difference", "low", "high", "p")] == pytest.approx(list(expected))
        assert (float(row["model_value"]), int(row["cases"])) == (pytest.approx(scorer(model, draws[0])), len(READ))


def test_a_grader_is_a_point_on_the_roc_curve(study):
    data, truth, _, grader = study
    roc, accuracy, *_ = clinical_section(data, None)
    point = roc.draw().axes[0].lines[-1].get_xydata()[0]
    assert point == pytest.approx([np.mean(grader[truth < 2] == 2), np.mean(grader[truth == 2] == 2)])
    assert {row[0] for row in accuracy.rows} == {"e0", "grader: second"}


def test_a_card_has_the_difference(study):
    data, truth, model, grader = study
    (tested,) = data.arms[0].tested_by_seed
    table, _ = _grader_parts(data, CardEvidence(tested, data.cohort.target.questions(tested.scored, "2"), {}))
    values = " | ".join(f"{reference.recall_score(truth == 2, said == 2):.3f}" for said in (model, grader))
    assert f"| second | Sensitivity for 2 or above | {len(READ)} | {values} |" in table


def test_adding_a_grader_trains_nothing_again(own_cohort, encoder):
    rows = read_csv(own_cohort)
    for number, row in enumerate(rows):
        row["second"] = row["label"].upper() if number % 4 else ""
    write_csv(own_cohort, list(rows[0]), rows)
    flags = "--data", own_cohort, *CLASSES, "--encoder", encoder, *SMALL, "--recipe=strong", "--seeds=1", "--folds=2"
    with without_workers():
        uwfmil("sweep", *flags, "--no-report", "--out=out")
        before = stamps(Path("out/models"))
        ran = uwfmil("sweep", *flags, "--no-report", "--out=out", "--grader=second", "--referable=moderate")
    assert before and stamps(Path("out/models")) == before
    assert "grader: second" in ran.out and "beside a grader" in ran.out
    qwk = read_csv(Path("out/grader-comparisons.csv"))[0]
    assert (qwk["metric"], float(qwk["grader_value"]), int(qwk["cases"])) == ("qwk", 1, len(rows) * 3 // 4)
    errors = {(row["image"], row["predicted"]) for row in read_csv(Path("out/errors.csv"))}
    assert errors == {(row["image"], row["predicted"]) for row in read_csv(Path("out/predictions.csv"))}
