"""`predict`, `bundle` and `train` replace their own files and no others. The models are an earlier release's."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from in_process import module_without_workers  # noqa: F401
from PIL import Image, ImageDraw
from support import ROOT, uwfmil

from uwfmil import load_model
from uwfmil.core.ownership import RECORDS, OwnFiles
from uwfmil.core.spreadsheet import read_csv, write_csv
from uwfmil.mil.saved.label_source import LabelSource
from uwfmil.mil.saved.model_file import read_card

RELEASE = ROOT / "tests" / "released" / "c35ff6e"
MODEL = RELEASE / "model.safetensors"
LABELS = RELEASE / "data" / "labels.csv"
IMAGES = sorted(RELEASE.glob("data/images/*"))[:2]


def predict(*arguments, expect=0):
    return uwfmil("predict", MODEL, *arguments, "--device=cpu", expect=expect)


@pytest.fixture
def refused(monkeypatch):
    """Checks that a command leaves every file as it was, and that it never got as far as loading the model."""

    def files():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    def check(*arguments):
        before = files()
        with monkeypatch.context() as patch:
            patch.setattr("uwfmil.workflows.predict.choose.Ensemble", lambda *_: pytest.fail("it was loaded"))
            said = predict(*arguments, expect=2).err
        assert files() == before
        return said

    return check


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.csv", b"image,label\na.png,mild\n"),
        ("p.csv", b"image,predicted\na.png,mild\n"),
        ("p.csv", "image,label\n".encode("utf-16")),
        ("p-scores.csv", b"grader,score\nA,3\n"),
    ],
)
def test_a_users_table_is_never_replaced(refused, name, content):
    Path(name).write_bytes(content)
    assert name in refused(LABELS, "--out=p.csv")


def test_another_commands_table_is_never_replaced(refused):
    with OwnFiles(Path()).writing() as drafts:
        shutil.copy(RELEASE / "sweep/predictions.csv", drafts)
    refused(*IMAGES, "--out=predictions.csv")


@pytest.mark.parametrize("table", [RELEASE / "predicted-by-model.csv", RELEASE.parent / "8465f5d/predicted.csv"])
def test_a_releases_table_is_replaced_unless_the_user_has_added_to_it(refused, table):
    release = table.parent
    model = MODEL if release == RELEASE else release / "sweep"
    mapped = [] if release == RELEASE else ["--map=none=no", "--map=mild=no", "--map=moderate=yes", "--map=severe=yes"]
    shutil.copy(table, "p.csv")
    shutil.copy(table.with_stem(f"{table.stem}-scores"), "p-scores.csv")
    uwfmil("predict", model, release / "data/labels.csv", *mapped, "--out=p.csv", "--device=cpu")
    assert Path(RECORDS).is_dir()
    assert pd.read_csv("p.csv").label.tolist() == pd.read_csv(table).label.tolist()

    rows = read_csv(RELEASE / "predicted-by-model.csv")
    columns = list(rows[0])
    write_csv(Path("more.csv"), [*columns, "comment"], rows)
    write_csv(Path("relabelled.csv"), columns, [rows[0] | {"label": "severe"}, *rows[1:]])
    write_csv(Path("labelled.csv"), columns, rows)
    refused(LABELS, "--out=more.csv")
    refused(LABELS, "--out=relabelled.csv")
    refused(*IMAGES, "--out=labelled.csv")


def test_it_replaces_its_own_table_and_takes_the_old_scores_with_it(refused):
    predict(LABELS, "--out=p.csv")
    assert Path("p-scores.csv").exists()
    predict(*IMAGES, "--out=p.csv")
    assert len(read_csv(Path("p.csv"))) == 2
    assert not Path("p-scores.csv").exists()

    Path("p-scores.csv").write_text("the user's own\n")
    predict(*IMAGES, "--out=p.csv")
    assert Path("p-scores.csv").read_text() == "the user's own\n"

    rows = read_csv(Path("p.csv"))
    write_csv(Path("p.csv"), list(rows[0]), [row | {"predicted": "none"} for row in rows])
    assert "has been changed" in refused(*IMAGES, "--out=p.csv")


def test_it_replaces_its_own_heatmaps_and_no_other_picture(refused):
    command = (IMAGES[0], "--out=p.csv", "--heatmaps=maps")
    predict(*command)
    (heatmap,) = Path("maps").glob("*.png")
    assert Path("maps/evidence", heatmap.name).is_file()  # beside the paper's attention
    predict(*command)
    shutil.rmtree(Path("maps", RECORDS))  # as a release left it
    predict(*command)

    with Image.open(heatmap) as picture:
        ImageDraw.Draw(picture).text((9, 9), "look here")
        picture.save(heatmap)
    assert "--heatmaps" in refused(*command)
    shutil.rmtree(Path("maps", RECORDS))
    Image.new("RGB", (64, 64)).save(heatmap)
    refused(*command)
    refused(IMAGES[0], "--out=p.csv", "--heatmaps=p.csv")


def test_bundle_replaces_only_a_copy_of_the_same_model():
    first, second = sorted(RELEASE.glob("sweep/models/clinic/mae/default/*.safetensors"))
    for _ in range(2):
        assert "with its encoder" in uwfmil("bundle", first, "--out=b.safetensors").err
    Path("notes.safetensors").write_text("the user's own")
    for model, out in [(second, "b.safetensors"), (first, "notes.safetensors"), ("b.safetensors", "b.safetensors")]:
        before = Path(out).read_bytes()
        uwfmil("bundle", model, "--out", out, expect=2)
        assert Path(out).read_bytes() == before
    ours, theirs = (load_model(model, device="cpu").predict(IMAGES).p_none for model in ("b.safetensors", first))
    np.testing.assert_array_equal(ours, theirs)


def test_an_old_model_takes_its_column_from_its_sweep():
    shutil.copytree(RELEASE / "data", "data")
    rows = read_csv(LABELS)
    write_csv(Path("data/two.csv"), [*rows[0], "second"], [row | {"second": "mild"} for row in rows][:4])
    in_sweep = load_model(RELEASE / "sweep", device="cpu").predict("data/two.csv")
    assert in_sweep.label.tolist() == [row["label"] for row in rows[:4]]
    assert "label" not in load_model(MODEL, device="cpu").predict("data/two.csv")


@pytest.mark.slow
def test_a_releases_model_is_kept_when_train_replaces_it():
    """Its one head was fitted to all the data, and nothing can make that again."""
    shutil.copytree(RELEASE, ".", dirs_exist_ok=True)
    flags = ("--set=images.size=100", "--referable=moderate", "--sensitivity=0.9", "--device=cpu", "--workers=1")
    uwfmil("train", *flags, "--out=model.safetensors")
    assert [path.read_bytes() for path in Path("model.training/earlier").glob("*.safetensors")] == [MODEL.read_bytes()]
    card = read_card(Path("model.safetensors"))
    assert (len(card.members), card.labels) == (2, LabelSource(columns=["label"]))
