"""The recipe best, from a table to the report, the card and predict."""

import html
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from in_process import module_without_workers  # noqa: F401
from PIL import Image
from safetensors.torch import save_file
from support import predictions, stamps, uwfmil

from uwfmil.core.spreadsheet import read_csv, write_csv
from uwfmil.mil.saved.model_file import read_card
from uwfmil.workflows.train.recipe import resolve_training

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("best")]

CNN = "timm:test_resnet.r160_in1k"
PATIENTS = 48


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("best")


@pytest.fixture(scope="module")
def rows(folder):
    """Each eye's redness is its patient's grade with noise of its own. So colour matters, and the fellow eye helps."""
    rng = np.random.default_rng(0)
    rows = []
    for patient in range(PATIENTS):
        grade = patient % 3
        for eye in "LR":
            red = 12 * (grade + rng.normal(0, 0.7))
            pixels = rng.uniform(60, 160, (16, 16, 1)) + np.array([red, -0.51 * red, 0])  # the grey stays the same
            path = folder / f"{patient}{eye}.png"
            Image.fromarray(pixels.astype(np.uint8)).resize((256, 256)).save(path)
            cells = {"image": path, "label": grade, "patient": f"p{patient}", "eye": eye, "visit": "first"}
            rows.append(cells | {"split": "test" if patient < 9 else "train"})
    return rows


@pytest.fixture(scope="module")
def flags(folder):

    torch.manual_seed(0)
    save_file(timm.create_model(CNN.removeprefix("timm:")).state_dict(), folder / "weights.safetensors")
    encoder = ("--encoder", CNN, "--weights", f"{CNN}={folder / 'weights.safetensors'}", "--cache", folder / "cache")
    return (*encoder, "--set=images.size=224", "--set=report.resamples=100", "--device=cpu")


def table(rows, name="labels.csv"):
    write_csv(Path(name), list(rows[0]), rows)
    return name


def sweep(rows, flags, *more, out="out"):
    uwfmil("sweep", "--data", table(rows), *flags, "--recipe=best", "--seeds=1", "--out", out, *more)
    return predictions(out)


def probabilities(row):
    return [float(value) for name, value in row.items() if name.startswith("p_")]


def test_the_report_says_what_it_chose_and_no_test_label_has_a_part(rows, flags, tmp_path, without_rendering):
    before = sweep(rows, flags, "--set=report.images=false")
    (chosen,) = read_csv(next((tmp_path / "out" / "tables").glob("*choices.csv")))
    assert chosen["Colour or grey"].startswith("colour")
    assert chosen["Fellow eye"].startswith("used")
    assert chosen["Fellow eye"] in html.unescape((tmp_path / "out" / "report.html").read_text())

    changed = [row | {"label": (row["label"] + 1) % 3} if row["split"] == "test" else row for row in rows]
    after = sweep(changed, flags, "--no-report", out="changed")
    assert [row["label"] for row in before] != [row["label"] for row in after]
    assert [(row["predicted"], probabilities(row)) for row in before] == [
        (row["predicted"], probabilities(row)) for row in after
    ]


def test_only_the_fellow_of_the_same_visit_serves(rows, flags, folder, tmp_path):
    def by_image(predicted):
        return {row["image"]: probabilities(row) for row in predicted}

    def predict(rows):
        uwfmil("predict", "out", table(rows, "new.csv"), "--out=p.csv", "--device=cpu", "--cache", folder / "cache")
        return read_csv(tmp_path / "p.csv")

    left, right = rows[:2]
    image = str(left["image"])
    together = by_image(sweep(rows, flags, "--no-report"))[image]
    paired = predict([left, right])
    alone = predict([left])
    later = predict([left, right | {"visit": "second"}])
    assert [found[0]["used_fellow_eye"] for found in (paired, alone, later)] == ["yes", "no", "no"]
    assert by_image(paired)[image] == pytest.approx(together, abs=1e-4)
    assert by_image(later)[image] == by_image(alone)[image] != pytest.approx(together, abs=1e-3)

    # The sweep sees that the visit was edited, and encodes nothing again.
    cached = stamps(folder / "cache" / "features", "*.pack")
    apart = by_image(sweep([left, right | {"visit": "second"}, *rows[2:]], flags, "--no-report"))[image]
    assert apart == pytest.approx(by_image(alone)[image], abs=1e-4)
    assert stamps(folder / "cache" / "features", "*.pack") == cached


