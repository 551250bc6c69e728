"""A model at another site: `predict` holds it to its card and reports on it, and `recalibrate` fits it there."""

import re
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
from uwfmil.mil.saved.model_file import read_card
from uwfmil.mil.saved.site_distance import SiteDistance

pytestmark = pytest.mark.xdist_group("site")
QUICK = ("--recipe=strong", "--set=images.size=224", "--set=report.resamples=100", "--folds=2", "--device=cpu")
FEW_RESAMPLES = "--set=report.resamples=100"
QUESTION = "moderate or above"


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
    assert "lower here" in Path("page/report.html").read_text()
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


def test_an_earlier_cards_target_is_read_from_its_words():
    card = {"description": "It has heads. For a specificity of 0.95 by image, the threshold is 0.7 for yes."}
    assert upgrade_card(card, 2)["promise"] == {"aim": ["specificity", 0.95]}
