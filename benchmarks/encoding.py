"""Encoding real bags, against plain timm in fp32 with a bag a call."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from benchmarks import plain
from benchmarks.machine import share_of_rate
from benchmarks.timing import Row, Setup, timed
from benchmarks.weights import plain_timm, vit_b
from uwfmil.core.machine import resolve_device, resolve_precision, reuse_freed_memory
from uwfmil.encoders.encoder import Encoder
from uwfmil.encoders.pinning import pin
from uwfmil.encoders.sources.registry import parse_encoder
from uwfmil.features.encode import encode_bags
from uwfmil.imaging.settings import Tiles
from uwfmil.imaging.tiles import cut

MACS = {"ResNet-18": 1.81e9, "ViT-B": 17.6e9}  # a tile


def measure(setup: Setup) -> Iterator[Row]:
    device = resolve_device(setup.device)
    every = [plain.prepare(path) for path in setup.images()] * (20 if device.type == "cuda" else 1)
    cases = {
        "ResNet-18": (pin(parse_encoder("timm:resnet18.a1_in1k", setup.scratch)), every),
        "ViT-B": (vit_b(setup.scratch), every if device.type == "cuda" else every[::4]),
    }

    def theirs(model: torch.nn.Module, images: list[Image.Image]) -> Tensor:
        return torch.cat([model(plain.bag_of(image).to(device)).cpu() for image in images])

    def ours(encoder: Encoder, images: list[Image.Image]) -> Tensor:
        bags = encode_bags(encoder, (cut(np.asarray(image)[None], Tiles()) for image in images))
        return torch.cat([features[encoder.pooling] for features, _ in bags])

    baselines = {
        name: partial(theirs, plain_timm(weights, device), images) for name, (weights, images) in cases.items()
    }
    before = {name: timed(work, 2) for name, work in baselines.items()}
    reuse_freed_memory()
    for name, (weights, images) in cases.items():
        encoder = Encoder(weights, device, resolve_precision("auto", device), "paper")
        (elapsed, features), tiles = timed(partial(ours, encoder, images)), 25 * len(images)
        agreement = torch.cosine_similarity(features, before[name][1]).mean().item()
        computed = sum(bool(np.ptp(tile)) for image in images for tile in cut(np.asarray(image)[None], Tiles())[0])
        check = f"cosine {agreement:.4f}; {share_of_rate(2 * MACS[name] * computed, elapsed, device, encoder.dtype)}"
        yield Row(
            f"Encode a tile, {name}",
            1000 * elapsed / tiles,
            "ms",
            1000 * before[name][0] / tiles,
            check,
            agreement >= 0.997,
        )
