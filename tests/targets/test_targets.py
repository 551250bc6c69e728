"""Several targets in one sweep, of every kind, through to prediction."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from bag_files import TRAIN, VAL, parameters, ridge_on_unseen, trainer, write_bags
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference
from support import SMALL, numbered_example, uwfmil

import uwfmil as api
from uwfmil.cohort.audit import audit_table
from uwfmil.cohort.cohort import Cohort
from uwfmil.cohort.reading import read_cohort
from uwfmil.cohort.settings import Dataset
from uwfmil.cohort.synthetic import GRADES
from uwfmil.cohort.tables import read_table
from uwfmil.core.errors import InputError
from uwfmil.core.spreadsheet import read_csv, write_csv
from uwfmil.mil.problem import Part
from uwfmil.mil.trainer import Trainer
from uwfmil.stats.decision import best_f1_threshold
from uwfmil.stats.metrics import Scored
from uwfmil.targets.multilabel import Multilabel
from uwfmil.targets.regression import Regression

pytestmark = pytest.mark.xdist_group("targets")
STUDY = """
[datasets.d]
source = "t.csv"
folds = 2
validation = 0.4
targets = { size = {}, ill = {}, signs = { columns = ["a", "b"] } }
[variants.strong]
recipe = "strong"
[variants.tuned]
finetune.blocks = 1
head.epochs = 1
"""


@given(st.integers(0, 10_000))
def test_regression_metrics_are_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    truth, weights = rng.normal(1e4, 10, 30), np.r_[1, 1, rng.integers(0, 3, 28)]
    predicted = truth + rng.normal(2, 8, 30)
    x, y = truth.repeat(weights), predicted.repeat(weights)
    expected = {"mae": reference.mean_absolute_error(x, y), "rmse": reference.root_mean_squared_error(x, y)}
    expected |= {"r2": reference.r2_score(x, y), "pearson": np.corrcoef(x, y)[0, 1]}
    ours = Regression([]).scores(Scored(truth, predicted, None), weights[None].astype(float))
    assert {name: value[0] for name, value in ours.items()} == pytest.approx(expected)
    assert np.isnan(Regression([]).score(Scored(truth, np.full(30, 0.1), None))["pearson"])


@given(st.integers(0, 10_000))
def test_multilabel_metrics_are_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    truth, predicted = np.r_[[[0] * 3, [1] * 3], rng.integers(0, 2, (28, 3))], rng.integers(0, 2, (30, 3))
    p, w = rng.integers(0, 5, (30, 3)) / 4, {"sample_weight": np.r_[1, 1, rng.integers(0, 3, 28)]}
    ours = Multilabel(list("abc")).scores(Scored(truth, predicted, p), w["sample_weight"][None].astype(float))
    expected = {
        "auroc": reference.roc_auc_score(truth, p, **w),
        "aupr": reference.average_precision_score(truth, p, **w),
    }
    for name in ("f1", "precision", "recall"):
        expected[name] = getattr(reference, f"{name}_score")(truth, predicted, average="macro", zero_division=0, **w)
    expected["accuracy"] = 1 - reference.hamming_loss(truth, predicted, **w)
    expected["auroc_b"] = reference.roc_auc_score(truth[:, 1], p[:, 1], **w)
    assert {name: ours[name][0] for name in expected} == pytest.approx(expected)
    cut = best_f1_threshold(p[:, 0], truth[:, 0])
    best = max(reference.f1_score(truth[:, 0], p[:, 0] >= each) for each in p[:, 0])
    assert reference.f1_score(truth[:, 0], p[:, 0] >= cut) == pytest.approx(best)


def test_a_label_that_is_neither_there_nor_found_lowers_no_mean():
    truth = np.array([[1, 0, 0], [0, 1, 0], [0, 0, 0]])
    perfect = Multilabel(list("abc")).score(Scored(truth, truth, truth * 1.0))
    assert {perfect[name] for name in Multilabel.metrics} == {1}
    wrong = Multilabel(list("abc")).score(Scored(truth, np.array([[1, 0, 1], [0, 0, 0], [0, 0, 0]]), truth * 1.0))
    assert [wrong[name] for name in ("f1", "precision", "recall")] == pytest.approx([1 / 3, 1 / 3, 1 / 2])


def test_a_number_is_stratified_by_quantile():
    examples = [numbered_example(i, float(i**2)) for i in range(100)]
    for fold in audit_table(Cohort(Dataset(source="t"), [], "regression", examples)).folds:
        assert np.bincount(np.array(fold["test"]) // 20).tolist() == [4] * 5


def relabelled(kind):
    files, problem = write_bags("graded")
    grades = np.r_[problem.train.labels, problem.val.labels]
    labels = 500 + 40.0 * grades if kind == "regression" else np.c_[grades > 0, grades > 1].astype(int)
    goal = (Regression([]) if kind == "regression" else Multilabel(["a", "b"])).fitted_to(labels[:TRAIN])
    train, val = (Part(rows, labels[rows]) for rows in (np.arange(TRAIN), TRAIN + np.arange(VAL)))
    return files, problem._replace(target=goal, train=train, val=val)


@pytest.mark.parametrize("kind", ["regression", "multilabel"])
def test_both_heads_learn_it_and_the_best_epoch_is_kept(kind):
    files, problem = relabelled(kind)
    # One tile alone carries the label here, so none may be dropped.
    fitted = trainer(files, problem, epochs=12, learning_rate=3e-3, position=0, dropout=0).fit()
    scores = [line["val_score"] for line in fitted.about["history"]]
    assert scores[fitted.about["best_epoch"] - 1] == (min if kind == "regression" else max)(scores)
    ridge = problem.target.score(ridge_on_unseen(files, problem))
    if kind == "regression":  # the mean is 26 out
        assert max(min(scores), ridge["mae"]) < 14
    else:
        assert min(max(scores), ridge["auroc"]) > 0.9


@pytest.mark.parametrize("kind", ["regression", "multilabel"])
def test_the_written_out_gradient_is_autograds(kind):
    fast = trainer(*relabelled(kind), epochs=1)
    plain = trainer(fast.bags, fast.problem, kind=Trainer, epochs=1)
    fast.fit(), plain.fit()
    torch.testing.assert_close(parameters(fast), parameters(plain), atol=5e-4, rtol=0)


def test_each_label_is_weighted_by_its_own_rarity():
    training = np.array([[1, 1], [0, 1], [0, 1], [0, 0]])
    assert Multilabel(["a", "b"]).loss_weights(training)(training[:2]).tolist() == [[2, 4 / 6], [4 / 6, 4 / 6]]


@pytest.fixture(scope="module")
def swept(cohort, encoder, tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("targets"), read_csv(cohort)
    for number, row in enumerate(rows):
        grade = GRADES.index(row.pop("label"))
        row |= {
            "image": str(cohort.parent / row["image"]),
            "size": 10 * grade + number / 7,
            "a": grade % 2,
            "b": int(grade > 0),
        }
        row["ill"] = "" if number % 8 == 1 else "yes" if grade > 1 else "no"
    write_csv(folder / "t.csv", list(rows[0]), rows)
    (folder / "s.toml").write_text(STUDY)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("uwfmil.report.drawing.plots.FEWEST_UMAP_POINTS", 10**6)
        ran = uwfmil("sweep", folder / "s.toml", *SMALL, "--encoder", encoder, "--seeds=1", "--out", folder / "out")
    assert all(f"\nd, {name}\n" in ran.out for name in ("size", "ill", "signs"))
    return api.load_results(folder / "out")


def test_the_targets_share_features_and_folds_and_a_blank_leaves_one_target(swept):
    assert len(list((swept.folder / "cache/features").iterdir())) == 2  # frozen, and the tuned block's input
    tested = swept.predictions.query("variant == 'default'").groupby("target")
    folds = {name: dict(zip(rows.image, rows.fold, strict=True)) for name, rows in tested}
    assert folds["size"] == folds["signs"] == dict(swept.splits.query("split == 'test'")[["image", "fold"]].values)
    assert len(folds["ill"]) == 28 and folds["ill"].items() < folds["size"].items()
    assert [row["target"] for row in read_csv(swept.folder / "rejected.csv")] == ["ill"] * 4


def test_the_saved_predictions_reproduce_each_targets_scores(swept):
    for _, run in swept.runs.iterrows():
        rows = swept.predictions.query("variant == @run.variant and fold == @run.fold and target == @run.target")
        if run.target == "size":
            truth, predicted = rows.label.astype(float), rows.predicted.astype(float)
            others = swept.predictions.query("variant == 'strong' and fold != @run.fold and target == 'size'")
            assert run.mae == pytest.approx(reference.mean_absolute_error(truth, predicted))
            assert run.baseline_mae == pytest.approx((truth - others.label.astype(float).mean()).abs().mean())
        elif run.target == "signs":
            truth, said = (
                column.str.get_dummies(";").reindex(columns=["a", "b"], fill_value=0)
                for column in (rows.label, rows.predicted)
            )
            assert run.auroc == pytest.approx(reference.roc_auc_score(truth, rows[["p_a", "p_b"]]))
            assert (said.b == (rows.p_b >= run.threshold_b)).all()
    for _, row in swept.comparisons.query("target == 'size'").iterrows():
        mae = swept.summary.query("metric == 'mae'").set_index("variant")["mean"]
        assert row.difference == pytest.approx(mae[row.variant_b] - mae[row.variant_a]) and row.difference >= 0


def test_the_report_has_each_kinds_figures(swept):
    page = (swept.folder / "report.html").read_text()
    assert page.count("Not drawn") == page.count("UMAP needs at least") == 3
    assert {"d_size-scatter", "d_size-bland-altman", "d_signs-curves"} <= {
        p.stem for p in swept.folder.glob("figures/*")
    }
    assert read_csv(swept.folder / "tables/d_size-encoders.csv")[-1]["Encoder"] == "Predicting the mean"
    assert [row["Label"] for row in read_csv(swept.folder / "tables/d_signs-labels.csv")] == ["a", "b"] * 3


def test_each_model_predicts_what_the_sweep_did_and_is_scored_on_its_own_columns(swept):
    table = swept.folder.parent / "t.csv"
    for _, run in swept.runs.query("fold == 1 and target != 'ill'").iterrows():
        theirs = swept.predictions.query("variant == @run.variant and fold == 1 and target == @run.target")
        ours = api.load_model(swept.folder / run.model).predict(table).set_index("image").loc[theirs.image]
        if run.target == "size":
            np.testing.assert_allclose(
                ours[["label", "predicted"]], theirs[["label", "predicted"]].astype(float), atol=1e-2
            )
        else:
            np.testing.assert_allclose(ours[["p_a", "p_b"]], theirs[["p_a", "p_b"]], atol=1e-3)
            assert ours.label.tolist() == theirs.label.tolist()
    assert "choose with --target" in uwfmil("predict", swept.folder, table, "--out=p.csv", expect=2).err
    assert "RMSE" in uwfmil("predict", swept.folder, table, "--target=size", "--out=p.csv").out
    assert "On 28 labelled" in uwfmil("predict", swept.folder, table, "--target=ill", "--out=p.csv").out
    assert len(api.load_model(swept.folder, target="signs", variant="strong").predict(table)) == 32
    uwfmil("export", swept.folder, "--format=pt", "--out=bags")
    assert list(read_csv(Path("bags/bags.csv"))[0]) == ["file", "image", "size", "ill", "signs"]


def test_a_real_tables_grades_and_lesions(real_data):
    table = shutil.copy(real_data / "tables/mmrdr/UWF.csv", ".")
    for name in read_table(Path(table), {"image": ""}).column("image"):
        Path("img").mkdir(exist_ok=True)
        Path(name).touch()
    lesions, mistyped = {"task": "multilabel"}, "[1, 0, 2, 0, 0, 0, 0]"
    with pytest.raises(InputError, match=re.escape(f"the label {mistyped} is not")):
        read_cohort(Dataset(source=".", preset="mmrdr", targets={"grade": {}, "lesion": lesions}))
    targets = {"grade": {}, "lesion": {**lesions, "drop": [mistyped]}}
    cohort = read_cohort(Dataset(source=".", preset="mmrdr", targets=targets))
    grade, lesion = cohort.by_target.values()
    assert (grade.task, lesion.classes, lesion.examples[1].label) == ("graded", list("1234567"), [1, 1, 1, 0, 0, 0, 0])


@pytest.mark.parametrize(("metric", "cell", "expected"), [("mae", "12", 12.0), ("c_index", "12+", "12+")])
def test_results_give_labels_as_numbers_only_for_a_kind_whose_labels_are_numbers(metric, cell, expected):
    for name in ("results", "splits", "comparisons"):
        Path(f"{name}.csv").write_text("dataset\n")
    Path("summary.csv").write_text(f"metric\n{metric}\nbaseline_{metric}\n")
    Path("predictions.csv").write_text(f"label,predicted\n{cell},{cell}\n")
    assert api.load_results(".").predictions.values.tolist() == [[expected, expected]]
