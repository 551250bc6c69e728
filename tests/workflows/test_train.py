"""One model from all the data, as a colleague gets it."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from in_process import module_without_workers  # noqa: F401
from PIL import Image, ImageDraw
from support import CLASSES, ROOT, SMALL, stamps, uwfmil

from uwfmil import load_model
from uwfmil.cohort.synthetic import GRADES, draw_eye
from uwfmil.core.arrays import read_arrays
from uwfmil.core.spreadsheet import read_csv, write_csv
from uwfmil.mil.saved.model_file import member_arrays, read_card, read_model_arrays

pytestmark = pytest.mark.xdist_group("train")
BINARY = ("--map=none=no", "--map=mild=no", "--map=moderate=yes", "--map=severe=yes")
QUICK = (*SMALL, "--folds=2", "--set=datasets.labels.validation=0.4", "--workers=1")
MODEL = Path("m.safetensors")


@pytest.fixture(scope="module")
def shared_cache(tmp_path_factory):
    return f"--cache={tmp_path_factory.mktemp('train-cache')}"


def screenshot():
    image = Image.new("RGB", (600, 400), "white")
    ImageDraw.Draw(image).multiline_text((20, 20), "Clinic list\n" * 9, "black", font_size=30)
    image.save("screenshot.png")
    return "screenshot.png"


def card_figures(card, level):
    """The sensitivity and the specificity in a card's row."""
    (row,) = [line for line in card.splitlines() if f" | {level} | " in line]
    return [float(re.match(r" [\d.]+", cell)[0]) for cell in row.split("|")[4:6]]


def test_it_reuses_the_sweeps_cache_and_travels_as_one_file(own_cohort, encoder):
    data = ("--data", own_cohort, *CLASSES, "--encoder", encoder, *QUICK, "--recipe=strong", "--referable=moderate")
    uwfmil("sweep", *data, "--seeds=1", "--no-report")
    cached = stamps("runs/sweep/cache", "*.pack")
    command = ("train", *data, "--sensitivity=0.75", "--out", MODEL)
    printed = uwfmil(*command).out
    assert cached and stamps("runs/sweep/cache", "*.pack") == cached
    assert not Path("m.training/cache").exists()
    assert printed in uwfmil("card", MODEL).out and card_figures(printed, "image")[0] >= 0.6

    again = uwfmil(*command).err
    assert "already done" in again and "replace" not in again
    first_threshold = read_card(MODEL).referral_threshold
    assert "this run will replace it" in uwfmil(*command, "--sensitivity=0.95").err
    threshold = read_card(MODEL).referral_threshold
    assert threshold < first_threshold
    assert not Path("m.training/earlier").exists()

    # Another model that has been put in its place is not ours to replace, nor is one whose work has been deleted.
    ours = MODEL.read_bytes()
    shutil.copy(ROOT / "tests/released/c35ff6e/model.safetensors", MODEL)
    assert "has been changed" in uwfmil(*command, expect=2).err
    MODEL.write_bytes(ours)
    shutil.rmtree("runs")
    shutil.rmtree("m.training")
    assert "there already" in uwfmil(*command, expect=2).err
    assert MODEL.read_bytes() == ours

    card = uwfmil("card", MODEL).out
    assert all(text in card for text in ("\n| QWK", "32 images", "SHA-256", "## Limits", "head.objective | ridge"))
    assert f"the threshold is {threshold:.4g}" in card
    assert "head.dropout" not in card and "head.position" in card
    assert b"synthetic-0" not in ours and bytes(own_cohort.parent) not in ours

    uwfmil("predict", MODEL, own_cohort, "--out=own.csv", "--heatmaps=maps")
    rows = read_csv(Path("own.csv"))
    assert {row["seen_in_training"] for row in rows} == {"yes"}
    assert {row["unfamiliar"] for row in rows} == {"no"}
    for row in rows:
        assert (row["referable"] == "yes") == (float(row["p_moderate"]) + float(row["p_severe"]) >= threshold)
    assert np.mean([row["referable"] == "yes" for row in rows if row["label"] in GRADES[2:]]) >= 0.9
    assert len(list(Path("maps").glob("*.png"))) == 32
    assert "unlike those it trained on" in uwfmil("predict", MODEL, screenshot(), "--out=odd.csv").err
    assert load_model(MODEL).predict("screenshot.png").unfamiliar.tolist() == ["yes"]


