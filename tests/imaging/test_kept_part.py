"""images.keep_within and images.keep_beyond: the centre or the periphery of the field, and nothing else."""

from pathlib import Path

import numpy as np
import pytest
from in_process import without_workers
from PIL import Image
from support import CLASSES, InputError, predictions, uwfmil

from uwfmil.core.config import validated
from uwfmil.core.keys import key_of
from uwfmil.core.spreadsheet import read_csv
from uwfmil.features.cache import feature_recipe
from uwfmil.imaging.canvas import load_canvas
from uwfmil.imaging.settings import Images
from uwfmil.method import Method
from uwfmil.mil.saved.model_file import read_card

RADIUS = 120


def write_eye(path="eye.png"):
    """A round field, off the middle of an oblong frame that has text on it. Returns each pixel's distance."""
    rows, columns = np.mgrid[:300, :480] + 0.5
    distances = np.hypot(columns - 280, rows - 140) / RADIUS
    pixels = np.where(distances < 1, 100 + columns % 50, 0).astype(np.uint8)
    pixels[130:150, 200:220] = 0  # a haemorrhage
    pixels[10:12, 10:100] = 255
    Image.fromarray(pixels).save(path)
    return distances


@pytest.mark.parametrize("colour", ["grey", "rgb"])
@pytest.mark.parametrize("shape", [{"size": "native"}, {"size": 400}, {"size": 400, "crop_to_retina": True}])
def test_the_centre_and_the_periphery_part_the_image_at_a_circle_of_the_original(shape, colour):
    distances = write_eye()
    whole, centre, periphery = (
        load_canvas(Path("eye.png"), Images(colour=colour, **shape, **part))
        for part in ({}, {"keep_within": 0.4}, {"keep_beyond": 0.4})
    )
    assert np.array_equal(centre.pixels + periphery.pixels, whole.pixels)

    shown = Image.fromarray(distances).crop(whole.facts["box"])
    on_canvas = np.asarray(shown.resize(whole.pixels.shape[:0:-1], Image.Resampling.BILINEAR))
    assert centre.pixels[:, on_canvas < 0.39].all()
    assert not centre.pixels[:, on_canvas > 0.41].any()

    # So the three have the same repeats, and a model knows the images that it trained on.
    assert centre.facts == periphery.facts == whole.facts
    assert np.array_equal(centre.signature, whole.signature)


def test_both_together_keep_a_ring():
    distances = write_eye()
    ring = load_canvas(Path("eye.png"), Images(size="native", keep_beyond=0.3, keep_within=0.45)).pixels[0]
    assert np.array([distances[ring > 0].min(), distances[ring > 0].max()]) == pytest.approx([0.3, 0.45], abs=0.005)


def test_they_change_a_key_only_where_they_are_set():
    assert not {"keep_within", "keep_beyond"} & Images(keep_beyond=0).model_dump().keys()
    parts = [{}, {"keep_within": 0.5}, {"keep_within": 0.4}, {"keep_beyond": 0.5}]
    assert len({key_of(feature_recipe(Method(images=part))) for part in parts}) == 4


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"keep_within": 50}, "keep_within cannot be 50"),
        ({"keep_beyond": 1}, "keep_beyond cannot be 1"),
        ({"keep_within": 0.5, "keep_beyond": 0.5}, "nothing lies both within 0.5 and beyond 0.5"),
    ],
)
def test_a_radius_that_makes_no_sense_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        validated(Images, given, "Settings")


@pytest.mark.slow
@without_workers()
def test_a_model_of_the_centre_is_blind_to_the_periphery_in_predict_too(cohort, encoder):
    small = ("--set=images.size=224", "--set=report.resamples=100", "--folds=2", "--seeds=1", "--no-report")
    part = "--set=images.keep_within=0.5"
    uwfmil("sweep", "--data", cohort, "--encoder", encoder, "--recipe=strong", *CLASSES, *small, part, "--device=cpu")
    model = next(Path("runs/sweep/models").rglob("seed0-fold0-*"))
    assert read_card(model).method.images.keep_within == 0.5

    distances = write_eye("0.png")
    for name, region in (("1.png", (distances > 0.6) & (distances < 0.9)), ("2.png", distances < 0.3)):
        Image.fromarray(np.where(region, 250, np.asarray(Image.open("0.png")))).save(name)
    tested = next(row for row in predictions("runs/sweep") if row["fold"] == "0")
    uwfmil("predict", model, "0.png", "1.png", "2.png", cohort.parent / tested["image"], "--out=p.csv")
    by_name = {Path(row["image"]).name: float(row["p_mild"]) for row in read_csv(Path("p.csv"))}
    assert by_name["0.png"] == by_name["1.png"] != by_name["2.png"]
    assert by_name[Path(tested["image"]).name] == pytest.approx(float(tested["p_mild"]), abs=1e-4)