KINDS = {
    "binary": (lambda grade: {"label": int(grade > 0)}, ["--unit=eye"]),
    "multiclass": (lambda grade: {"label": "abc"[grade]}, []),
    "multilabel": (lambda grade: {"label": ["a", "a;b", "b"][grade]}, []),
    "regression": (lambda grade: {"label": grade + 0.5}, ["--unit=patient"]),
    "survival": (lambda grade: {"label": int(grade > 0), "years": 9 - 3 * grade}, ["--time-column=years"]),
}


@pytest.mark.parametrize("task", KINDS)
def test_it_learns_every_kind_of_target(task, rows, flags, tmp_path):
    cells, more = KINDS[task]
    one_eye_missing = [row | cells(row["label"]) for row in rows[1:-1]]
    sweep(one_eye_missing, flags, "--task", task, "--no-report", *more)
    (result,) = read_csv(tmp_path / "out" / "results.csv")
    metric = {"regression": "r2", "survival": "c_index"}.get(task, "auroc")
    assert float(result[metric]) > (0.3 if task == "regression" else 0.7)


def test_a_large_cohort_is_sampled_and_cut_to_components(rows, flags, monkeypatch):
    exact = sweep(rows, flags, "--no-report")
    monkeypatch.setattr("uwfmil.mil.selection.MAX_SAMPLE", 60)
    monkeypatch.setattr("uwfmil.mil.selection.MAX_WIDTH", 64)
    rough = sweep(rows, flags, "--no-report", out="rough")
    exact, rough = (np.array([probabilities(row) for row in each]) for each in (exact, rough))
    assert 0 < np.abs(exact - rough).mean() < 0.1


def test_train_uses_it_by_default_and_the_card_says_what_it_chose(rows, flags, folder, tmp_path):
    with_age = [row | {"age": 40 + number // 2} for number, row in enumerate(rows)]
    uwfmil("train", "--data", table(with_age), *flags, "--covariate=age", "--folds=2", "--out=m.safetensors")
    card = read_card(tmp_path / "m.safetensors")
    assert card.method.head.objective == "select"
    assert "used, with a share of" in card.description

    uwfmil(
        "predict",
        "m.safetensors",
        table(with_age[:3]),
        "--out=p.csv",
        "--device=cpu",
        "--weights",
        folder / "weights.safetensors",
    )
    assert [row["used_fellow_eye"] for row in read_csv(tmp_path / "p.csv")] == ["yes", "yes", "no"]


@pytest.mark.parametrize(
    ("overrides", "variant", "objective"),
    [
        ({"head.epochs": 3, "images.colour": "grey"}, None, "select"),
        ({"variants.other.head.pooling": "attention"}, None, "select"),
        ({"variants.other.head.pooling": "attention"}, "other", "classes"),
        ({"sweep.recipe": "paper"}, None, "classes"),
        ({"sweep.recipe": "strong"}, None, "ridge"),
        ({"head.pooling": "max"}, None, "classes"),
        ({"finetune.blocks": 1}, None, "classes"),
    ],
)
def test_train_keeps_a_method_that_the_user_describes(overrides, variant, objective):
    study = resolve_training(None, {"source": "labels.csv"}, overrides, variant)
    (method,) = (arm.method for arm in study.arms if arm.variant == (variant or study.base_variant))
    assert method.head.objective == objective
    assert method.images.colour == overrides.get("images.colour", "rgb" if objective == "select" else "grey")
    assert study.images == method.images