@pytest.mark.parametrize(
    "tuning", [["--recipe=paper"], ["--set=finetune.blocks=1", "--set=head.epochs=1"]], ids=["frozen", "tuned"]
)
def test_the_file_is_the_folds_heads_and_a_given_split_is_set_aside(own_cohort, encoder, shared_cache, tuning):
    # The model is trained on `grade`. The column `label` says the opposite.
    rows = read_csv(own_cohort)
    for number, row in enumerate(rows):
        row["split"] = "test" if number < 8 else "train"
        row["grade"] = row["label"]
        row["label"] = "yes" if row["grade"] in GRADES[:2] else "no"
    write_csv(own_cohort, list(rows[0]), rows)
    data = ("--data", own_cohort, "--label-column=grade", *BINARY, "--encoder", encoder, *QUICK, shared_cache, *tuning)
    assert "set aside" in uwfmil("train", *data, "--sensitivity=0.75", "--out", MODEL).err

    card = read_card(MODEL)
    folds = [Path("m.training", run["model"]) for run in read_csv(Path("m.training/results.csv"))]
    assert len(card.members) == len(folds) == 2
    aligned = []
    for member, fold in zip(card.members, folds, strict=True):
        theirs = read_model_arrays(fold)
        del theirs["seen"]
        np.testing.assert_equal(member_arrays(read_model_arrays(MODEL), member), theirs)
        probability = load_model(fold).predict(own_cohort).p_yes.to_numpy()
        aligned.append(np.log(probability / (1 - probability))[:, None] * member.scale + member.shift)

    decision = card.target.stored_rule(card.decision)
    graded = load_model(MODEL).predict(own_cohort)
    np.testing.assert_allclose(graded.p_yes, decision.probabilities(np.mean(aligned, axis=0))[:, 1], atol=1e-6)
    assert (graded.predicted == "yes").tolist() == (graded.p_yes >= decision.threshold).tolist()
    assert graded.label.tolist() == ["yes" if row["grade"] in GRADES[2:] else "no" for row in rows]
    assert sum(len(read_arrays(path)[0]["outputs"]) for path in Path("m.training/state/outputs").iterdir()) == 32

    # One threshold serves every level, and either eye can refer a patient.
    by_image, by_eye, by_patient = (card_figures(card.description, level) for level in ("image", "eye", "patient"))
    assert by_image == by_eye
    assert by_image[0] == pytest.approx(0.75, abs=0.2) and by_patient[0] >= by_image[0] - 0.1

    draw_eye(900, size=(420, 336)).save("new.png")
    graded = load_model(MODEL).predict(["new.png", screenshot(), own_cohort.parent / rows[0]["image"]])
    assert graded.unfamiliar[1] == "yes"
    assert graded.seen_in_training.tolist() == ["", "", "yes"]


@pytest.mark.parametrize(
    "target", [("--target=size", "--task=regression"), ("--target=a", "--target=b", "--task=multilabel")]
)
def test_every_kind_of_target(own_cohort, encoder, shared_cache, target):
    rows = read_csv(own_cohort)
    for row in rows:
        grade = GRADES.index(row["label"])
        row |= {"size": 100 + 10 * grade, "a": grade // 2, "b": grade % 2}
    write_csv(own_cohort, list(rows[0]), rows)
    unused = ("--referable=moderate", "--set=clinical.bins.age=[50]")  # as a study has for its other targets
    data = ("--data", own_cohort, *target, *unused, "--encoder", encoder, *QUICK, shared_cache)
    uwfmil("train", *data, "--recipe=strong", "--out", MODEL)
    uwfmil("predict", MODEL, own_cohort, "--out=p.csv")
    own_scores = [row for row in read_csv(Path("p-scores.csv")) if not row["question"]]
    scores = {row["metric"]: float(row["value"]) for row in own_scores}
    assert scores["r2"] > 0.2 if "r2" in scores else scores["auroc"] > 0.7


def test_a_replaced_model_is_made_again_without_training(cohort, encoder, shared_cache):
    command = ("train", "--data", cohort, "--encoder", encoder, *QUICK, shared_cache, "--recipe=strong", "--out", MODEL)
    uwfmil(*command, *CLASSES)
    first = MODEL.read_bytes()
    assert "this run will replace it" in uwfmil(*command, *BINARY).err
    assert read_card(MODEL).classes == ["no", "yes"]
    heads = stamps("m.training/models")
    assert "this run will replace it" in uwfmil(*command, *CLASSES).err
    assert MODEL.read_bytes() == first
    assert stamps("m.training/models") == heads


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--out=m.pt"], "not a model file's name"),
        (["--encoder=resnet18"], "choose with --encoder"),
        (["--variant=stong"], "no variant stong"),
        (["--set=grid.head.epochs=[1,2]"], "--variant (epochs=1"),
    ],
)
def test_refusals(cohort, encoder, flags, message):
    data = ("--data", cohort, *CLASSES, "--encoder", encoder, "--out", MODEL)
    assert message in uwfmil("train", *data, *flags, expect=2).err
