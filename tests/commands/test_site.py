"""A model at another site: `predict` holds it to its card and reports on it, and `recalibrate` fits it there."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from dicoms import write_dicom
from in_process import module_without_workers  # noqa: F401
from PIL import Image, ImageEnhance
from sklearn.metrics import confusion_matrix, roc_auc_score
from support import CLASSES, uwfmil, write_cohort

from uwfmil.cohort.synthetic import GRADES
from uwfmil.core.spreadsheet import read_csv, write_csv
from uwfmil.imaging.canvas import load_canvas
from uwfmil.migrations.model import upgrade_card
from uwfmil.mil.saved.model_file import read_card, read_model_arrays
from uwfmil.mil.saved.site_distance import SiteDistance

pytestmark = pytest.mark.xdist_group("site")
QUICK = ("--recipe=strong", "--set=images.size=224", "--set=report.resamples=100", "--folds=2", "--device=cpu")
FEW_RESAMPLES = "--set=report.resamples=100"
QUESTION = "moderate or above"
NEW = Path("new.safetensors")


@pytest.fixture(scope="module")
def train(cohort, encoder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site-models")

    def trained(name, *flags, data=cohort):
        out = folder / f"{name}.safetensors"
        uwfmil("train", "--data", data, "--encoder", encoder, *QUICK, f"--cache={folder}/cache", *flags, "--out", out)
        return out

    return trained


@pytest.fixture(scope="module")
def model(train):
    return train("graded", *CLASSES, "--referable=moderate", "--sensitivity=0.8")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """48 images of 24 new patients, from a camera that washes out the lesions."""
    table = write_cohort(tmp_path_factory.mktemp("site"), 24, seed=1, size=(280, 224))
    rows = read_csv(table)
    for number, row in enumerate(rows):
        path = table.parent / row["image"]
        ImageEnhance.Contrast(Image.open(path)).enhance(0.6).save(path)
        row["clinic"] = "north" if number < 24 else "south"
    write_csv(table, list(rows[0]), rows)
    return table


def table_of(site, rows, name="part.csv", **changes):
    """A table here, of some of the site's rows. `changes` make a column's cell from a row."""
    rows = [row | {"image": str(site.parent / row["image"])} for row in rows]
    rows = [row | {column: change(row) for column, change in changes.items()} for row in rows]
    write_csv(Path(name), list(rows[0]), rows)
    return name


def figures(path, level="image", group="all"):
    rows = read_csv(Path(path))
    return {row["metric"]: row for row in rows if (row["level"], row["group"]) == (level, group)}


def test_a_site_is_scored_at_the_files_threshold_and_held_to_the_card(model, site):
    rows = read_csv(site)
    rows[0]["label"] = rows[1]["label"] = ""
    ran = uwfmil("predict", model, table_of(site, rows), "--by=clinic", "--out=p.csv")
    graded = read_csv(Path("p.csv"))[2:]
    positive = np.array([row["label"] in GRADES[2:] for row in graded])
    called = np.array([row["referable"] == "yes" for row in graded])
    scores = [float(row["referable_probability"]) for row in graded]

    by_image = figures("p-scores.csv")
    by_patient = figures("p-scores.csv", "patient")
    cells = ("tn", "fp", "fn", "tp")
    assert [int(by_image[cell]["value"]) for cell in cells] == confusion_matrix(positive, called).ravel().tolist()
    worst = confusion_matrix(positive.reshape(-1, 2).any(axis=1), called.reshape(-1, 2).any(axis=1))
    assert [int(by_patient[cell]["value"]) for cell in cells] == worst.ravel().tolist()
    assert float(by_image["question_auroc"]["value"]) == pytest.approx(roc_auc_score(positive, scores))
    assert figures("p-scores.csv", group="clinic: south")["sensitivity"]["cases"] == "24"

    # The old rows come first, and a program that looks one up by name still gets it.
    written = read_csv(Path("p-scores.csv"))
    assert list(written[0])[:6] == ["metric", "value", "low", "high", "images", "seen_in_training"]
    assert [row["metric"] for row in written[:8]] == [*read_card(model).target.metrics, "sensitivity"]
    assert [row["question"] for row in written if row["metric"] == "auroc"] == [""]

    sensitivity = by_image["sensitivity"]
    assert float(sensitivity["value"]) == called[positive].mean() < 0.5
    assert (sensitivity["aim"], sensitivity["met"]) == ("0.8", "no")
    on_card = re.search(r"\| image \| \d+ of 32 \| ([\d.]+)", read_card(model).description)[1]
    assert f"{float(sensitivity['card']):.3f}" == on_card
    assert f"promise is not met here: for {QUESTION}, sensitivity is" in ran.out
    assert f"found {called[positive].sum()} of {positive.sum()} positive images" in ran.out


def test_a_fit_to_the_training_images_is_held_to_no_promise(model, cohort):
    ran = uwfmil("predict", model, cohort, "--out=p.csv", FEW_RESAMPLES)
    assert "that it trained on" in ran.out and "promise" not in ran.out.lower() and "distance" not in ran.out
    assert {row["met"] + row["card"] for row in read_csv(Path("p-scores.csv"))} == {""}


def test_with_no_labels_it_gives_the_distance_and_the_referral_rate(model, site):
    ran = uwfmil("predict", model, site.parent / "images", "--out=p.csv", "--report=page")
    rate = np.mean([row["referable"] == "yes" for row in read_csv(Path("p.csv"))])
    on_card = read_card(model).promise.referral_rate(QUESTION).value
    assert re.search(rf"{QUESTION} +{rate:.3f} \(.*\) +{on_card:.3f} \(.*lower here", ran.out)
    assert "different site or camera" in ran.out
    assert "different site or camera" in Path("page/report.html").read_text()
    assert not Path("p-scores.csv").exists()


@pytest.mark.parametrize("shift", [0, 0.3, 2])
def test_a_sites_distance_is_not_inflated_by_few_patients_who_have_many_images(shift):
    rng = np.random.default_rng(0)
    found = []
    for _ in range(20):
        distance = SiteDistance()
        for patient in range(6):
            offset = (shift + rng.normal(size=400)) / 20
            for _ in range(4):
                distance.add(patient, offset)
        found.append(distance.value())
    assert np.mean(found) == pytest.approx(shift, abs=0.07)


def test_the_report_names_nobody_and_shows_no_burned_in_text(model, site, monkeypatch, without_rendering):
    rows = read_csv(site)[:24]
    for number, row in enumerate(rows):
        pixels = np.asarray(Image.open(site.parent / row["image"]))
        row["image"] = f"{row['patient']}-{number}.dcm"
        row["clinic"] = "<b>north</b>"
        write_dicom(row["image"], pixels, BurnedInAnnotation="YES" if number < 12 else "NO")
    rows[0]["image"] = "synthetic-gone.dcm"
    write_csv(Path("t.csv"), list(rows[0]), rows)
    shown = []
    monkeypatch.setattr(
        "uwfmil.report.drawing.site.load_canvas", lambda path, how: shown.append(path.name) or load_canvas(path, how)
    )
    command = ("predict", model, "t.csv", "--out=p.csv", "--report=page", "--by=clinic", "--by=patient", FEW_RESAMPLES)
    uwfmil(*command, expect=1)

    graded = read_csv(Path("p.csv"))[12:]
    missed = [row for row in graded if row["label"] in GRADES[2:] and row["referable"] == "no"]
    surest = sorted(missed, key=lambda row: float(row["referable_probability"]))
    assert shown and shown == [row["image"] for row in surest[:4]]
    page = Path("page/report.html").read_text()
    assert "Not drawn" not in page and "<b>" not in page and "clinic: &lt;b&gt;north" in page
    assert all(text in page for text in ("Not graded, missing", "The worst mistakes", "Observed against", "Confusion"))
    for path in filter(Path.is_file, Path("page").rglob("*")):
        assert b"synthetic" not in path.read_bytes() and bytes(Path.cwd()) not in path.read_bytes()

    # A second run takes its earlier pictures away, and replaces nothing that is not its own.
    uwfmil(*command, "--set=report.images=false", expect=1)
    assert not list(Path("page/figures").glob("*mistakes*")) and list(Path("page/figures").glob("*roc*"))
    Path("page/report.html").write_text("mine")
    assert "choose another --report" in uwfmil(*command, expect=2).err


def test_a_sweeps_ensemble_is_judged_on_the_sweeps_question(cohort, encoder, model, site):
    study = ("--data", cohort, *CLASSES, "--encoder", encoder, *QUICK, f"--cache={model.parent}/cache", "--seeds=1")
    uwfmil("sweep", *study, "--referable=moderate", "--no-report")
    part = table_of(site, read_csv(site)[:16])
    for flags, grade in [([], 2), (["--referable=severe"], 3)]:
        assert "no card's figures" in uwfmil("predict", "runs/sweep", part, "--out=p.csv", *flags, FEW_RESAMPLES).out
        assert {row["question"] for row in read_csv(Path("p-scores.csv"))} == {"", f"{GRADES[grade]} or above"}
        called = [row["predicted"] in GRADES[grade:] for row in read_csv(Path("p.csv"))]
        assert sum(int(figures("p-scores.csv")[cell]["value"]) for cell in ("tp", "fp")) == sum(called)
    assert "give one file" in uwfmil("recalibrate", "runs/sweep", part, "--out=new.safetensors", expect=2).err


def test_an_earlier_cards_target_is_read_from_its_words():
    card = {"description": "It has heads. For a specificity of 0.95 by image, the threshold is 0.7 for yes."}
    assert upgrade_card(card, 2)["promise"] == {"aim": ["specificity", 0.95]}


def labelled_by_rank(model, site, grades):
    """The site's rows, with `grades` dealt out in the order of the model's scores. A random encoder's are weak."""
    uwfmil("predict", model, site, "--out=ranks.csv", FEW_RESAMPLES)
    scores = [float(row["referable_probability"]) for row in read_csv(Path("ranks.csv"))]
    ranks = np.argsort(np.argsort(scores))
    return [row | {"label": grades[4 * rank // len(ranks)]} for row, rank in zip(read_csv(site), ranks, strict=True)]


def test_a_target_that_only_referring_everyone_meets_gets_a_warning(model, site):
    backwards = table_of(site, labelled_by_rank(model, site, GRADES[::-1]))
    ran = uwfmil("recalibrate", model, backwards, "--out", NEW, FEW_RESAMPLES)
    assert "yes for nearly everyone" in ran.err and "yes for nearly everyone" in read_card(NEW).description


def test_a_recalibrated_model_meets_its_target_on_the_sites_other_patients(model, site):
    rows = labelled_by_rank(model, site, GRADES)
    everyone = table_of(site, rows, "everyone.csv")
    before = model.read_bytes()
    ran = uwfmil("recalibrate", model, table_of(site, rows[:24] + rows[:1]), "--out", NEW, FEW_RESAMPLES)
    assert "needs at least 4 positive patients" in ran.err and "1 image that another row has too" in ran.err
    assert "nearly everyone" not in ran.err
    assert model.read_bytes() == before
    old, new = read_model_arrays(model), read_model_arrays(NEW)
    assert len(new.pop("seen")) == len(old.pop("seen")) + 2 * 24
    np.testing.assert_equal(new, old)

    card = uwfmil("card", NEW).out
    assert ran.out in card and "24 images" in card and "32 images" in card
    assert b"synthetic" not in NEW.read_bytes()
    assert read_card(NEW).promise.aim == ("sensitivity", 0.8)

    assert "not met" not in uwfmil("predict", NEW, everyone, "--out=p.csv", FEW_RESAMPLES).out
    assert [row["seen_in_training"] for row in read_csv(Path("p.csv"))] == ["yes"] * 24 + [""] * 24
    found = figures("p-scores.csv")
    assert found["sensitivity"]["cases"] == "24"
    assert float(found["sensitivity"]["value"]) >= 0.8 and float(found["specificity"]["value"]) >= 0.9
    assert "start from the model" in uwfmil("recalibrate", NEW, "part.csv", "--out=x.safetensors", expect=2).err

    # It replaces its own earlier file, here for another question and target.
    uwfmil("recalibrate", model, "part.csv", "--out", NEW, "--referable=mild", "--specificity=0.6", FEW_RESAMPLES)
    assert (read_card(NEW).referable, read_card(NEW).promise.aim) == ("mild", ("specificity", 0.6))


def test_a_sample_of_positives_alone_sets_the_threshold_and_nothing_else(model, site):
    positives = [row for row in read_csv(site) if row["label"] in GRADES[2:]]
    ran = uwfmil("recalibrate", model, table_of(site, positives), "--out", NEW, FEW_RESAMPLES)
    assert "specificity is unknown" in ran.err
    before = uwfmil("predict", model, "part.csv", "--out=p.csv", FEW_RESAMPLES).out
    assert "labelled none, mild, which alone can lower" in before and "cleared" not in before
    assert read_card(NEW).decision == read_card(model).decision
    assert read_card(NEW).referral_threshold < read_card(model).referral_threshold


def test_the_papers_recipe_is_recalibrated_by_eye(train, site):
    flags = ("--recipe=paper", "--set=head.epochs=2", "--unit=eye", "--referable=moderate", "--sensitivity=0.8")
    model = train("paper", *CLASSES, *flags)
    assert "recalibrated on 48 eyes" in uwfmil("recalibrate", model, site, "--out", NEW, FEW_RESAMPLES).err
    uwfmil("predict", NEW, site, "--out=p.csv", FEW_RESAMPLES)
    rows = read_csv(Path("p.csv"))
    positive = np.array([row["label"] in GRADES[2:] for row in rows])
    assert 0.8 <= np.mean([row["referable"] == "yes" for row in rows], where=positive) < 1
    assert np.mean([float(row["referable_probability"]) for row in rows]) == pytest.approx(positive.mean(), abs=0.05)


@pytest.mark.parametrize("kind", ["binary", "multilabel", "regression"])
def test_other_kinds_of_target_are_judged_and_recalibrated(train, cohort, site, kind):
    columns = {
        "a": lambda row: int(row["label"] in GRADES[2:]),
        "b": lambda row: int(row["label"] != "none"),
        "size": lambda row: 100 + 10 * GRADES.index(row["label"]),
    }
    flags = {
        "binary": ["--target=a", "--sensitivity=0.8"],
        "multilabel": ["--target=a", "--target=b", "--task=multilabel", "--sensitivity=0.8", "--folds=4"],
        "regression": ["--target=size", "--task=regression"],
    }
    model = train(kind, *flags[kind], data=table_of(cohort, read_csv(cohort), "home.csv", **columns))
    rows = read_csv(site)
    others = table_of(site, rows[24:], "others.csv", **columns)
    assert "promise is not met" in uwfmil("predict", model, others, "--out=before.csv", FEW_RESAMPLES).out
    uwfmil("recalibrate", model, table_of(site, rows[:24], **columns), "--out", NEW, FEW_RESAMPLES)
    uwfmil("predict", NEW, others, "--out=after.csv", FEW_RESAMPLES)

    def values(name, metric):
        rows = [row for row in read_csv(Path(f"{name}-scores.csv")) if row["level"] in ("", "image")]
        return np.array(
            [float(row["value"]) for row in rows if row["metric"] == metric and row["group"] in ("", "all")]
        )

    error = "mae" if kind == "regression" else "brier"
    assert np.all(values("after", error) < 0.7 * values("before", error))
    if kind != "regression":
        assert values("after", "sensitivity").min() >= 0.75


def test_recalibrate_refuses_with_the_cause_and_writes_nothing(model, site, cohort):
    rows = read_csv(site)
    few = table_of(site, rows[:12], "few.csv")
    os.truncate(shutil.copy(model, "cut.safetensors"), 5000)
    for arguments, message in [
        ([model, few, "--sensitivity=0.9"], "needs at least 9 positive patients, and this sample has"),
        ([model, table_of(site, rows, "odd.csv", label=lambda _: "R2")], "the label R2 is not one of"),
        ([model, table_of(site, rows, "bare.csv", label=lambda _: "")], "gives no labels"),
        ([model, table_of(site, rows, "gone.csv", image=lambda row: row["image"] + "x")], "there is no image"),
        ([model, cohort], "already fitted to every one"),
        ([model, site, "--referable=none"], "not one of this model's grades"),
        ([model, site, "--sensitivity=0.9", "--specificity=0.9"], "two targets"),
        (["cut.safetensors", site], "cut short"),
    ]:
        assert message in uwfmil("recalibrate", *arguments, "--out", NEW, expect=2).err
    assert not NEW.exists()
    assert "never changed" in uwfmil("recalibrate", model, site, "--out", model, expect=2).err
    shutil.copy(model, NEW)
    assert "choose another --out" in uwfmil("recalibrate", model, site, "--out", NEW, expect=2).err
    assert NEW.read_bytes() == model.read_bytes()
