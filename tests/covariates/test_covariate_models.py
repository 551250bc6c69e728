"""The model of the covariates, and the images' score beside it, on generated numbers whose truth is known."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from support import target

from uwfmil.cohort.covariates.cells import Covariate
from uwfmil.mil.covariates.coding import learn_coding
from uwfmil.mil.covariates.fitting import Training, fit_alone, fit_joint
from uwfmil.mil.covariates.model import covariate_loss, image_scores
from uwfmil.mil.covariates.regression import CovariateRegression
from uwfmil.mil.problem import HeldOut
from uwfmil.stats.ridge import fit_ridge

AGE = Covariate(name="age", kind="number")
SITE = Covariate(name="site", kind="category")
BINARY = target("binary", 2)
TRAIN = slice(0, 300)
TEST = slice(300, None)


def as_values(numbers):
    return [{"age": [float(number)]} for number in numbers]


def drawn(logits, rng):
    return (rng.random(len(logits)) < 1 / (1 + np.exp(-logits))).astype(int)


def training(values, labels, kind=BINARY):
    return Training(kind, [AGE], values[TRAIN], labels[TRAIN], np.arange(len(labels[TRAIN])))


@pytest.mark.parametrize(("task", "classes"), [("binary", 2), ("multiclass", 3), ("regression", 0)])
def test_the_regression_is_scikit_learns(task, classes):
    rng = np.random.default_rng(0)
    terms = rng.normal(3, 1, (200, 4))
    labels = terms[:, 0] + rng.normal(size=200)
    if classes:
        labels = np.digitize(labels, [3, 4][: classes - 1])
    loss = covariate_loss(target(task, classes))
    regression = CovariateRegression(
        loss, terms, loss.wanted(labels) * 1.0, np.zeros(200), np.zeros((200, loss.outputs))
    )
    theirs = LogisticRegression(C=1 / 5, tol=1e-8) if classes else Ridge(alpha=5)
    ours = regression.fit(np.full(4, 5.0)).weight.T
    assert ours == pytest.approx(np.atleast_2d(theirs.fit(terms, labels).coef_), abs=2e-3)


@pytest.mark.parametrize("effect", ["straight", "u-shaped", "codes"])
def test_the_baseline_comes_close_to_the_truth(effect):
    rng = np.random.default_rng(1)
    numbers = rng.integers(1, 8, 2000) if effect == "codes" else rng.normal(size=2000)
    logits = {"straight": 2 * numbers, "u-shaped": 2 * numbers**2 - 2, "codes": 3 * (numbers % 2) - 1.5}[effect]
    labels = drawn(logits, rng)
    values = as_values(numbers)
    outputs = fit_alone(training(values, labels)).model.outputs(values[TEST])
    assert roc_auc_score(labels[TEST], outputs) > roc_auc_score(labels[TEST], logits[TEST]) - 0.02


@pytest.mark.parametrize("held_out", [300, 60], ids=["closed form", "a validation set"])
@pytest.mark.parametrize(("of_age", "of_lesion"), [(2, 0), (0, 2), (1.5, 1.5)], ids=["age", "images", "both"])
def test_neither_drowns_the_other(of_age, of_lesion, held_out):
    rng = np.random.default_rng(2)
    age, lesion = rng.normal(size=(2, 1500))
    features = rng.normal(size=(1500, 1000))
    features[:, :100] += lesion[:, None]
    labels = drawn(of_age * age + of_lesion * lesion, rng)
    values = as_values(age)
    ridge = fit_ridge(lambda rows: features[rows], labels[TRAIN, None] * 1.0, np.arange(300))
    images = features[TEST] @ ridge.weight.T + ridge.bias

    held = HeldOut(ridge.rows[:held_out], ridge.held_out[:held_out], labels[:held_out])
    model = fit_joint(training(values, labels), held).model
    both = roc_auc_score(labels[TEST], model.joint_outputs(values[TEST], images, covariate_loss(BINARY)))
    better = max(roc_auc_score(labels[TEST], age[TEST]), roc_auc_score(labels[TEST], images))
    assert both > better + (0.05 if of_age and of_lesion else -0.015)


def test_a_score_for_each_class_and_a_logit_for_each_grade_both_join():
    rng = np.random.default_rng(3)
    labels = rng.integers(3, size=600)
    values = as_values((labels == 2) + rng.normal(0, 0.3, 600))  # it cannot tell class 0 from class 1
    logits = 3 * np.eye(3)[np.minimum(labels, 1)] + rng.normal(size=(600, 3))  # nor these 1 from 2
    for kind in (target("multiclass", 3), target("graded", 3)):
        loss = covariate_loss(kind)
        model, held = fit_joint(training(values, labels, kind), HeldOut(np.arange(300), logits[TRAIN], labels[TRAIN]))
        rule = kind.decide(held.outputs, held.labels, loss, calibrate=False)
        assert np.mean(rule.predicted(model.joint_outputs(values[TEST], logits[TEST], loss)) == labels[TEST]) > 0.8
    assert image_scores(np.log([[0.5, 0.25, 0.25]]), loss).item() == pytest.approx(0.75)


def test_a_coding_holds_nothing_of_few_patients():
    sites = ["Leeds"] * 6 + ["York"] * 5 + ["Tuvalu"] * 7
    patients = np.array([*range(11), *[11] * 7])
    values = [{"site": [site], "age": [97.0] if site == "Tuvalu" else []} for site in sites]
    site = learn_coding(SITE, values, patients)
    assert "tuvalu" not in site.model_dump_json().casefold()
    assert site.has_seen("Tuvalu") and site.has_seen("LEEDS") and not site.has_seen("Hull")
    examples = [{"site": ["york"]}, {"site": ["Hull"]}, {"site": []}, {"site": ["York", "Leeds"]}]
    assert site.terms(examples).matrix.tolist() == [[0, 1], [0, 0], [0, 0], [0.5, 0.5]]
    assert "97" not in learn_coding(AGE, values, patients).model_dump_json()


def test_a_number_is_scaled_filled_and_marked_as_in_training():
    ages = [40.5, 50.5, 60.5, 70.5, 80.5]
    coding = learn_coding(AGE, as_values(ages) + [{"age": []}] * 5, np.arange(10))
    terms, is_bend = coding.terms([{"age": [70.5]}, {"age": []}, {"age": [50.5, 90.5]}, {"age": [1e6]}])
    step = 10 / np.std(ages)
    assert terms[:, ~is_bend] == pytest.approx(np.array([[step, 0], [0, 1], [step, 0], [5, 0]]))
