"""Thresholds, calibration, subsets and the distance from the training images, against references."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression
from support import numbered_example

from uwfmil.cohort.audit import audit_table
from uwfmil.cohort.cohort import Cohort
from uwfmil.cohort.settings import Dataset
from uwfmil.cohort.subsets import fitted_rows
from uwfmil.heads.head import Head
from uwfmil.heads.settings import HeadSettings
from uwfmil.method import RECIPES
from uwfmil.mil.saved.out_of_distribution import fit_ood_detector
from uwfmil.stats.bootstrap import Resampler
from uwfmil.stats.calibration import calibration
from uwfmil.stats.decision import ClassRule, recalibrated
from uwfmil.stats.screening import Answers, net_benefit, threshold_for, worst_of_each


def drawn(rng, count):
    positive = np.arange(count) % 2 == 0
    return Answers(positive, expit(2 * (positive + rng.normal(size=count))), positive)


def share_right(kind, answers):
    counted = answers.positive == (kind == "sensitivity")
    return (answers.predicted == answers.positive)[counted].mean()


@pytest.mark.parametrize("kind", ["sensitivity", "specificity"])
@pytest.mark.parametrize(("cases", "expected"), [(12, 12 / 13), (25, 24 / 26), (200, 181 / 201)])
def test_a_threshold_meets_its_target_on_validation_and_on_average_on_new_cases(kind, cases, expected):
    rng = np.random.default_rng(0)
    new = drawn(rng, 20_000)
    reached = []
    for _ in range(400):
        seen = drawn(rng, 2 * cases)
        point = threshold_for(kind, 0.9, seen, np.arange(2 * cases))
        assert (point.cases, point.note) == (cases, "")
        assert share_right(kind, seen.at(point.threshold)) >= 0.9
        reached.append(share_right(kind, new.at(point.threshold)))
    assert np.mean(reached) == pytest.approx(expected, abs=0.01)


def clinic(rng, each_class, tail):
    """Patients with one to four images an eye, which share most of their noise. Also each level's units."""
    images_an_eye = rng.integers(1, 5, 4 * each_class)
    eyes = np.repeat(np.arange(4 * each_class), images_an_eye)
    patients = eyes // 2
    positive = patients % 2 == 0
    noise = rng.normal(size=2 * each_class)
    if tail == "long":  # towards the other class
        noise = (rng.exponential(size=2 * each_class) - 1) * np.tile([-1, 1], each_class)
    logits = 3 * (positive - 0.5) + noise[patients] + 0.3 * rng.normal(size=len(eyes))
    return Answers(positive, expit(logits), positive), {"image": np.arange(len(eyes)), "eye": eyes, "patient": patients}


@pytest.mark.parametrize("kind", ["sensitivity", "specificity"])
@pytest.mark.parametrize("tail", ["normal", "long"])
@pytest.mark.parametrize("patients", [3, 5, 12, 40])
def test_the_target_holds_at_each_level_with_few_patients_and_correlated_images(kind, tail, patients):
    rng = np.random.default_rng(0)
    everyone, their_units = clinic(rng, 30_000, tail)
    for level in ("image", "eye", "patient"):
        thresholds = []
        for _ in range(200):
            seen, units = clinic(rng, patients, tail)
            one_of_each, cases = worst_of_each(seen, units[level])
            point = threshold_for(kind, 0.9, cases, units["patient"][one_of_each])
            assert patients > 5 or "too small to hold" in point.note
            thresholds.append(point.threshold)
        new = worst_of_each(everyone, their_units[level])[1]
        reached = {
            "sensitivity": 1 - share_under(new.score[new.positive], thresholds),
            "specificity": share_under(new.score[~new.positive], thresholds),
        }
        aimed = reached.pop(kind)
        standard_error = aimed.std() / np.sqrt(len(aimed))
        assert aimed.mean() + 3 * standard_error >= 0.9, level
        (other,) = reached.values()
        assert other.mean() > 0.3, level  # calling everyone one class would meet any target


def share_under(scores, thresholds):
    return np.searchsorted(np.sort(scores), thresholds) / len(scores)


@pytest.mark.parametrize("patients", [[], [7], [7, 7, 7]])
def test_with_under_two_patients_only_calling_everyone_is_safe(patients):
    count = len(patients)
    new = Answers(None, np.array([0.0, 0.5, 1.0], np.float32), None)
    for kind, is_positive, said in (("sensitivity", True, "every case"), ("specificity", False, "no case")):
        seen = Answers(np.full(count, is_positive), np.linspace(0.4, 0.6, count), None)
        point = threshold_for(kind, 0.9, seen, np.array(patients))
        assert new.at(point.threshold).predicted.tolist() == [is_positive] * 3
        assert point.cases == count and f"{said} is called positive" in point.note


