"""A time to an event, from a table to the report, a model and its predictions."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from bag_files import TRAIN, ridge_on_unseen, trainer, write_bags
from hazards import outcomes_for
from in_process import module_without_workers  # noqa: F401
from lifelines import KaplanMeierFitter
from lifelines.utils import concordance_index
from support import SMALL, predictions, stamps, uwfmil

from uwfmil import load_model, load_results
from uwfmil.core.spreadsheet import read_csv, write_csv
from uwfmil.mil.fast_head.trainer import FastHeadTrainer
from uwfmil.mil.problem import Part
from uwfmil.mil.trainer import Trainer
from uwfmil.targets.survival import Survival

SURVIVAL = ("--task=survival", "--label-column=status", "--time-column=months", *SMALL)
BOTH_RECIPES = ("--seeds=1", "--set=variants.strong.recipe=strong")
# For the patients in turn. Their grades go round from none to severe, and the worse the grade the shorter the time.
MONTHS = [40, 30, 12, 3, 44, 20, 9, 5, 36, 30, 15, 2, 48, 24, 12, 6]
DIED = [0, 1, 1, 1, 0, 1, 1, 1, 1, 0, 1, 1, 0, 1, 0, 1]


def c_index(table):
    return concordance_index(table.time, -table.risk, table.label.astype(int))


@pytest.fixture(scope="module")
def table(cohort, tmp_path_factory):
    folder = shutil.copytree(cohort.parent, tmp_path_factory.mktemp("survival") / "data")
    rows = read_csv(cohort)
    for number, row in enumerate(rows):
        patient = number // 2
        del row["label"]
        row |= {"status": ("alive", "dead")[DIED[patient]], "months": MONTHS[patient], "age": 50 + 7 * patient % 23}
    write_csv(folder / "labels.csv", list(rows[0]), rows)
    return folder / "labels.csv"


@pytest.fixture
def command(table, encoder):
    return ("--data", table, "--encoder", encoder, "--cache", table.parents[1] / "cache", *SURVIVAL)


@pytest.mark.parametrize("solver", ["cox", FastHeadTrainer, Trainer])
def test_each_solver_comes_near_the_true_hazards_c(solver):
    bags, problem = write_bags("graded")
    risks = 1.5 * np.r_[problem.train.labels, problem.val.labels]
    outcomes = outcomes_for(risks - 2, np.random.default_rng(0), tied=True)
    train, val = (Part(part.rows, outcomes[part.rows]) for part in (problem.train, problem.val))
    problem = problem._replace(target=Survival([]).fitted_to(train.labels), train=train, val=val)
    if solver == "cox":
        scored = ridge_on_unseen(bags, problem)
    else:
        # With half of them censored, many batches have no event.
        # So few events cannot teach attention where to look, and max pooling has nothing to learn.
        head = {"pooling": "max", "position": 0, "dropout": 0, "learning_rate": 3e-3, "epochs": 4}
        fitted = trainer(bags, problem, kind=solver, batch_size=1 if solver is FastHeadTrainer else 2, **head).fit()
        scored = fitted.decision.scored(fitted.held_out.outputs, val.labels)
    ideal = concordance_index(val.labels[:, 0], -risks[TRAIN:], val.labels[:, 1])
    assert problem.target.score(scored)["c_index"] > ideal - 0.07 > 0.65


def test_a_sweep_its_tables_its_report_and_another_horizon(command, table, without_umap):
    uwfmil("sweep", *command, *BOTH_RECIPES, "--folds=2", "--covariate=age")
    results = load_results("runs/sweep")
    assert len(set(results.runs.variant)) == 5
    for _, run in results.runs.iterrows():
        assert run.c_index == pytest.approx(
            c_index(results.predictions.query("variant == @run.variant and fold == @run.fold"))
        )
    assert set(results.comparisons.metric) == {"c_index"}
    page = (results.folder / "report.html").read_text()
    assert "Kaplan–Meier curves by risk" in page and "Efron" in page and "Nelson–Aalen" in page
    assert "Drawing it raised" not in page

    def observed():
        rows = pd.read_csv(results.folder / "clinical.csv").query("metric == 'observed' and group == 'all'")
        return set(rows.question), rows.value.tolist()

    kaplan_meier = KaplanMeierFitter().fit(MONTHS, DIED)
    assert observed() == ({"event by 15"}, pytest.approx([1 - kaplan_meier.predict(15)] * 5))

    run = results.runs.query("variant == 'strong+covariates' and fold == 0").iloc[0]
    tested = results.predictions.query("variant == @run.variant and fold == 0").set_index("image")
    before = load_model(results.folder / run.model).predict(table).set_index("image")
    np.testing.assert_allclose(before.risk[tested.index], tested.risk, atol=0.02)

    heads = (results.folder / results.runs.query("variant == 'default'").model.iloc[0]).parent
    outputs = results.folder / "state" / "outputs"
    trained = stamps(heads)
    written = stamps(outputs)
    uwfmil("sweep", *command, *BOTH_RECIPES, "--folds=2", "--covariate=age", "--horizon=35", "--no-report")
    assert stamps(heads).keys() == trained.keys() and stamps(outputs).items() >= written.items()
    assert observed() == ({"event by 35"}, pytest.approx([1 - kaplan_meier.predict(35)] * 5))
    run = load_results("runs/sweep").runs.query("variant == 'strong+covariates' and fold == 0").iloc[0]
    after = load_model(results.folder / run.model).predict(table).set_index("image")
    assert set(after.horizon) == {35} and (after.event_probability > before.event_probability).all()


def test_permuting_test_outcomes_changes_no_prediction(command, table):
    rows = [row | {"split": "test" if number >= 22 else "train"} for number, row in enumerate(read_csv(table))]
    risks = []
    for name, order in [("given", range(22, 32)), ("permuted", range(31, 21, -1))]:
        outcomes = [{column: rows[number][column] for column in ("status", "months")} for number in order]
        changed = [row | outcome for row, outcome in zip(rows[22:], outcomes, strict=True)]
        write_csv(table.with_name(f"{name}.csv"), list(rows[0]), rows[:22] + changed)
        data = ("--data", table.with_name(f"{name}.csv"))
        uwfmil("sweep", *command, *data, *BOTH_RECIPES, "--covariate=age", "--no-report", "--out", name)
        risks.append([(row["time"], row["risk"]) for row in predictions(name)])
    (times, given), (other_times, permuted) = (zip(*each, strict=True) for each in risks)
    assert given == permuted and times != other_times


def test_a_model_of_patients_its_card_and_its_predictions(command, table, without_rendering):
    options = ("--recipe=strong", "--unit=patient", "--folds=2", "--horizon=24", "--out=model.safetensors")
    uwfmil("train", *command, *options)
    card = uwfmil("card", "model.safetensors").out
    assert "11 events" in card and "C-index" in card and "AUROC by 24" in card

    uwfmil("predict", "model.safetensors", table, "--out=scored.csv", "--report=site")
    scored = pd.read_csv("scored.csv")
    assert scored.time.tolist() == MONTHS and scored.label.tolist() == DIED and set(scored.horizon) == {24}
    hazards = -np.log1p(-scored.event_probability)
    np.testing.assert_allclose(hazards / hazards[0], np.exp(scored.risk - scored.risk[0]), rtol=1e-6)
    scores = pd.read_csv("scored-scores.csv").set_index("metric").value
    assert scores.c_index == pytest.approx(c_index(scored))
    assert scores.observed == pytest.approx(1 - KaplanMeierFitter().fit(MONTHS, DIED).predict(24))
    assert "Kaplan–Meier curves by risk" in Path("site/report.html").read_text()

    without_times = table.with_name("new.csv")
    write_csv(without_times, ["image", "patient", "status"], read_csv(table))
    assert "has no months" in uwfmil("predict", "model.safetensors", without_times, "--out=new.csv", "--horizon=6").err
    sooner = pd.read_csv("new.csv")
    assert sooner.risk.tolist() == scored.risk.tolist() and (sooner.event_probability < scored.event_probability).all()
    refused = uwfmil("predict", "model.safetensors", table, "--out=late.csv", "--horizon=365", expect=2)
    assert "followed for 48" in refused.err
