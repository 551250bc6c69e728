"""Lays recipes, a study's own settings and a variant's over one another, to give one method."""

from uwfmil.core.config import merged, validated
from uwfmil.core.errors import InputError
from uwfmil.core.files import Json
from uwfmil.encoders.weights import TILE
from uwfmil.heads.pooling.registry import POOLINGS
from uwfmil.method import RECIPES, TUNED_CANVAS, Method
from uwfmil.workflows.sweep.settings import Study, Variant


def method_of(study: Study, variant: Variant, where: str) -> Method:
    """Later layers win: the study's recipe, its own settings, the variant's recipe, the variant's settings.

    The study's own images, tiles and epochs also win over a variant's recipe.
    """
    for name in ("all_modalities", "bit_depth"):
        if name in variant.images:
            raise InputError(f"{where}: {name} decides which images are usable; set it under [images].")
    given = given_settings(study)
    if variant.recipe is None:
        content = merged(RECIPES[study.sweep.recipe], given)
    else:
        content = merged(given, RECIPES[variant.recipe])
        content = merged(content, _above_every_recipe(given))
    content = merged(content, variant.model_dump(include=set(Method.model_fields)))

    pooling = POOLINGS.get(str(content["head"].get("pooling")))
    is_global = bool(pooling and pooling.whole_image)
    if content["finetune"].get("blocks") == "all":
        content = _for_a_whole_encoder(content, is_global)
    elif is_global:
        content = merged(content, {"images": {"size": TILE}, "tiles": {"size": TILE}, "head": {"position": 0}})
    method = validated(Method, content, where)
    return method.model_copy(update={"finetune": method.finetune.without_unused()})


def _for_a_whole_encoder(content: Json, is_global: bool) -> Json:
    """Unless told otherwise, it sees the canvas as one tile, and trains to the end of its learning rate's decay."""
    defaults = Method()
    canvas = content["images"].get("size", defaults.images.size)
    if is_global:
        content = merged(content, {"tiles": {"size": canvas}, "head": {"position": 0}})
    tile = TUNED_CANVAS if canvas == "native" else canvas  # a batch needs tiles of one size
    epochs = content["head"].get("epochs", defaults.head.epochs)
    return merged({"tiles": {"size": tile}, "head": {"patience": epochs}}, content)


def given_settings(study: Study) -> dict[str, Json]:
    """By section, what the study's file and --set say. Unlike a dump, it has those that are given at their default."""
    given = {}
    for section in Method.model_fields:
        values = getattr(study, section)
        given[section] = {name: getattr(values, name) for name in values.model_fields_set}
    return given


def _above_every_recipe(given: dict[str, Json]) -> Json:
    """These decide what a run costs and what it sees, so a comparison of recipes holds them fixed."""
    epochs = {name: value for name, value in given["head"].items() if name == "epochs"}
    return {"images": given["images"], "tiles": given["tiles"], "head": epochs}
