"""Where prepared images and features are kept: by the hash of the image, under a key of all else that made them."""

import os
from pathlib import Path

from uwfmil.core.keys import key_of
from uwfmil.core.version import REVISIONS
from uwfmil.encoders.sources.registry import identity_of
from uwfmil.encoders.weights import Weights
from uwfmil.features.store import ArrayStore
from uwfmil.imaging.settings import Images
from uwfmil.method import Method

PRECISIONS = ("fp32", "bf16", "fp16")
DEFAULT_CACHE = Path("runs/sweep/cache")


def named_cache(given: Path | None) -> Path | None:
    """By its flag, or else by the environment."""
    named = given or os.environ.get("UWFMIL_CACHE")
    return Path(named) if named else None


def prepared_store(cache: Path, images: Images) -> ArrayStore:
    return ArrayStore(cache / "prepared" / key_of(REVISIONS["prepare"], images))


def feature_recipe(method: Method) -> tuple[object, ...]:
    """The settings that features depend on. Token pooling is not one: every pooling is stored."""
    revisions = REVISIONS["prepare"], REVISIONS["encode"]
    depths = [method.encode.depths] if method.encode.depths > 1 else []
    return revisions, method.images, method.tiles, method.encode.normalise, method.finetune.blocks, *depths


def feature_store(cache: Path, method: Method, weights: Weights, precision: str) -> ArrayStore:
    return ArrayStore(cache / "features" / key_of(feature_recipe(method), identity_of(weights), precision))
