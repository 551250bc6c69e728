"""Heatmaps tint the retina, and never the frame."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from uwfmil.cohort.synthetic import draw_eye
from uwfmil.imaging.colours import colour_histogram
from uwfmil.imaging.settings import Images
from uwfmil.report.drawing import heatmaps
from uwfmil.report.drawing.heatmaps import TileValues

CANVAS = np.array([1024, 1024])
COORDS = np.array([(x, y) for y in range(0, 785, 196) for x in range(0, 785, 196)])
CORNERS = [0, 4, 20, 24]
CENTRE = 12


@pytest.fixture
def retina():
    """Writes eye.png, a disc that leaves the corner tiles black but for a stamp, and returns where the disc is."""
    y, x = np.mgrid[:256, :256]
    disc = np.hypot(x - 127.5, y - 127.5) < 105
    image = Image.fromarray(np.where(disc, 120, 3).astype(np.uint8))
    ImageDraw.Draw(image).text((4, 4), "OD 200", 255)
    image.save("eye.png")
    return disc


def drawn(values):
    """Its views, without their legends, as [views, height, width, 3]."""
    picture = heatmaps.heatmap_picture("eye.png", Images(), TileValues(values, COORDS, 224, CANVAS), 256)
    return np.stack(np.hsplit(picture[:256], picture.shape[1] // 256)).astype(int)


def test_the_frame_is_not_tinted_and_its_tiles_change_nothing(retina):
    values = np.full(25, 0.01)
    values[CENTRE] = 0.1
    calm = drawn(values)
    values[CORNERS] = [50, 0, 3, 0.2]
    assert np.array_equal(drawn(values), calm)

    is_tinted = np.ptp(calm, axis=-1) > 0
    assert not is_tinted[:, ~retina].any()  # the tiles on the rim are partly frame
    assert is_tinted[0, retina].mean() > 0.97
    warmth = calm[..., 0] - calm[..., 2]
    assert (warmth[:, 126, 126] == warmth.max(axis=(1, 2))).all()


def test_a_retina_that_fills_no_tile_is_still_drawn():
    pixels = np.zeros((256, 256), np.uint8)
    pixels[118:132, 118:132] = 120
    Image.fromarray(pixels).save("eye.png")
    view, _ = drawn(np.ones(25))
    assert np.array_equal(np.ptp(view, axis=-1) > 0, pixels > 0)


def test_the_last_16_pixels_are_in_no_tile_and_uniform_attention_looks_uniform():
    heat = heatmaps.painted(TileValues(np.arange(25), COORDS, 224, CANVAS), (512, 1024))
    margins = np.pad(np.zeros((504, 1008), bool), ((0, 8), (0, 16)), constant_values=True)
    assert np.array_equal(np.isnan(heat), margins)
    assert (heat[0, 0], heat[0, 200], heat[500, 0]) == (0, 0.5, 20)
    nearly = 0.04 + np.linspace(-1e-4, 1e-4, 25)
    assert heatmaps.FIXED.scaled(nearly) == pytest.approx(0.5, abs=0.005)
    assert np.ptp(heatmaps.MIN_MAX.scaled(nearly)) == 1


@pytest.fixture
def with_and_without_lesions():
    """Bright ones, over 1.1% of the image."""
    draw_eye(0).save("without.png")
    draw_eye(0, [(0.3 + 0.1 * (n % 5), 0.3 + 0.06 * (n // 5), 0.01) for n in range(35)]).save("with.png")
    return Path("with.png"), Path("without.png")


def test_lesions_do_not_darken_a_heatmaps_retina(with_and_without_lesions):
    def brightness(path):
        off_the_picture = TileValues(np.ones(1), np.array([[2000, 2000]]), 224, CANVAS)
        return np.median(heatmaps.overlay(heatmaps.backdrop(path, Images()), off_the_picture, heatmaps.FIXED))

    diseased, healthy = map(brightness, with_and_without_lesions)
    assert diseased == pytest.approx(healthy, abs=3) and 80 < healthy < 180


def test_lesions_do_not_show_in_the_colours_that_only_they_have(with_and_without_lesions):
    diseased, healthy = (colour_histogram(path, Images()).reshape(3, -1) for path in with_and_without_lesions)
    assert (diseased[:, -8:] == healthy[:, -8:]).all() and np.abs(diseased - healthy).max() <= 1
