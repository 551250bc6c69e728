"""Models out: predict, export, and what they must not carry."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from dicoms import NAME, write_dicom
from in_process import module_without_workers  # noqa: F401
from PIL import Image
from support import CLASSES, SMALL, predictions, uwfmil, write_encoder
from torchmil.datasets import ProcessedMILDataset

import uwfmil as api
from uwfmil.cohort.synthetic import GRADES
from uwfmil.core.arrays import read_arrays, write_arrays
from uwfmil.core.spreadsheet import read_csv
from uwfmil.core.version import FORMATS
from uwfmil.imaging.canvas import load_canvas
from uwfmil.imaging.settings import Images
from uwfmil.report.drawing.heatmaps import backdrop
from uwfmil.shards.index import read_index

pytestmark = pytest.mark.xdist_group("predict")
COLUMNS = [f"p_{grade}" for grade in GRADES]


@pytest.fixture(scope="module")
def swept(cohort, tmp_path_factory):
    folder = tmp_path_factory.mktemp("swept")
    variants = ("variants.strong.recipe=strong", "variants.tuned.finetune.blocks=1", "variants.tuned.head.epochs=1")
    study = ("--data", cohort, *CLASSES, *SMALL, *(f"--set={variant}" for variant in variants), "--folds=2")
    encoder = write_encoder(folder / "mae")
    uwfmil("sweep", *study, "--encoder", encoder, "--seeds=1", "--no-report", "--workers=1", "--out", folder / "out")
    return folder / "out"


@pytest.mark.parametrize("variant", ["default", "strong", "tuned"])
def test_a_copied_model_reproduces_the_sweeps_own_predictions(swept, cohort, variant):
    results = api.load_results(swept)
    shutil.copy(swept / results.runs.query("variant == @variant and fold == 1").model.item(), "model.safetensors")
    assert not any(text in Path("model.safetensors").read_bytes() for text in (b"synthetic", bytes(cohort.parent)))
    (swept.parent / "mae").rename(swept.parent / "gone")
    try:
        ours = api.load_model("model.safetensors", device="cpu").predict(cohort).set_index("image")
    finally:
        (swept.parent / "gone").rename(swept.parent / "mae")
    theirs = results.predictions.query("variant == @variant and fold == 1").set_index("image")
    np.testing.assert_allclose(ours.loc[theirs.index, COLUMNS], theirs[COLUMNS], atol=1e-4)
    assert ours.predicted[theirs.index].tolist() == theirs.predicted.tolist()
    assert set(ours.index[ours.seen_in_training != "yes"]) == set(theirs.index)


def test_the_ensemble_is_the_mean_and_scores_labelled_images(swept, cohort):
    ran = uwfmil("predict", swept, cohort, "--out", "p.csv")
    assert "32 images graded by 2 models" in ran.err
    assert "On 32 labelled images that it trained on" in ran.out
    models = api.load_results(swept).runs.query("variant == 'default'").model
    each = [api.load_model(swept / model).predict(cohort)[COLUMNS] for model in models]
    rows = read_csv(Path("p.csv"))
    np.testing.assert_allclose([[float(row[name]) for name in COLUMNS] for row in rows], np.mean(each, axis=0))
    own = [row for row in read_csv(Path("p-scores.csv")) if not row["question"]]
    scores = {row["metric"]: [float(row[name]) for name in ("low", "value", "high")] for row in own}
    assert scores["accuracy"][1] == np.mean([row["predicted"] == row["label"] for row in rows])
    assert scores["auroc"][0] < scores["auroc"][1] < scores["auroc"][2]


def test_images_that_a_model_trained_on_are_never_scored_among_new_ones(swept, cohort):
    results = api.load_results(swept)
    run = results.runs.query("variant == 'default' and fold == 0").iloc[0]
    uwfmil("predict", swept / run.model, cohort, "--out", "p.csv")
    scores = {row["metric"]: row for row in read_csv(Path("p-scores.csv"))}
    tested = results.predictions.query("variant == 'default' and fold == 0")
    assert (int(scores["auroc"]["images"]), scores["auroc"]["seen_in_training"]) == (len(tested), "")
    assert [float(scores[name]["value"]) for name in ("qwk", "auroc")] == pytest.approx([run.qwk, run.auroc])


def test_every_format_gives_the_same_prediction_and_a_bad_file_keeps_its_row(swept, cohort):
    Path("new").mkdir()
    pixels = np.asarray(Image.open(cohort.parent / "images" / "synthetic-003-L.jpg"))
    Image.fromarray(pixels).save("new/a.png")
    tifffile.imwrite("new/b.tif", pixels.astype(np.uint16) * 257)
    write_dicom("new/1.2.840.3", pixels)
    Path("new/z.jpg").write_text("not an image")
    assert "1 image could not be graded" in uwfmil("predict", swept, "new", "--out", "p.csv", expect=1).err
    *good, bad = read_csv(Path("p.csv"))
    assert (len(good), len({row["p_none"] for row in good})) == (3, 1)
    assert (bad["image"], bad["predicted"], bad["rejected"][:10]) == ("z.jpg", "", "unreadable")


def test_bad_input(swept, own_cohort, monkeypatch):
    model, before = swept / read_csv(swept / "results.csv")[0]["model"], own_cohort.read_bytes()
    assert "table of images itself" in uwfmil("predict", model, own_cohort, "--out", own_cohort, expect=2).err
    assert own_cohort.read_bytes() == before
    arrays, about = read_arrays(model, kind="model")
    with monkeypatch.context() as patch:
        patch.setitem(FORMATS, "model", 99)
        write_arrays(Path("newer.safetensors"), arrays, {"card": about["card"]}, "model")
    os.truncate(shutil.copy(model, "cut.safetensors"), 5000)
    Path("mixed").mkdir()
    for key in "ab":
        shutil.copy(model, f"mixed/seed0-fold0-{key}.safetensors")
    for arguments, message in [
        (["mixed"], "two models for one seed and fold"),
        (["newer.safetensors"], "model format 99"),
        (["cut.safetensors"], "cut short"),
        ([swept.parent / "mae"], "not a uwfmil model"),
        ([swept, "--variant", "strng"], "did you mean strong"),
        ([swept, "--map", "mild=other"], "other is not one of"),
    ]:
        assert message in uwfmil("predict", arguments[0], own_cohort, *arguments[1:], "--out", "p.csv", expect=2).err


def test_torchmil_reads_the_export_and_a_purged_cache_is_encoded_again(swept):
    uwfmil("export", swept, "--format", "h5", "--out", "h5")
    bags = ProcessedMILDataset(
        features_path="h5", coords_path="h5", bag_keys=["X", "coords"], file_ext=".h5", verbose=False
    )
    assert (len(bags), tuple(bags[0]["X"].shape)) == (32, (4, 96))
    assert bags[0]["coords"].tolist() == [[0, 0], [196, 0], [0, 196], [196, 196]]
    shutil.rmtree(Path(shutil.copytree(swept, "copy"), "cache"))
    uwfmil("export", "copy", "--format", "pt", "--out", "pt")
    assert torch.equal(torch.load(f"pt/{bags.get_bag_names()[0]}.pt", weights_only=True)["features"], bags[0]["X"])


def test_a_name_in_a_dicom_header_goes_nowhere(cohort, encoder, capfd, without_umap, recwarn):
    for number, path in enumerate(sorted(cohort.parent.glob("images/*"))[:21]):
        target = Path("in", str(number % 2), f"{number}.dcm")
        target.parent.mkdir(parents=True, exist_ok=True)
        kind = "FA OPTOMAP" if number == 0 else "RG OPTOMAP"
        write_dicom(target, np.asarray(Image.open(path)), SeriesDescription=f"{kind} {NAME}")
    os.truncate("in/1/1.dcm", 9000)
    # A malformed value, which pydicom would quote in a warning.
    Path("in/0/2.dcm").write_bytes(
        Path("in/0/2.dcm").read_bytes().replace(b"1.2.840.10008.1.2.1\0", b"Zzyzx^Madeup.1.2.3.4")
    )
    ran = [
        uwfmil("shard", "in", "--out", "made/shards", "--set=size=224"),
        uwfmil("sweep", "--data", "in", *SMALL, "--encoder", encoder, "--seeds=1", "--folds=2", "--out", "made/sweep"),
        uwfmil("check", "in", "--json", "--folds=2"),
        uwfmil("predict", "made/sweep", "in", "--out", "made/p.csv", expect=1),
    ]
    assert "1 set aside: angiography" in ran[1].err
    written = [path.read_bytes() for path in Path("made").rglob("*") if path.is_file()]
    assert Path("made/sweep/report.html").exists()
    assert not any(
        text in content
        for text in (b"Zzyzx", b"ZZ-4711")
        for content in [*written, str([ran, capfd.readouterr(), *map(str, recwarn)]).encode()]
    )


def test_an_image_with_burned_in_text_is_used_but_never_shown(cohort, encoder, without_umap, monkeypatch):
    for number, path in enumerate(sorted(cohort.parent.glob("images/*"))[:20]):
        (folder := Path("in", str(number % 2))).mkdir(parents=True, exist_ok=True)
        write_dicom(
            folder / f"{number}.dcm", np.asarray(Image.open(path)), BurnedInAnnotation="YES" if number < 14 else "NO"
        )
    shown, load = [], load_canvas
    for module in ("heatmaps", "contact"):
        monkeypatch.setattr(
            f"uwfmil.report.drawing.{module}.load_canvas", lambda path, how: shown.append(path) or load(path, how)
        )
    uwfmil("check", "in", "--folds=2")
    uwfmil("shard", "in", "--set=size=224", "--set=max_rejected=1")
    assert sum(map(read_index(Path("shards")).count, ("train", "val", "test"))) == 6
    uwfmil("sweep", "--data", "in", *SMALL, "--encoder", encoder, "--seeds=1", "--folds=2")
    assert len(predictions("runs/sweep")) == 20
    assert len(shown) > 6 and min(int(path.stem) for path in shown) >= 14
    assert [backdrop(f"in/0/{number}.dcm", Images()).grey.any() for number in (0, 18)] == [False, True]
