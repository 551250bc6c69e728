"""Where prepared images and features are kept: by the hash of the image, under a key of all else that made them."""

import os
from pathlib import Path

from uwfmil.core.keys import key_of
from uwfmil.core.version import REVISIONS
from uwfmil.encoders.sources.registry import identity_of
from uwfmil.encoders.weights import Weights, member_precisions
from uwfmil.features.joined_store import JoinedStore
from uwfmil.features.store import ArrayStore
from uwfmil.imaging.settings import Images
from uwfmil.method import Method

PRECISIONS = ("fp32", "bf16", "fp16")
DEFAULT_CACHE = Path("runs/sweep/cache")

# The settings that no stored feature depends on. `encode.pooling` only chooses among arrays that are all stored.
_USED_AFTER_ENCODING = ("head", "encode.pooling", "finetune.learning_rate", "finetune.cache")
# The settings that have a fixed position in the key. Any other joins it only when it is not at its default.
_ALWAYS_IN_KEY = ("images", "tiles", "encode.normalise", "encode.precision", "encode.depths", "finetune.blocks")


def named_cache(given: Path | None) -> Path | None:
    """The cache that a flag names, or else the one that the environment does."""
    named = given or os.environ.get("UWFMIL_CACHE")
    return Path(named) if named else None


def prepared_store(cache: Path, images: Images) -> ArrayStore:
    return ArrayStore(cache / "prepared" / key_of(REVISIONS["prepare"], images))


def feature_store(cache: Path, method: Method, weights: Weights, precision: str) -> ArrayStore:
    if weights.joined:
        members = zip(weights.joined, member_precisions(weights, precision), strict=True)
        return JoinedStore([feature_store(cache, method, *member) for member in members], weights.joined)
    return ArrayStore(cache / "features" / key_of(feature_recipe(method), identity_of(weights), precision))


def outputs_store(cache: Path, networks: object) -> ArrayStore:
    """What a saved model's heads gave for each example. `networks` is all that this depends on."""
    return ArrayStore(cache / "outputs" / key_of(networks))


def feature_recipe(method: Method) -> tuple[object, ...]:
    """Every setting that features depend on, but the precision, which only a worker can resolve.

    A setting that is added to Method is covered without a change here, and leaves existing caches valid at its default.
    """
    revisions = (REVISIONS["prepare"], REVISIONS["encode"])
    recipe: list[object] = [revisions, method.images, method.tiles, method.encode.normalise, method.finetune.blocks]
    if method.encode.depths > 1:
        recipe.append(method.encode.depths)

    accounted_for = {*_USED_AFTER_ENCODING, *_ALWAYS_IN_KEY}
    for section, values in method.model_dump(mode="json", exclude_defaults=True).items():
        for name, value in values.items():
            if accounted_for.isdisjoint((section, f"{section}.{name}")):
                recipe.append((section, name, value))
    return tuple(recipe)
