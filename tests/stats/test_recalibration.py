"""A rule that is moved to a simulated second site. Run this file to print the table in docs/findings.md."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score

from uwfmil.stats.decision import OUT_OF_REACH, ClassRule, fit_decision, recalibrated
from uwfmil.stats.recalibration import local_threshold, patients_worth, refitted_classes, refitted_line
from uwfmil.stats.screening import Answers, threshold_for

SHARES = [0.45, 0.12, 0.2, 0.17, 0.06]  # of five grades, of which the last three are referable


def site(rng, images, shift=0.0, scale=1.0, each=1, shares=SHARES):
    """Scores, grades and patients. A patient has `each` images, of one grade, which share half their noise."""
    patients = np.arange(images) // each
    grades = rng.choice(5, patients[-1] + 1, p=shares)[patients]
    noise = (rng.normal(size=patients[-1] + 1)[patients] + rng.normal(size=images)) / np.sqrt(2)
    return (shift + scale * (0.6 * grades + 0.6 * noise))[:, None], grades, patients


@cache
def trained_rule():
    scores, grades, _ = site(np.random.default_rng(0), 2000)
    return recalibrated(fit_decision(scores, grades, 5, ordinal=True, calibrate=False), scores, grades)


def referrals(rule, scores, grades):
    return Answers(grades >= 2, rule.probabilities(scores)[:, 2:].sum(axis=1), rule.predicted(scores) >= 2)


def qwk_and_log_loss(rule, scores, grades):
    qwk = cohen_kappa_score(grades, rule.predicted(scores), labels=range(5), weights="quadratic")
    return qwk, -np.log(rule.probabilities(scores)[np.arange(len(grades)), grades]).mean()


def mean_scores(rule, fit, draws, **camera):
    rng = np.random.default_rng(1)
    scores, grades, _ = site(rng, 3000, **camera)
    fitted = [fit(rule, *site(rng, 50, **camera)[:2]) for _ in range(draws)]
    return np.mean([qwk_and_log_loss(one, scores, grades) for one in fitted], axis=0)


def reached(choose, draws, images=50, each=1):
    """For each draw that `recalibrate` accepts: the sensitivity and the specificity on 110 other images."""
    rng = np.random.default_rng(2)
    rule = trained_rule()
    found = []
    for _ in range(draws):
        scores, grades, patients = site(rng, images, -0.8, 0.7, each)
        if patients_worth(patients[grades >= 2]) >= 9:
            point = choose("sensitivity", 0.9, referrals(rule, scores, grades), patients)
            positive, _, called = referrals(rule, *site(rng, 110, -0.8, 0.7, each)[:2]).at(point.threshold)
            found.append((called[positive].mean(), 1 - called[~positive].mean()))
    return np.array(found)


@pytest.mark.parametrize("camera", [{}, {"shift": -1.0, "scale": 0.6}, {"shift": 2.0, "scale": 1.5}])
def test_fifty_images_bring_back_nearly_all_that_a_new_camera_cost(camera):
    rule = trained_rule()
    at_home = qwk_and_log_loss(rule, *site(np.random.default_rng(1), 3000)[:2])
    qwk, log_loss = mean_scores(rule, refitted_classes, 12, **camera)
    assert qwk > at_home[0] - 0.025
    assert log_loss < at_home[1] + 0.08
    if camera:
        assert mean_scores(rule, lambda rule, *_: rule, 1, **camera)[0] < qwk - 0.3


def test_grades_that_the_sample_lacks_keep_their_order_and_some_probability():
    scores, grades, _ = site(np.random.default_rng(3), 40, shift=-1.0, shares=[0, 0, 0.7, 0.3, 0])
    rule = refitted_classes(trained_rule(), scores, grades)
    assert np.all(np.diff(rule.cuts) > 0.1)
    assert np.mean(rule.predicted(scores) == 2) == pytest.approx(np.mean(grades == 2), abs=0.2)
    means = rule.probabilities(scores).mean(axis=0)
    assert means.min() > 0.002 and means[2:4].sum() > 0.9

    unseen_top = replace(trained_rule(), cuts=[0.4, 0.8, 1.5, OUT_OF_REACH])
    assert refitted_classes(unseen_top, scores, grades).cuts[-1] == OUT_OF_REACH


@pytest.mark.parametrize("width", [1, 3], ids=["one logit", "a softmax"])
def test_many_examples_recover_the_true_probabilities(width):
    rng = np.random.default_rng(4)
    logits = rng.normal(size=(4000, width))
    true = ClassRule().probabilities(logits)
    truth = (rng.random((4000, 1)) > true.cumsum(axis=1)).sum(axis=1)
    outputs = 2 * logits + [3.0, -1.0, 0.5][:width]
    rule = refitted_classes(ClassRule(temperature=1.3), outputs, truth)
    assert np.abs(rule.probabilities(outputs) - true).mean() < 0.015


@pytest.mark.parametrize("each", [1, 2])
def test_a_threshold_from_fifty_images_seldom_misses_by_much(each):
    sensitivity, specificity = reached(local_threshold, 400, each=each).T
    assert len(sensitivity) > 380
    assert 0.9 < sensitivity.mean() < 0.97 and specificity.mean() > 0.5
    assert np.mean(sensitivity >= 0.78) > 0.96


def test_a_dozen_patients_of_four_images_each_are_seldom_refused_and_get_a_useful_threshold():
    sensitivity, specificity = reached(local_threshold, 400, each=4).T
    assert len(sensitivity) > 330
    assert np.mean(sensitivity >= 0.78) > 0.95 and specificity.mean() > 0.45


def test_with_many_positives_the_threshold_is_the_one_that_train_would_set():
    scores, grades, patients = site(np.random.default_rng(5), 400)
    answers = referrals(trained_rule(), scores, grades)
    for kind in ("sensitivity", "specificity"):
        assert local_threshold(kind, 0.9, answers, patients) == threshold_for(kind, 0.9, answers, patients)


def test_a_patients_further_images_count_for_less():
    assert patients_worth(np.array([1, 2, 2, 3, 3, 3])) == 1 + 1.5 + 2
    assert patients_worth(np.zeros(50, int)) == 2.5
    assert patients_worth(np.array([], int)) == 0


def test_a_regression_is_moved_by_a_line_that_never_slopes_down():
    predicted = np.linspace(0, 10, 500)
    assert refitted_line(predicted, 2 * predicted + 30) == pytest.approx((2, 30), abs=0.06)
    assert refitted_line(predicted, -predicted) == pytest.approx((0, -5))


if __name__ == "__main__":
    print("images, a patient, threshold: accepted, sensitivity, specificity, share at 0.78 or more")
    for images, each in [(30, 1), (50, 1), (50, 2), (50, 4), (100, 1)]:
        for choose in (threshold_for, local_threshold):
            found = reached(choose, 2000, images, each)
            shares = [len(found) / 2000, *found.mean(axis=0), np.mean(found[:, 0] >= 0.78)]
            print(images, each, choose.__name__, np.round(shares, 3))

    def afresh(_, scores, grades):
        return recalibrated(fit_decision(scores, grades, 5, ordinal=True, calibrate=False), scores, grades)

    print("camera, fit: QWK, log loss")
    for camera in ({}, {"shift": -1.0, "scale": 0.6}):
        for name, fit in {"as it was": lambda rule, *_: rule, "afresh": afresh, "moved": refitted_classes}.items():
            print(camera, name, mean_scores(trained_rule(), fit, 100, **camera).round(3))
