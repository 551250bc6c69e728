"""One model on all the data, as a colleague gets it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw
from support import CLASSES, SMALL, stamps, uwfmil

from uwfmil import load_model
from uwfmil.cohort.synthetic import GRADES, draw_eye
from uwfmil.core.arrays import read_arrays
from uwfmil.core.spreadsheet import read_csv, write_csv
from uwfmil.mil.saved.model_file import read_card

pytestmark = pytest.mark.xdist_group("train")
BINARY = "--map=none=no", "--map=mild=no", "--map=moderate=yes", "--map=severe=yes"
QUICK = *SMALL, "--folds=2", "--set=datasets.labels.validation=0.4"


def screenshot():
    image = Image.new("RGB", (600, 400), "white")
    ImageDraw.Draw(image).multiline_text((20, 20), "Clinic list\n" * 9, "black", font_size=30)
    image.save("screenshot.png")
    return "screenshot.png"


def test_it_reuses_the_sweeps_cache_and_travels_as_one_file(own_cohort, encoder):
    data = "--data", own_cohort, *CLASSES, "--encoder", encoder, *QUICK, "--recipe=strong", "--referable=moderate"
    uwfmil("sweep", *data, "--seeds=1", "--no-report")
    cached, command = stamps("runs/sweep/cache"), ("train", *data, "--sensitivity=0.9", "--out=m.safetensors")
    uwfmil(*command)
    assert stamps("runs/sweep/cache") == cached and not Path("m.training/cache").exists()
    assert "already done" in uwfmil(*command).err
    first = Path("m.safetensors").read_bytes()
    uwfmil(*command, "--sensitivity=0.95")
    assert [path.read_bytes() for path in Path("m.training/earlier").iterdir()] == [first]
    shutil.rmtree("runs")
    shutil.rmtree("m.training")
    assert "there already" in uwfmil(*command, expect=2).err

    card = uwfmil("card", "m.safetensors").out
    qwk = [line for line in card.splitlines() if line.startswith("| QWK")]
    assert qwk and all(text in card for text in ("32 images", "SHA-256", "## Limits", "head.objective | ridge"))
    assert "head.dropout" not in card and "head.position" in card
    assert "synthetic-0" not in card and str(own_cohort.parent) not in card
    uwfmil("predict", "m.safetensors", own_cohort, "--out=own.csv", "--heatmaps=maps")
    rows, threshold = read_csv(Path("own.csv")), read_card(Path("m.safetensors")).referral_threshold
    assert {row["seen_in_training"] for row in rows} == {"yes"} and {row["unfamiliar"] for row in rows} == {"no"}
    for row in rows:
        assert (row["referable"] == "yes") == (float(row["p_moderate"]) + float(row["p_severe"]) >= threshold)
    assert np.mean([row["referable"] == "yes" for row in rows if row["label"] in GRADES[2:]]) >= 0.9
    assert len(list(Path("maps").glob("*.png"))) == 32
    assert "unlike those it trained on" in uwfmil("predict", "m.safetensors", screenshot(), "--out=odd.csv").err
    assert load_model("m.safetensors").predict("screenshot.png").unfamiliar.tolist() == ["yes"]


@pytest.mark.parametrize("tuning", [[], ["--set=finetune.blocks=1", "--set=head.epochs=1"]])
def test_a_trained_heads_threshold_is_from_its_folds_and_a_given_split_is_set_aside(own_cohort, encoder, tuning):
    rows = [{**row, "split": "test" if n < 8 else "train"} for n, row in enumerate(read_csv(own_cohort))]
    write_csv(own_cohort, list(rows[0]), rows)
    data = "--data", own_cohort, *BINARY, "--encoder", encoder, *QUICK, *tuning
    assert "set aside" in uwfmil("train", *data, "--sensitivity=0.75", "--out=m.safetensors").err
    card = read_card(Path("m.safetensors"))
    decision, results = card.target.decider(card.decision), Path("m.training/state/outputs").iterdir()
    outputs = [read_arrays(path)[0] for path in results]
    label_of = {float(row["p_yes"]): row["label"] for row in read_csv(Path("m.training/predictions.csv"))}
    positive = np.array([label_of[p] == "yes" for each in outputs for p in each["probabilities"][:, 1]])
    said = decision.predicted(np.concatenate([each["outputs"] for each in outputs]))
    assert (len(said), said[positive].sum()) == (32, np.ceil(0.75 * positive.sum()))
    draw_eye(900, size=(420, 336)).save("new.png")
    graded = load_model("m.safetensors").predict(["new.png", screenshot(), own_cohort.parent / rows[0]["image"]])
    assert (graded.unfamiliar[1], graded.seen_in_training.tolist()) == ("yes", ["", "", "yes"])


@pytest.mark.parametrize(
    "target", [("--target=size", "--task=regression"), ("--target=a", "--target=b", "--task=multilabel")]
)
def test_every_kind_of_target(own_cohort, encoder, target):
    rows = read_csv(own_cohort)
    for row in rows:
        grade = GRADES.index(row["label"])
        row |= {"size": 100 + 10 * grade, "a": grade // 2, "b": grade % 2}
    write_csv(own_cohort, list(rows[0]), rows)
    target += ("--referable=moderate", "--set=clinical.bins.age=[50]")  # as a study has for its other targets
    uwfmil(
        "train", "--data", own_cohort, *target, "--encoder", encoder, *QUICK, "--recipe=strong", "--out=m.safetensors"
    )
    uwfmil("predict", "m.safetensors", own_cohort, "--out=p.csv")
    scores = {row["metric"]: float(row["value"]) for row in read_csv(Path("p-scores.csv"))}
    assert scores["r2"] > 0.2 if "r2" in scores else scores["auroc"] > 0.7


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
    data = "--data", cohort, *CLASSES, "--encoder", encoder, "--out=m.safetensors"
    assert message in uwfmil("train", *data, *flags, expect=2).err
