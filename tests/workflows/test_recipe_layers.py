"""Which of a recipe, a study and a variant has the last word on a setting."""

import pytest

from uwfmil.method import RECIPES
from uwfmil.workflows.sweep.definition import resolve_study

DATA = {"source": "labels.csv"}


def methods(settings):
    return {arm.variant: arm.method for arm in resolve_study(None, DATA, settings).arms}


@pytest.mark.parametrize("named_by", ["sweep.recipe", "variants.other.recipe"])
def test_given_images_tiles_and_epochs_win_over_any_recipes(monkeypatch, named_by):
    recipe = {"images": {"size": 512, "colour": "rgb"}, "tiles": {"size": 256}, "head": {"epochs": 8}}
    monkeypatch.setitem(RECIPES, "strong", recipe)
    # Each is given at the paper's default, which must count as given all the same.
    given = {"images.colour": "grey", "tiles.size": 224, "head.epochs": 100}
    *_, method = methods({named_by: "strong", **given}).values()
    assert (method.images.colour, method.tiles.size, method.head.epochs) == ("grey", 224, 100)
    assert method.images.size == 512


def test_a_variants_recipe_sets_its_head_and_its_own_settings_have_the_last_word():
    settings = {
        "head.pooling": "gated",
        "images.size": 448,
        "variants.other.recipe": "strong",
        "variants.other.images.size": 672,
    }
    method = methods(settings)["other"]
    assert (method.head.pooling, method.images.size) == ("mean-max", 672)
