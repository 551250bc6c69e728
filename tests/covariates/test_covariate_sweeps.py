"""Covariates from a table to the report, and through train and predict."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from in_process import module_without_workers  # noqa: F401
from sklearn.metrics import roc_auc_score
from support import stamps, uwfmil, write_cohort

from uwfmil import load_model
from uwfmil.cluster.graph import Plan
from uwfmil.cohort.synthetic import GRADES
from uwfmil.core.spreadsheet import read_csv, write_csv
from uwfmil.workflows.outputs import find_ledger

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("covariates")]
COVARIATES = ("--covariate=age", "--covariate=site")
JOINT = "strong+covariates"


def write_table(path, rows):
    write_csv(Path(path), list(rows[0]), rows)
    return path


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """The label follows age, and nothing in the images. One patient has a site of their own."""
    table = write_cohort(tmp_path_factory.mktemp("covariates"), 40, size=(224, 224))
    rng = np.random.default_rng(0)
    ages = rng.normal(60, 10, 40).round(1)
    labels = ages + rng.normal(0, 6, 40) > 60
    made = []
    for number, row in enumerate(read_csv(table)):
        patient = number // 2
        known = {
            "image": str(table.parent / row["image"]),
            "label": int(labels[patient]),
            "grade": GRADES.index(row["label"]),
            "age": "/" if patient == 7 else ages[patient],
            "site": "Tuvalu" if patient == 39 else ["Leeds", "York", "York"][patient % 3],
            "fold": patient // 20,
        }
        made.append(row | known)
    return made


@pytest.fixture(scope="module")
def options(encoder, tmp_path_factory):
    cache = tmp_path_factory.mktemp("covariates-cache")
    sizes = ("--set=images.size=224", "--set=report.resamples=100", "--set=head.epochs=3", "--no-group-repeats")
    return ("--encoder", encoder, "--cache", cache, "--recipe=strong", "--device=cpu", "--workers=1", *sizes)


@pytest.fixture(scope="module")
def swept(rows, options, tmp_path_factory):
    folder = tmp_path_factory.mktemp("covariates-sweep")
    table = write_table(folder / "labels.csv", rows)
    ran = uwfmil("sweep", "--data", table, *options, *COVARIATES, "--seeds=2", "--no-report", "--out", folder / "out")
    return folder / "out", ran


def probabilities(sweep, variant, fold=None):
    found = [row for row in read_csv(Path(sweep, "predictions.csv")) if (row["variant"], row["seed"]) == (variant, "0")]
    return {row["image"]: float(row["p_1"]) for row in found if fold in (None, row["fold"])}


def test_three_variants_and_the_gain_first(swept, rows):
    out, ran = swept
    runs = [(row["variant"], row["encoder"] == "none", bool(row["model"])) for row in read_csv(out / "results.csv")]
    assert runs == [("strong", False, True)] * 4 + [(JOINT, False, True)] * 4 + [("covariates", True, False)] * 2
    auroc = {row["variant"]: float(row["mean"]) for row in read_csv(out / "summary.csv") if row["metric"] == "auroc"}
    folds = [[row for row in rows if row["fold"] == fold and row["age"] != "/"] for fold in (0, 1)]
    of_age = np.mean([roc_auc_score([row["label"] for row in fold], [row["age"] for row in fold]) for fold in folds])
    assert auroc["covariates"] > of_age - 0.05 > auroc["strong"]
    assert auroc[JOINT] > auroc["covariates"] - 0.05

    assert ran.out.strip().startswith("What the images add")
    gain = next(line for line in ran.out.splitlines() if JOINT in line).replace("−", "-").split()[-4]
    assert float(gain) == pytest.approx(auroc[JOINT] - auroc["covariates"], abs=6e-4)
    assert "age in 2 of 80" in ran.err

    plan, _ = find_ledger(out).current()
    assert [task.step.key() for task in Plan.from_stored(plan.stored).tasks] == [task.key for task in plan.tasks]


def test_the_report_leads_with_the_gain(swept, without_rendering):
    out = shutil.copytree(swept[0], "out")
    assert "was not drawn. Drawing" not in uwfmil("report", out).err
    page = Path(out, "report.html").read_text()
    assert page.index("The paired gain is") < page.index("has the highest mean")
    assert "Nothing was imputed" not in page and "Tuvalu" not in page
    assert [row["Missing"] for row in read_csv(Path(out, "tables/labels-covariates.csv"))] == ["2 of 80", "0 of 80"]


def test_test_outcomes_change_no_prediction(swept, rows, options):
    patients = np.random.default_rng(1).permutation(20)
    permuted = [row | {"label": rows[2 * patients[number // 2]]["label"]} for number, row in enumerate(rows[:40])]
    table = write_table("labels.csv", permuted + rows[40:])
    uwfmil("sweep", "--data", table, *options, *COVARIATES, "--seeds=1", "--no-report", "--out=out")
    for variant in ("covariates", JOINT):
        assert probabilities("out", variant, "0") == probabilities(swept[0], variant, "0")
        assert probabilities("out", variant, "1") != probabilities(swept[0], variant, "1")


def test_an_edit_redoes_the_covariates_runs_and_no_head(swept, rows, options):
    shutil.copytree(swept[0], "out")
    heads = stamps("out/models/labels", "*/strong/*.safetensors")
    table = write_table("labels.csv", [rows[0] | {"age": 80}, *rows[1:]])
    uwfmil("sweep", "--data", table, *options, *COVARIATES, "--seeds=2", "--no-report", "--out=out")
    assert heads and stamps("out/models/labels", "*/strong/*.safetensors") == heads
    for variant in ("covariates", JOINT):
        before = probabilities(swept[0], variant, "0")
        after = probabilities("out", variant, "0")
        # It is a test image of this fold, so nothing is learnt from it there.
        assert [image for image in before if before[image] != after[image]] == [rows[0]["image"]]


def test_a_runs_model_predicts_what_its_sweep_did(swept, rows):
    out, _ = swept
    model = next(row["model"] for row in read_csv(out / "results.csv") if row["variant"] == JOINT)
    predicted = load_model(out / model).predict(write_table("new.csv", rows[10:16]))
    tested = probabilities(out, JOINT, "0")
    assert list(predicted.p_1) == pytest.approx([tested[image] for image in predicted.image], abs=1e-4)

    uwfmil("predict", out, rows[0]["image"], "--out=images.csv")
    assert "baseline" in uwfmil("predict", out, "new.csv", "--variant=covariates", "--out=p.csv", expect=2).err


def test_train_makes_the_joint_model(rows, options):
    table = write_table("labels.csv", rows)
    labels = ("--label-column=grade", "--recipe=paper")  # a logit for each grade joins as one score
    uwfmil("train", "--data", table, *options, *labels, *COVARIATES, "--out=m.safetensors")
    card = uwfmil("card", "m.safetensors").out
    assert "The paired gain is" in card and "| age | a number | 2 of 80 |" in card
    assert b"tuvalu" not in Path("m.safetensors").read_bytes().lower()

    def predict(expect, **cells):
        table = write_table("new.csv", [rows[0], rows[1] | cells])
        return uwfmil("predict", "m.safetensors", table, "--out=p.csv", expect=expect).err

    assert "age in 1 of 2" in predict(0, age="NA", site="TUVALU")
    assert all(row["predicted"] for row in read_csv(Path("p.csv")))
    assert "check its unit" in predict(0, age="720")
    assert "row 3: site is 'Hull', a category that the model never saw" in predict(2, site="Hull")
    assert "row 3: age is 'old', where a plain number" in predict(2, age="old")
    assert "a code for missing" in predict(2, age="999")
    assert "needs age, site" in uwfmil("predict", "m.safetensors", rows[0]["image"], "--out=p.csv", expect=2).err
    table = write_table("new.csv", [{"image": rows[0]["image"], "age": 50}])
    assert "no column site" in uwfmil("predict", "m.safetensors", table, "--out=p.csv", expect=2).err
