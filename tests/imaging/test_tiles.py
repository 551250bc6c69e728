"""Tiles cover the canvas, and a feature key changes exactly where they do."""

from pathlib import Path

import numpy as np
import pytest

from uwfmil.core.keys import key_of
from uwfmil.features.cache import feature_recipe
from uwfmil.imaging.settings import Tiles
from uwfmil.imaging.tiles import cut, offsets
from uwfmil.method import Method
from uwfmil.workflows.sweep.definition import resolve_study


def unseen_pixels(method, height, width):
    seen = np.zeros((1, height, width), np.uint8)
    for tile in cut(seen, method.tiles)[0]:
        tile[:] = 1  # tiles are views
    return int((seen == 0).sum())


def test_the_papers_grid():
    assert offsets(1024, Tiles()) == offsets(1024, Method().tiles) == [0, 196, 392, 588, 784]
    assert offsets(1024, Tiles(cover=True)) == [0, 160, 320, 480, 640, 800]
    assert len(offsets(4000, Tiles(cover=False))) == 20


def test_black_tiles_are_dropped_and_a_small_canvas_is_padded():
    image = np.zeros((1, 420, 616), np.uint8)
    image[0, 230:, 430:] = 200
    tiles, layout = cut(image, Tiles(max_black=0.9))
    assert layout.coords.tolist() == [[392, 196]]
    assert layout.positions.tolist() == [[2, 1]]
    assert (tiles[0] == image[:, 196:, 392:]).all()
    assert [tile.shape for tile in cut(image[:, :100, :224], Tiles(max_black=0))[0]] == [(1, 224, 224)]


@pytest.mark.parametrize(
    ("settings", "height", "width"),
    [
        ({"images": {"size": 400}}, 400, 400),
        ({"images": {"size": 225}}, 225, 225),
        ({"images": {"size": "native"}}, 768, 975),
        ({"images": {"keep_aspect": True}}, 806, 1024),
        ({"tiles": {"size": 448}}, 1024, 1024),
        ({"tiles": {"overlap": 0}}, 1024, 1024),
    ],
)
def test_other_sizes_are_covered_under_a_new_key(settings, height, width):
    method = Method(**settings)
    before = Method(**{**settings, "tiles": {**settings.get("tiles", {}), "cover": False}})
    assert unseen_pixels(method, height, width) == 0 < unseen_pixels(before, height, width)
    assert key_of(feature_recipe(method)) != key_of(feature_recipe(before))


@pytest.mark.parametrize("images", [{}, {"size": 224}, {"size": 420}, {"colour": "rgb", "crop_to_retina": True}])
def test_unchanged_tiles_keep_their_key(images):
    stored_by_earlier_releases = {"size": 224, "overlap": 0.125, "cover": False, "max_black": 1.0}
    assert Method(images=images).tiles.model_dump() == stored_by_earlier_releases


def test_each_variant_is_covered_at_its_own_size():
    Path("s.toml").write_text(
        'datasets.d.source = "d"\ntiles = { max_black = 0.9, cover = "auto" }\nvariants.small.images.size = 400\n'
    )
    arms = resolve_study(Path("s.toml"), {}, {}).arms
    assert {arm.variant: arm.method.tiles.cover for arm in arms} == {"default": False, "small": True}
