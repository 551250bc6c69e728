"""Fitted probabilities stay away from 0 and 1, and keep their order."""

import numpy as np
import pytest

from uwfmil.stats.decision import ClassRule, fit_decision, recalibrated


@pytest.mark.parametrize("each", [5, 40])
@pytest.mark.parametrize("fit", ["temperature", "recalibrated"])
def test_examples_that_separate_perfectly_give_no_more_certainty_than_their_number_allows(each, fit):
    truth = np.repeat([0, 1], each)
    outputs = 8.0 * (truth[:, None] - 0.5)
    if fit == "temperature":
        decision = fit_decision(outputs, truth, 2, ordinal=False, calibrate=True)
    else:
        decision = recalibrated(ClassRule(), outputs, truth)
    doubt = 1 / (each + 2)
    assert decision.probabilities(outputs)[[0, -1], 1] == pytest.approx([doubt, 1 - doubt], rel=0.1)


@pytest.mark.parametrize("classes", [2, 5])
def test_a_score_far_outside_the_training_range_is_never_certain(classes):
    truth = np.arange(100) % classes
    scores = truth[:, None] + np.random.default_rng(0).normal(0, 0.05, (100, 1))
    decision = fit_decision(scores, truth, classes, ordinal=True, calibrate=False)
    probabilities = decision.probabilities(np.linspace(-50, 50, 1001)[:, None])
    assert (probabilities.min(), probabilities.max()) == pytest.approx((1e-4, 1 - (classes - 1) * 1e-4))
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert (np.diff(probabilities[:, -1]) >= 0).all()
