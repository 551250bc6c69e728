"""The statistics of a time to an event, against lifelines and against hazards that are known."""

import numpy as np
import pandas as pd
import pytest
import torch
from hazards import outcomes_for
from hypothesis import given
from hypothesis import strategies as st
from lifelines import CoxPHFitter, KaplanMeierFitter, NelsonAalenFitter
from lifelines.utils import concordance_index
from sklearn.metrics import roc_auc_score

from uwfmil.stats.survival import cox
from uwfmil.stats.survival.concordance import concordance, has_comparable_pair
from uwfmil.stats.survival.horizon import default_horizon, horizon_scores
from uwfmil.stats.survival.kaplan_meier import event_free_shares
from uwfmil.stats.survival.likelihood import RiskSets
from uwfmil.stats.survival.rule import MAX_STEPS, fit_risk_rule
from uwfmil.targets.survival import Survival


def c_of(outcomes, risks):
    return concordance(outcomes, risks, np.ones((1, len(risks))))[0]


def linear_cohort(count, width, tied=True, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, width))
    risks = x[:, 0] - 0.5 * x[:, 1]
    return (x * rng.uniform(1, 3, width) + 5).astype(np.float32), risks, outcomes_for(risks, rng, tied)


def frame(x, outcomes):
    return pd.DataFrame(x.astype(np.float64)).add_prefix("x").assign(time=outcomes[:, 0], event=outcomes[:, 1])


@given(st.lists(st.tuples(*(st.integers(0, top) for top in (4, 1, 9, 3))), min_size=1, max_size=40))
def test_c_under_weights_is_lifelines_on_the_repeated_rows_with_ties_in_time_and_risk(rows):
    times, events, risks, counts = np.array(rows).T
    outcomes = np.column_stack([times, events]).astype(float)
    (ours,) = concordance(outcomes, risks.astype(float), counts[None].astype(float))
    drawn = np.repeat(np.arange(len(rows)), counts)
    if has_comparable_pair(outcomes[drawn]):
        assert ours == pytest.approx(concordance_index(times[drawn], -risks[drawn], events[drawn]))
    else:
        assert np.isnan(ours)


def test_c_of_a_larger_cohort_under_several_weightings():
    _, risks, outcomes = linear_cohort(700, 2, tied=False)
    weights = np.random.default_rng(0).integers(0, 3, (3, 700))
    for ours, counts in zip(concordance(outcomes, risks, weights.astype(float)), weights, strict=True):
        times, events = outcomes.repeat(counts, axis=0).T
        assert ours == pytest.approx(concordance_index(times, -risks.repeat(counts), events))


@pytest.mark.parametrize(("count", "width", "penalty"), [(200, 5, 1e-9), (200, 5, 8.0), (30, 40, 1.0)])
def test_the_cox_fit_is_lifelines_with_ties(count, width, penalty):
    x, _, outcomes = linear_cohort(count, width)
    ours = cox.fit_cox(x.__getitem__, outcomes, np.arange(count), [penalty])
    # lifelines multiplies its penalty by the rows, and standardises by the sample's standard deviation.
    theirs = CoxPHFitter(penalizer=ours.penalty / count * (count - 1) / count).fit(frame(x, outcomes), "time", "event")
    np.testing.assert_allclose(ours.weight[0], theirs.params_, atol=3e-4)
    assert (x @ ours.weight[0] + ours.bias).mean() == pytest.approx(0, abs=1e-5)


def test_both_forms_of_the_partial_likelihood_are_lifelines():
    x, _, outcomes = linear_cohort(150, 3)
    theirs = CoxPHFitter().fit(frame(x, outcomes), "time", "event")
    risks = x @ theirs.params_.to_numpy()
    loss, gradient = RiskSets(outcomes).loss_and_gradient(risks)
    assert loss == pytest.approx(-theirs.log_likelihood_)

    outputs = torch.tensor(risks[:, None], requires_grad=True)
    in_torch = Survival([]).full_batch_loss()
    total = in_torch(outputs, torch.tensor(outcomes), torch.ones(150, 1)).sum()
    assert total.item() == pytest.approx(loss)
    np.testing.assert_allclose(torch.autograd.grad(total, outputs)[0][:, 0], gradient, atol=1e-9)
    assert in_torch(outputs, torch.tensor(outcomes * [1, 0]), torch.ones(150, 1)).sum() == 0


def test_the_baseline_at_equal_risks_is_nelson_and_aalens():
    *_, outcomes = linear_cohort(150, 2)
    baseline = RiskSets(outcomes).baseline(np.zeros(150))
    theirs = NelsonAalenFitter().fit(*outcomes.T).cumulative_hazard_at_times([0.1, 0.5, 1.1, 99])
    np.testing.assert_allclose(baseline.at(np.array([0.1, 0.5, 1.1, 99])), theirs)


