"""A model made of a cross-validation's heads does on new patients what its card says.

Run as a script, it prints the longer simulation that docs/models.md quotes.
"""

import numpy as np
import pytest
from scipy.special import softmax

from uwfmil.mil.saved.alignment import FoldOutputs, align_heads, combine_outputs
from uwfmil.mil.saved.fold_ensemble import RuleSettings, apply_rule, cross_fit, fit_rule
from uwfmil.stats.screening import worst_of_each
from uwfmil.targets.registry import TARGETS

FOLDS = 5
WIDTH = 32
AIM = ("sensitivity", 0.9)


def draw_cohort(rng, patients, classes, signal):
    """Two eyes a patient, of one class and with correlated features. The first feature rises with the class."""
    labels = np.sort(np.arange(patients) % classes).repeat(2)
    features = 0.6 * rng.normal(size=(patients, WIDTH)).repeat(2, axis=0) + 0.8 * rng.normal(size=(len(labels), WIDTH))
    features[:, 0] += signal * (labels - labels.mean())
    return features, labels, np.arange(patients).repeat(2)


def train_head(rng, train, validation, classes, noise):
    """Softmax regression from a random start, stopped early. Its scale and its offsets are its own, as a head's are."""
    features, labels = train
    weights = noise * rng.normal(size=(WIDTH, classes)) / np.sqrt(WIDTH)
    epochs = []
    for _ in range(12):
        errors = softmax(features @ weights, axis=1) - np.eye(classes)[labels]
        weights = weights - 0.2 * features.T @ errors / len(labels)
        expected_class = softmax(validation[0] @ weights, axis=1) @ np.arange(classes)
        epochs.append((np.corrcoef(expected_class, validation[1])[0, 1], weights))
    best = max(epochs, key=lambda epoch: epoch[0])[1] * np.exp(0.4 * rng.normal())
    offsets = 0.3 * rng.normal(size=classes)
    if classes == 2:
        return lambda features: np.diff(features @ best + offsets)
    return lambda features: features @ best + offsets


def figures(answers, patients):
    """Sensitivity and specificity by image, and then by patient."""
    (by_image,) = answers.values()
    found = []
    for each in (by_image, worst_of_each(by_image, patients)[1]):
        found += [each.predicted[each.positive].mean(), 1 - each.predicted[~each.positive].mean()]
    return found


