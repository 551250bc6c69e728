"""One question's figures, against scikit-learn."""

import numpy as np
import pytest
from sklearn import metrics as reference

from uwfmil.report.drawing.roc import roc_figure
from uwfmil.stats.bootstrap import Resampler
from uwfmil.stats.clinical import Cases, clinical_figures
from uwfmil.stats.screening import Answers

ROWS = np.arange(120)
PATIENTS = ROWS // 2


def figures(*seeds):
    resampler = Resampler(PATIENTS, ROWS, 200)
    return {row["metric"]: row for row in clinical_figures(resampler, [Cases(ROWS, answers) for answers in seeds])}


def tied_answers(seed):
    rng = np.random.default_rng(seed)
    positive = ROWS % 3 == 0
    score = np.round(np.clip(0.3 * positive + rng.uniform(0, 0.7, len(ROWS)), 0, 1), 1)
    return Answers(positive, score, score >= 0.5)


def test_the_auroc_and_its_interval_are_scikit_learns_with_ties():
    answers = tied_answers(0)
    resampler = Resampler(PATIENTS, ROWS, 200)
    drawn = [reference.roc_auc_score(*answers[:2], sample_weight=draw[PATIENTS]) for draw in resampler.draws]
    ours = figures(answers)["auroc"]
    assert (ours["value"], ours["low"], ours["high"]) == pytest.approx(resampler.interval(np.array(drawn))[:3])


def test_counts_are_means_over_seeds():
    seeds = [tied_answers(seed) for seed in range(3)]
    tables = [reference.confusion_matrix(answers.positive, answers.predicted).ravel() for answers in seeds]
    ours = figures(*seeds)
    assert [ours[cell]["value"] for cell in ("tn", "fp", "fn", "tp")] == pytest.approx(np.mean(tables, axis=0))


def test_a_perfect_auroc_is_not_called_certain_and_one_class_has_none():
    positive = ROWS < 20
    perfect = figures(Answers(positive, 0.1 + 0.8 * positive, positive))["auroc"]
    assert (perfect["value"], perfect["low"]) == pytest.approx((1, 0.025 ** (1 / 10)))
    for truth in (ROWS < 0, ROWS >= 0):
        assert np.isnan(figures(Answers(truth, ROWS / 120, positive))["auroc"]["value"])


def test_the_dot_is_the_operating_point():
    answers = tied_answers(0)
    ours = figures(answers)
    (axes,) = roc_figure({"sick": {"model": [answers]}}).axes
    expected = [1 - ours["specificity"]["value"], ours["sensitivity"]["value"]]
    assert axes.lines[-1].get_xydata()[0] == pytest.approx(expected)
    assert axes.get_legend().get_texts()[0].get_text() == f"AUROC {ours['auroc']['value']:.3f}"
