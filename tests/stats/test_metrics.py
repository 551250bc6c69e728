import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference
from sklearn.linear_model import Ridge
from support import score, target

from uwfmil.stats.bootstrap import Resampler, holm, seed_variance
from uwfmil.stats.bootstrap import Tested as Predictions
from uwfmil.stats.decision import best_threshold, fit_decision
from uwfmil.stats.metrics import Scored
from uwfmil.stats.ridge import fit_ridge


def graded(truth, predicted):
    return score("graded", Scored(np.array(truth), np.array(predicted), np.eye(5)[predicted]))


def test_an_absent_grade_keeps_its_gap():
    assert graded([0, 0, 1, 1, 2, 2, 4, 4], [0, 1, 1, 2, 2, 4, 2, 4])["qwk"] == pytest.approx(0.6875)


@pytest.mark.filterwarnings("ignore")
@given(st.integers(0, 10_000), st.integers(2, 5))
def test_every_metric_is_scikit_learns_with_ties_and_weights(seed, classes):
    rng = np.random.default_rng(seed)
    truth = np.r_[np.arange(classes), rng.integers(classes, size=30)]
    counts = rng.integers(1, 4, (len(truth), classes))
    p, predicted = counts / counts.sum(axis=1, keepdims=True), rng.integers(classes, size=len(truth))
    weights = np.r_[np.ones(classes), rng.integers(0, 3, 30)]
    w = {"sample_weight": weights}
    averaged = {"average": "weighted", "zero_division": 0, **w}
    expected = {
        "accuracy": reference.accuracy_score(truth, predicted, **w),
        "kappa": reference.cohen_kappa_score(truth, predicted, **w),
        "f1": reference.f1_score(truth, predicted, **averaged),
        "precision": reference.precision_score(truth, predicted, **averaged),
        "recall": reference.recall_score(truth, predicted, **averaged),
    }
    if classes == 2:
        expected["auroc"] = reference.roc_auc_score(truth, p[:, 1], **w)
        expected["aupr"] = reference.average_precision_score(truth, p[:, 1], **w)
    else:
        expected["auroc"] = reference.roc_auc_score(truth, p, multi_class="ovr", average="weighted", **w)
        expected["qwk"] = reference.cohen_kappa_score(truth, predicted, weights="quadratic", **w)
    ours = target("binary" if classes == 2 else "graded", classes).scores(Scored(truth, predicted, p), weights[None])
    assert {name: value[0] for name, value in ours.items()} == pytest.approx(expected)


def test_one_class_is_undefined_and_unordered_classes_have_no_qwk():
    scored = Scored(np.ones(3, int), np.ones(3, int), np.array([[0.2, 0.8]] * 3))
    assert np.isnan([score("binary", scored)[name] for name in ("auroc", "aupr")]).all()
    assert "qwk" not in score("multiclass", Scored(np.arange(3), np.arange(3), np.eye(3)))


@given(st.lists(st.tuples(st.sampled_from([0, 0.1, 0.3, 0.5, 0.9, 1]), st.integers(0, 1)), min_size=1))
def test_the_threshold_maximises_accuracy(pairs):
    scores, truth = map(np.array, zip(*pairs, strict=True))
    best = max(((scores >= cut) == truth).mean() for cut in [*scores, 2])
    assert ((scores >= best_threshold(scores, truth)) == truth).mean() == best


def test_calibration_undoes_overconfidence():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 1.5, (4000, 3))
    truth = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    plain, scaled = (fit_decision(4 * logits, truth, 3, ordinal=False, calibrate=c) for c in (False, True))
    assert scaled.temperature == pytest.approx(4, rel=0.1)
    scaled_loss, plain_loss = (reference.log_loss(truth, each.probabilities(4 * logits)) for each in (scaled, plain))
    assert scaled_loss < plain_loss


def test_cut_points_give_each_grade_its_share():
    truth = np.repeat([0, 1, 3], [50, 30, 20])
    scores = (0.1 * truth + np.random.default_rng(0).normal(0, 0.05, 100))[:, None]
    decision = fit_decision(scores, truth, 4, ordinal=True, calibrate=False)
    assert np.bincount(decision.predicted(scores)).tolist() == [50, 30, 0, 20]
    wider = fit_decision(scores, truth + 1, 6, ordinal=True, calibrate=False)
    assert wider.predicted(np.array([[-9], [9]])).tolist() == [1, 4]
    assert (np.diff(decision.probabilities(np.sort(scores, axis=0))[:, 3]) >= 0).all()


