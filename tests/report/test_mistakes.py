"""The ranking of errors.csv, on generated features and made-up outputs."""

import numpy as np
import pytest
from simulated import add_arm, cohort_results, written
from sklearn.linear_model import LogisticRegression, RidgeCV

from uwfmil.report.results.mistakes import mistakes_by_kind, ranking, wrong_in_every_arm
from uwfmil.report.sections.mistakes import mistakes_section
from uwfmil.stats.decision import PROBABILITY_FLOOR, ClassRule, fit_decision
from uwfmil.stats.metrics import Scored
from uwfmil.targets.multilabel import RuleForEachFinding
from uwfmil.targets.regression import Unscaling
from uwfmil.targets.survival import Survival

HALF = ClassRule(threshold=0.5)


def with_outputs(data, folder, rule, *by_seed):
    return add_arm(data, folder, lambda seed, _, test: (np.array(by_seed[seed], float)[test], rule), len(by_seed))


@pytest.mark.parametrize("head", ["ridge", "softmax"])
@pytest.mark.parametrize("draw", range(3))
def test_planted_labels_come_first(tmp_path, head, draw):
    rng = np.random.default_rng(draw)
    grades = rng.choice(5, 600, p=[0.45, 0.11, 0.2, 0.18, 0.06])
    features = np.column_stack([grades + rng.normal(0, 1, 600), rng.normal(size=(600, 10))])
    planted = rng.choice(np.flatnonzero(grades == 0), 10, replace=False)
    labels = grades.copy()
    labels[planted] = 4

    def predict(_, train, test):
        if head == "softmax":
            model = LogisticRegression(class_weight="balanced").fit(features[train], labels[train])
            return model.decision_function(features[test]), ClassRule()
        outputs = RidgeCV().fit(features[train], labels[train]).predict(features)[:, None]
        return outputs[test], fit_decision(outputs[train], labels[train], 5, ordinal=True, calibrate=True)

    data = cohort_results("graded", "01234", labels)
    ranked = ranking(data, add_arm(data, tmp_path, predict))
    assert sorted(ranked.rows) == list(range(600))
    assert np.isin(ranked.rows[:30], planted).sum() >= 7


def test_a_grade_that_is_further_off_comes_first_though_its_label_is_no_less_likely(tmp_path):
    data = cohort_results("graded", "01234", [0] * 6)
    logits = 5 * np.eye(5)[[1, 4, 0, 2, 3, 0]]
    arm = with_outputs(data, tmp_path, ClassRule(), logits)
    assert ranking(data, arm).rows[:4].tolist() == [1, 4, 3, 0]
    assert {kind: len(own.rows) for kind, own in mistakes_by_kind(data, arm).items()} == {
        "graded too low": 0,
        "graded too high": 4,
    }


def test_probabilities_at_their_floor_are_ranked_by_the_outputs(tmp_path):
    data = cohort_results("binary", ["no", "yes"], [0] * 6 + [1] * 6 + [0] * 12)
    outputs = np.array([60, 80, 70, 90, 50, 100] + [200] * 6 + [-100] * 12)[:, None]
    ranked = ranking(data, with_outputs(data, tmp_path, ClassRule(threshold=0.5, floor=PROBABILITY_FLOOR), outputs))
    assert len(set(ranked.doubt[:6])) == 1
    assert ranked.rows[:6].tolist() == [5, 3, 1, 2, 0, 4]


def test_seeds_vote_and_every_arm_must_be_wrong(tmp_path):
    data = cohort_results("binary", ["no", "yes"], [1] * 6)
    seeds = np.array([[-9, -1, 1, 1, -2, 3], [-9, -1, 1, 1, -2, 3], [-9, 9, -9, 1, -2, 3]])[..., None]
    one = with_outputs(data, tmp_path, HALF, *seeds)
    other = with_outputs(data, tmp_path, HALF, np.array([-1, 1, -1, 1, -9, 1])[:, None])
    ranked = ranking(data, one)
    assert ranked.rows.tolist() == [0, 4, 1, 2, 3, 5]
    assert ranked.seeds_wrong.tolist() == [3, 3, 2, 1, 0, 0]
    assert ranked.scored.predicted.tolist() == [0, 0, 0, 1, 1, 1]
    assert wrong_in_every_arm(data, [one, other]).tolist() == [4, 0]
    (table,) = mistakes_section(data, None)
    assert table.rows[0] == ["e0", "6", "3 (50%)", "3", "0"]
    assert table.caption.endswith("Wrong in all 2 rows: 2.")


@pytest.mark.parametrize(
    ("task", "classes", "label", "rule", "usual", "odd", "kind"),
    [
        ("multiclass", "abc", 1, ClassRule(), [0, 1, 0], [3, 0, 0], "b missed"),
        ("multilabel", "ab", [1, 0], RuleForEachFinding([HALF, HALF]), [-0.1, 0.1], [4, 4], "b called falsely"),
        ("regression", "", 60.0, Unscaling(60, 10), [0.1], [-2], "too low"),
    ],
)
def test_other_kinds_of_target(tmp_path, task, classes, label, rule, usual, odd, kind):
    data = cohort_results(task, classes, [label] * 12)
    arm = with_outputs(data, tmp_path, rule, [odd if row == 7 else usual for row in range(12)])
    rows = written(data, tmp_path, "errors.csv")
    assert list(rows[0])[:6] == ["dataset", "encoder", "variant", "image", "label", "predicted"]
    assert (len(rows), rows[0]["image"]) == (12, data.cohort.examples[7].name)
    assert mistakes_by_kind(data, arm)[kind].rows[0] == 7


def test_an_early_event_at_a_low_risk_is_the_most_doubted():
    outcomes = np.column_stack([np.arange(1.0, 41), np.arange(40) % 3 > 0])
    risks = np.linspace(2, -2, 40)
    risks[4] = -4
    scored = Scored(outcomes, risks, np.zeros((40, 0)))
    assert Survival([]).doubts(scored).argmax() == 4
    assert Survival([]).kinds_of_mistake(scored)["risk too low"][4]
