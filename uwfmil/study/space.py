"""Estimates what a sweep will add to the cache, from settings and file sizes alone."""

import math
from pathlib import Path

from uwfmil.core.settings import Method
from uwfmil.features.cache import Shelf, feature_shelf, prepared_shelf
from uwfmil.features.tiles import offsets
from uwfmil.models.names import Weights

NATIVE_SIDE = 4000
TOKENS = 197


def _side(method: Method) -> int:
    return NATIVE_SIDE if method.images.size == "native" else method.images.size


def _stored(shelf: Shelf) -> int:
    return sum(1 for _ in shelf.folder.glob("*/*.safetensors"))


def _width(weights: Weights) -> float:
    """A 12-block ViT of width w has 144 w² numbers."""
    path = Path(weights.path)
    files = list(path.glob("*.safetensors")) if path.is_dir() else [path] if path.exists() else []
    return math.sqrt(sum(file.stat().st_size for file in files) / 4 / 144) or 768


def prepared_bytes(cache: Path, method: Method, images: int) -> float:
    channels = 3 if method.images.colour in ("rgb", "red-green") else 1
    return max(0, images - _stored(prepared_shelf(cache, method.images))) * channels * _side(method) ** 2


def feature_bytes(cache: Path, method: Method, weights: Weights, images: int) -> float:
    stored = max(_stored(feature_shelf(cache, method, weights, precision)) for precision in ("fp32", "bf16", "fp16"))
    number_size = 4 if method.encode.precision == "fp32" else 2
    each = _width(weights) * (TOKENS * number_size if method.finetune.blocks else 2 * 4)
    return max(0, images - stored) * len(offsets(_side(method), method.tiles)) ** 2 * each
