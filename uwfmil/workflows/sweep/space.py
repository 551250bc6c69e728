"""Estimates what a sweep will add to the cache, from settings and file sizes alone."""

import math
from pathlib import Path

from uwfmil.encoders.weights import Weights
from uwfmil.features.cache import PRECISIONS, feature_store, prepared_store
from uwfmil.imaging.settings import Images
from uwfmil.imaging.tiles import offsets
from uwfmil.method import Method

NATIVE_SIDE = 4000
TOKENS = 197


def weights_in(weights: Weights) -> float:
    path = Path(weights.path)
    files = list(path.glob("*.safetensors")) if path.is_dir() else [path] if path.exists() else []
    return sum(file.stat().st_size for file in files) / 4 or 86e6


def _side(how: Images) -> int:
    return NATIVE_SIDE if how.size == "native" else how.size


def tiles_in_image(method: Method) -> int:
    return len(offsets(_side(method.images), method.tiles)) ** 2


def _width(weights: Weights) -> float:
    """A 12-block ViT of width w has 144 w² numbers."""
    return math.sqrt(weights_in(weights) / 144)


def prepared_bytes(cache: Path, how: Images, images: int) -> float:
    return max(0, images - prepared_store(cache, how).count()) * how.channels * _side(how) ** 2


def feature_bytes(cache: Path, method: Method, weights: Weights, images: int) -> float:
    stored = max(feature_store(cache, method, weights, precision).count() for precision in PRECISIONS)
    number_size = 4 if method.encode.precision == "fp32" else 2
    each = _width(weights) * (TOKENS * number_size if method.finetune.blocks else 2 * 4)
    return max(0, images - stored) * tiles_in_image(method) * each