def test_tied_scores_still_meet_the_target():
    answers = Answers(np.arange(40) < 20, np.full(40, 0.1), None)
    assert answers.at(threshold_for("sensitivity", 0.9, answers, np.arange(40)).threshold).predicted.all()
    assert not answers.at(threshold_for("specificity", 0.9, answers, np.arange(40)).threshold).predicted.any()


def test_a_patient_is_their_worst_image_and_net_benefit_is_as_worked():
    answers = Answers(
        np.array([0, 1, 0, 0, 1], bool), np.array([0.9, 0.2, 0.3, 0.1, 0.6]), np.array([1, 0, 0, 0, 1], bool)
    )
    places, worst = worst_of_each(answers, np.array([7, 7, 3, 3, 9]))
    assert (places.tolist(), worst.score.tolist()) == ([2, 0, 4], [0.3, 0.9, 0.6])
    assert worst.positive.tolist() == worst.predicted.tolist() == [False, True, True]
    assert net_benefit(answers, np.array([0.2, 0.5])) == pytest.approx([(2 - 2 * 0.25) / 5, (1 - 1) / 5])


def test_calibration_is_scikit_learns_and_its_resamples_are_near_full_fits():
    answers, rows = drawn(np.random.default_rng(0), 400), np.arange(400)
    resampler, x = Resampler(rows // 2, rows, 100), logit(answers.score)
    ours = calibration(answers, lambda values: resampler.sums(rows, values))
    for index, tolerance in ((0, 1e-4), (1, 0.03), (2, 0.03)):
        weights = resampler.draws[index, rows // 2].astype(float)
        slope = LogisticRegression(C=1e12, tol=1e-10).fit(x[:, None], answers.positive, weights).coef_.item()
        intercept = brentq(lambda a, w=weights: w @ (answers.positive - expit(a + x)), -9, 9)
        found = ours["calibration_slope"][index], ours["calibration_intercept"][index]
        assert found == pytest.approx((slope, intercept), abs=tolerance)
    apart = answers._replace(score=0.2 + 0.6 * answers.positive)
    assert np.isnan(calibration(apart, lambda values: resampler.sums(rows, values))["calibration_slope"]).all()


@pytest.mark.parametrize("classes", [2, 3])
def test_recalibration_undoes_overconfidence_and_class_weights(classes):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(20_000, classes)) - 1.5 * np.arange(classes)
    true = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    truth = (rng.random((len(true), 1)) > true.cumsum(axis=1)).sum(axis=1)
    outputs = 3 * (logits + 1.5 * np.arange(classes))
    outputs = np.diff(outputs) if classes == 2 else outputs
    assert np.abs(recalibrated(ClassRule(), outputs, truth).probabilities(outputs) - true).max() < 0.03


@given(st.integers(0, 1000))
def test_subsets_are_nested_by_patient_and_keep_every_class(seed):
    examples = [numbered_example(i, int(i // 2 % 10 == 0), f"p{i // 2}") for i in range(400)]
    audit = audit_table(cohort := Cohort(Dataset(source="t"), ["no", "yes"], "binary", examples))
    before = [], []
    for fraction in (0.01, 0.1, 0.5, 1):
        parts = fitted_rows(cohort, audit, 0, seed, fraction)
        for rows, smaller, name in zip(parts, before, ("train", "val"), strict=True):
            assert set(smaller) < set(rows) <= set(whole := audit.folds[0][name])
            assert {row ^ 1 for row in rows} == set(rows) and set(cohort.labels(rows)) == {0, 1}
            assert len(rows) == pytest.approx(fraction * len(whole), abs=4)
        before = parts
    assert fitted_rows(cohort, audit, 0, seed, 0.5) != fitted_rows(cohort, audit, 0, seed + 1, 0.5)


@pytest.mark.parametrize("patients", [20, 300])
def test_few_new_patients_are_unfamiliar_though_each_ones_images_are_alike(patients):
    torch.manual_seed(0)
    mixing, marked = torch.randn(200, 200) * torch.logspace(0, -2, 200)[:, None], []
    for _ in range(8):
        own = torch.randn(patients, 200).repeat_interleave(3, 0) + 0.1 * torch.randn(3 * patients, 200)
        detector = fit_ood_detector(own @ mixing, np.arange(patients).repeat(3))
        new = torch.randn(500, 200) @ mixing
        marked.append((detector.distance(new) > 1).float().mean())
        assert (detector.distance(new + 2 * new.std() * torch.randn(200)) > 1).float().mean() > 0.9
    assert np.mean(marked) < 0.055


def test_the_strong_heads_tiles_add_up_to_its_score():
    torch.manual_seed(0)
    head, x = Head(HeadSettings(**RECIPES["strong"]["head"]), 8, 1), torch.randn(1, 6, 8)
    keep = torch.tensor([[True] * 4 + [False] * 2])
    parts = head.evidence(x, keep, usual := torch.randn(16))[0]
    assert parts[:4].sum().item() == pytest.approx((head(x, keep).outputs - head.classifier(usual)).item(), abs=1e-6)
    assert parts[:4].abs().min() > 0 and not parts[4:].any()