def test_held_out_risks_do_not_flatter_where_a_patients_images_are_alike():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(150, 200)).repeat(2, axis=0)
    outcomes = outcomes_for(np.zeros(150), rng).repeat(2, axis=0)
    by_patient = cox.fit_cox(x.__getitem__, outcomes, np.arange(300) // 2)
    by_image = cox.fit_cox(x.__getitem__, outcomes, np.arange(300))
    assert c_of(outcomes, by_patient.held_out[:, 0]) < 0.56
    assert c_of(outcomes, by_image.held_out[:, 0]) > 0.7
    assert by_patient.penalty > 10 * by_image.penalty


def test_a_cohort_past_the_limits_is_read_once_and_keeps_its_largest_components(monkeypatch):
    monkeypatch.setattr(cox, "MAX_SAMPLE", 100)
    monkeypatch.setattr(cox, "BLOCK", 128)
    monkeypatch.setattr(cox, "MAX_CELLS", 600 * 4)
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(600, 3))
    x = factors @ rng.normal(size=(3, 30)) + 0.1 * rng.normal(size=(600, 30))
    outcomes = outcomes_for(factors[:, 0], rng)
    reads = []
    fitted = cox.fit_cox(lambda rows: reads.append(rows) or x[rows], outcomes, np.arange(600))
    assert sorted(np.concatenate(reads)) == list(range(600)) and max(map(len, reads)) == 128
    assert np.corrcoef(x @ fitted.weight[0], factors[:, 0])[0, 1] > 0.98


def test_features_that_do_not_vary_give_one_risk():
    *_, outcomes = linear_cohort(20, 2)
    fitted = cox.fit_cox(np.ones((20, 3)).__getitem__, outcomes, np.arange(20))
    assert not fitted.weight.any()
    assert not fit_risk_rule(fitted.held_out, outcomes, 1.0).predicted(fitted.held_out).any()


def test_the_rule_recovers_the_true_risk_and_probability_from_any_scale():
    _, risks, outcomes = linear_cohort(5000, 2, tied=False)
    for scale, shift in [(0.001, 3), (40, -7)]:
        outputs = scale * risks[:, None] + shift
        rule = fit_risk_rule(outputs, outcomes, 0.5)
        np.testing.assert_allclose(rule.predicted(outputs), risks, atol=0.2)
        np.testing.assert_allclose(rule.probabilities(outputs)[:, 0], 1 - np.exp(-0.5 * np.exp(risks)), atol=0.02)
        assert len(rule.times) <= MAX_STEPS and rule.times[-1] == outcomes[:, 0].max()


def test_the_rule_never_turns_a_ranking_over():
    _, risks, outcomes = linear_cohort(100, 2)
    assert fit_risk_rule(-risks[:, None], outcomes, None).slope > 0


def test_the_horizons_figures_allow_for_censoring():
    rng = np.random.default_rng(0)
    risks = rng.normal(size=20_000)
    uncensored = outcomes_for(risks, np.random.default_rng(1), lost=1e9)
    censored = outcomes_for(risks, np.random.default_rng(1), lost=1)
    probabilities = 1 - np.exp(-np.exp(risks))
    happened = uncensored[:, 0] <= 1
    truth = {
        "auroc": roc_auc_score(happened, risks),
        "brier": np.mean((probabilities - happened) ** 2),
        "observed": happened.mean(),
    }
    for outcomes, tolerance in [(uncensored, 1e-9), (censored, 0.01)]:
        scores = horizon_scores(outcomes, probabilities, 1, np.ones((1, len(risks))))
        assert {name: scores[name][0] for name in truth} == pytest.approx(truth, abs=tolerance)


def test_the_observed_share_is_kaplan_and_meiers_in_each_resample_with_ties_at_the_horizon():
    *_, outcomes = linear_cohort(200, 2)
    outcomes[outcomes[:, 0] > 1] = [1, 0]  # the study ended there
    weights = np.random.default_rng(0).integers(0, 3, (3, 200))
    scores = horizon_scores(outcomes, np.linspace(0, 1, 200), 1, weights.astype(float))
    times = np.array([0, 0.25, 0.6, 1])
    curves = event_free_shares(outcomes, times, weights.astype(float))
    for observed, curve, counts in zip(scores["observed"], curves, weights, strict=True):
        theirs = KaplanMeierFitter().fit(*outcomes.repeat(counts, axis=0).T).survival_function_at_times(times)
        np.testing.assert_allclose(curve, theirs)
        assert observed == pytest.approx(1 - theirs[1])
    assert np.isfinite(scores["auroc"]).all()
    beyond = horizon_scores(outcomes, np.linspace(0, 1, 200), 1.5, weights.astype(float))
    assert np.isnan([beyond[name] for name in ("auroc", "brier", "observed")]).all()


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([(100, 1), (738, 0), (900, 0)], 730),
        ([(0.1, 1), (0.29, 0), (9, 0)], 0.29),
        ([(1, 0), (2, 0), (7.25, 1)], 7.25),
        ([(0, 1), (0, 0), (3, 1)], 3),
    ],
)
def test_the_default_horizon(rows, expected):
    assert default_horizon(np.array(rows, dtype=float)) == expected


def test_a_censored_batch_gives_a_finite_step_and_the_loss_is_least_at_the_true_order():
    _, risks, outcomes = linear_cohort(2000, 2)
    loss = Survival([]).fitted_to(outcomes).loss()
    wanted = torch.tensor(loss.wanted(outcomes))

    def total(outputs):
        return loss(torch.tensor(outputs[:, None]), wanted, torch.ones(2000, 1)).sum()

    assert total(risks / 2) < total(0 * risks) < total(-risks / 2)
    outputs = torch.tensor([[1000.0], [-1000.0]], requires_grad=True)
    censored = torch.tensor(loss.wanted(np.array([[1.0, 0], [0.0, 0]]))).float()
    (gradient,) = torch.autograd.grad(loss(outputs, censored, torch.ones(2, 1)).sum(), outputs)
    assert 0 < gradient[0] < 100 and gradient[1] == 0