def card_and_truth(seed, count, classes, signal, noise):
    """The figures on the card of a model of `count` patients, and the model's own on 500 new ones."""
    rng = np.random.default_rng(seed)
    features, labels, patients = draw_cohort(rng, count, classes, signal)
    heads = []
    folds = []
    for fold in range(FOLDS):
        is_test = patients % FOLDS == fold
        others = np.unique(patients[~is_test])
        is_validation = np.isin(patients, rng.choice(others, len(others) // 5, replace=False))
        is_train = ~is_test & ~is_validation
        parts = [(features[rows], labels[rows]) for rows in (is_train, is_validation)]
        head = train_head(rng, *parts, classes, noise)
        test, validation = np.flatnonzero(is_test), np.flatnonzero(is_validation)
        heads.append(head)
        folds.append(FoldOutputs(test, head(features[test]), validation, head(features[validation])))

    settings = rule_settings(classes)
    alignment = align_heads(folds, classes > 2)
    pooled = (alignment.outputs, labels[alignment.rows], patients[alignment.rows])
    card = figures(cross_fit(settings, *pooled).answers, pooled[2])

    features, labels, patients = draw_cohort(rng, 500, classes, signal)
    outputs = combine_outputs(alignment.members, [head(features) for head in heads], classes > 2)
    _, answers = apply_rule(settings, fit_rule(settings, *pooled), outputs, labels)
    return card, figures(answers, patients)


def rule_settings(classes, aim=AIM):
    target = TARGETS["binary" if classes == 2 else "graded"]([str(number) for number in range(classes)])
    return RuleSettings(target, target.loss(ordinal=False), str(classes // 2), aim)


def test_new_patients_get_the_cards_sensitivity_and_specificity_on_average():
    draws = [card_and_truth(seed, 100, classes=2, signal=2.0, noise=0.4) for seed in range(30)]
    card, truth = np.mean(draws, axis=0)
    assert card[0] == pytest.approx(0.9, abs=0.015)
    np.testing.assert_allclose(truth[[0, 2]], card[[0, 2]], atol=0.025)
    np.testing.assert_allclose(truth[[1, 3]], card[[1, 3]], atol=0.05)
    assert card[3] < card[1] - 0.05  # one threshold serves both levels, and either eye can refer a patient


def noisy_heads(rng, signal, noise):
    """Each of FOLDS heads' [examples, 1] outputs: the signal and noise of its own, on a scale of its own."""
    scales = np.geomspace(0.2, 5, FOLDS)
    shifts = np.linspace(3, -3, FOLDS)
    return [
        (signal + noise * rng.normal(size=len(signal)))[:, None] * scale + shift
        for scale, shift in zip(scales, shifts, strict=True)
    ]


def folds_of(outputs, rng):
    """Each fold is a run of neighbouring examples."""
    rows = np.arange(len(outputs[0]))
    folds = []
    for own, test in zip(outputs, np.array_split(rows, FOLDS), strict=True):
        validation = rng.choice(np.setdiff1d(rows, test), len(rows) // 6, replace=False)
        folds.append(FoldOutputs(test, own[test], validation, own[validation]))
    return folds


def test_heads_that_differ_only_in_scale_are_made_one_though_their_folds_differ_in_cases():
    rng = np.random.default_rng(0)
    signal = np.sort(rng.normal(size=200))  # so the first fold has the mildest cases, and the last the worst
    outputs = noisy_heads(rng, signal, noise=0)
    alignment = align_heads(folds_of(outputs, rng), False)
    assert np.corrcoef(alignment.outputs[:, 0], signal)[0, 1] > 0.9999
    np.testing.assert_allclose(combine_outputs(alignment.members, outputs, False), alignment.outputs, atol=0.02)


def test_offsets_between_heads_do_not_stretch_the_common_scale():
    rng = np.random.default_rng(0)
    signal = rng.normal(size=(200, 1))
    alignment = align_heads(folds_of([signal + offset for offset in (-8, -4, 0, 4, 8)], rng), False)
    np.testing.assert_allclose(alignment.outputs, signal, atol=1e-3)


def test_the_mean_of_heads_that_disagree_keeps_one_heads_spread():
    rng = np.random.default_rng(0)
    alignment = align_heads(folds_of(noisy_heads(rng, rng.normal(size=5000), noise=1), rng), False)
    combined = combine_outputs(alignment.members, noisy_heads(rng, rng.normal(size=5000), noise=1), False)
    assert combined.std() / alignment.outputs.std() == pytest.approx(1, abs=0.04)  # a plain mean has 0.77 of it


def test_what_a_heads_logits_have_in_common_changes_nothing():
    rng = np.random.default_rng(0)
    outputs = [rng.normal(size=(60, 3)) for _ in range(FOLDS)]
    moved = [own + 10 * rng.normal(size=(60, 1)) for own in outputs]
    combined = []
    for each in (outputs, moved):
        alignment = align_heads(folds_of(each, np.random.default_rng(1)), True)
        combined.append(combine_outputs(alignment.members, each, True))
    np.testing.assert_allclose(*combined, atol=1e-9)


def test_constant_heads_and_folds_with_no_validation_outputs_stay_finite():
    rows = np.arange(8)
    folds = [FoldOutputs(test, np.full((4, 1), 2.0), rows[:0], np.zeros((0, 1))) for test in np.split(rows, 2)]
    alignment = align_heads(folds, False)
    assert combine_outputs(alignment.members, [np.full((1, 1), 2.0)] * 2, False).tolist() == [[2.0]]


def test_a_threshold_that_was_fitted_to_noise_is_not_credited_with_it():
    settings = rule_settings(2, aim=None)
    labels = np.arange(20) % 2
    patients = np.arange(20)
    fitted = []
    reported = []
    for seed in range(20):
        outputs = np.random.default_rng(seed).normal(size=(20, 1))
        rule = fit_rule(settings, outputs, labels, patients)
        scored = cross_fit(settings, outputs, labels, patients).scored
        assert scored.truth.tolist() == labels.tolist()
        fitted.append(np.mean(rule.decision.predicted(outputs) == labels))
        reported.append(np.mean(scored.predicted == labels))
    assert np.mean(fitted) > 0.58
    assert np.mean(reported) == pytest.approx(0.5, abs=0.06)


if __name__ == "__main__":
    print("patients, classes, signal, noise: sensitivity and specificity by image, then by patient")
    for case in [(100, 5, 0.9, 0.1), (100, 5, 0.9, 0.4), (100, 5, 0.45, 0.4), (50, 5, 0.9, 0.4), (100, 2, 2.0, 0.4)]:
        draws = np.array([card_and_truth(seed, *case) for seed in range(100)])
        card, truth = draws.mean(axis=0).round(3)
        error = (draws[:, 1] - draws[:, 0]).std(axis=0) / np.sqrt(len(draws))
        print(f"{case}: card {card}, new patients {truth}, standard error of the gap {error.round(3)}", flush=True)
