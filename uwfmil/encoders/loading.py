"""Builds the encoder that one use of some weights needs."""

import torch

from uwfmil.encoders.encoder import Encoder
from uwfmil.encoders.joined import JoinedEncoder
from uwfmil.encoders.multiscale import MultiscaleEncoder
from uwfmil.encoders.settings import Use
from uwfmil.encoders.weights import Weights, member_precisions
from uwfmil.encoders.whole import PixelEncoder


def load_encoder(weights: Weights, device: torch.device, precision: str, use: Use) -> Encoder:
    if weights.joined:
        precisions = member_precisions(weights, precision)
        members = [load_encoder(each, device, own, use) for each, own in zip(weights.joined, precisions, strict=True)]
        return JoinedEncoder(weights.name, members)
    encoding = use.encoding
    if use.blocks == "all":
        return PixelEncoder(weights, device, precision, encoding.normalise, use.size)
    if encoding.multiscale:
        return MultiscaleEncoder(weights, device, precision, encoding.normalise, use.channels)
    return Encoder(weights, device, precision, encoding.normalise, use.blocks, encoding.depths)
