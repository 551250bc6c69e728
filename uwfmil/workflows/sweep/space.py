"""Estimates the bytes that a sweep will add to the cache, from settings and file sizes alone."""

import math
from pathlib import Path

from uwfmil.encoders.weights import Weights
from uwfmil.features.cache import PRECISIONS, feature_store, prepared_store
from uwfmil.imaging.settings import Images
from uwfmil.imaging.tiles import offsets
from uwfmil.method import Method

NATIVE_SIDE = 4000  # of an Optos export, in pixels
TOKENS_IN_TILE = 197
VIT_B_PARAMETERS = 86e6


def tiles_in_image(method: Method) -> int:
    return len(offsets(_side(method.images), method.tiles)) ** 2


def prepared_bytes(cache: Path, settings: Images, images: int) -> float:
    new_images = max(0, images - prepared_store(cache, settings).count())
    return new_images * settings.channels * _side(settings) ** 2


def feature_bytes(cache: Path, method: Method, weights: Weights, images: int) -> float:
    stored = max(feature_store(cache, method, weights, precision).count() for precision in PRECISIONS)
    new_images = max(0, images - stored)
    width = math.sqrt(_parameters(weights) / 144)  # a 12-block ViT of width w has 144 w² parameters
    if method.tunes_encoder:
        number_bytes = 4 if method.encode.precision == "fp32" else 2
        tile_bytes = TOKENS_IN_TILE * width * number_bytes
    else:
        tile_bytes = 2 * width * 4  # the CLS token and the mean, in fp32
    return new_images * tiles_in_image(method) * tile_bytes


def _side(settings: Images) -> int:
    return NATIVE_SIDE if settings.size == "native" else settings.size


def _parameters(weights: Weights) -> float:
    """By the size of its files, in fp32. One that is still training is taken for a ViT-B."""
    path = Path(weights.path)
    files = list(path.glob("*.safetensors")) if path.is_dir() else [path]
    size = sum(file.stat().st_size for file in files if file.exists())
    return size / 4 or VIT_B_PARAMETERS