@pytest.mark.parametrize("width", [16, 80])
def test_ridge_and_its_left_out_predictions_are_those_of_refitting(width):
    rng = np.random.default_rng(0)
    x, groups = rng.normal(3, 2, (40, width)), rng.integers(15, size=40)
    y = x[:, :1] + rng.normal(size=(40, 1))
    ours, standard = fit_ridge(x.__getitem__, y, groups), (x - x.mean(axis=0)) / x.std(axis=0)
    assert (x @ ours.weight.T + ours.bias).ravel() == pytest.approx(
        Ridge(ours.penalty).fit(standard, y).predict(standard).ravel()
    )
    for group in np.unique(groups):
        refitted = Ridge(ours.penalty).fit(standard[groups != group], y[groups != group])
        assert ours.held_out[groups == group].ravel() == pytest.approx(
            refitted.predict(standard[groups == group]).ravel()
        )


def test_ridge_past_its_row_limit_reads_each_row_once_and_still_fits_them_all(monkeypatch):
    monkeypatch.setattr("uwfmil.stats.ridge.BLOCK", 32)
    rng, asked = np.random.default_rng(0), []
    x, groups = rng.normal(1e6, 2, (300, 16)), np.arange(300) // 2
    y = x[:, :2] - 1e6 + rng.normal(size=(300, 2))
    ours = fit_ridge(lambda rows: asked.append(rows) or x[rows], y, groups, max_rows=50)
    assert sorted(np.concatenate(asked)) == list(range(300)) and max(map(len, asked)) == len(ours.rows) == 50
    standard, left_out = (x - x.mean(axis=0)) / x.std(axis=0), groups == groups[ours.rows[0]]
    whole = Ridge(ours.penalty).fit(standard, y)
    assert x @ ours.weight.T + ours.bias == pytest.approx(whole.predict(standard), abs=1e-6)
    refitted = Ridge(ours.penalty).fit(standard[~left_out], y[~left_out])
    assert ours.held_out[:2] == pytest.approx(refitted.predict(standard[left_out]), abs=1e-6)


def test_holm():
    assert holm([0.01, 0.04, float("nan"), 0.03]) == pytest.approx([0.03, 0.06, float("nan"), 0.06], nan_ok=True)


def eyes(rng, patients):
    """Four images a patient, which share a label and most of their noise."""
    truth = (np.arange(patients) % 2).repeat(4)

    def model():
        p = 1 / (
            1 + np.exp(-(truth + 0.9 * rng.normal(size=patients).repeat(4) + 0.19**0.5 * rng.normal(size=len(truth))))
        )
        return Predictions(np.arange(len(truth)), Scored(truth, (p > 0.6).astype(int), np.c_[1 - p, p]))

    return model(), model()


@pytest.mark.slow
def test_intervals_cover_and_the_paired_test_holds_its_level_with_correlated_eyes():
    true_auroc, rng, rows = 0.76025, np.random.default_rng(0), np.arange(200)  # Phi(1 / sqrt(2))
    covered, covered_by_image, false_alarms = [], [], []
    for trial in range(400):
        one, other = eyes(rng, 50)
        by_patient, by_image = (Resampler(groups, rows, 200, trial) for groups in (rows // 4, rows))
        first, second = (by_patient.scores(target("binary", 2).scores, run)["auroc"] for run in (one, other))
        _, low, high, _ = by_patient.interval(first)
        covered.append(low <= true_auroc <= high)
        _, low, high, _ = by_image.interval(by_image.scores(target("binary", 2).scores, one)["auroc"])
        covered_by_image.append(low <= true_auroc <= high)
        false_alarms.append(by_patient.difference(first - second).p < 0.05)
    assert 0.92 <= np.mean(covered) <= 0.98
    assert np.mean(covered_by_image) < 0.85
    assert 0.02 <= np.mean(false_alarms) <= 0.075


def test_a_seed_with_no_score_does_not_hide_the_noise_of_the_others():
    assert seed_variance([0.7, float("nan"), 0.9]) == pytest.approx(0.01)
    assert seed_variance([0.7, float("nan")]) == 0
