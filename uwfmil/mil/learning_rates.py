"""How fast each parameter learns: by the kind of network, by its layer, and by the step."""

import math
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from uwfmil.core.iterables import grouped
from uwfmil.encoders.settings import Finetune
from uwfmil.encoders.whole import WholeNetwork
from uwfmil.method import Method
from uwfmil.mil.model import MilModel

ParameterGroup = dict[str, Any]  # as torch.optim takes it

LAYER_NORM_RATE = 1e-4  # for a network with no batch norm: a ViT, a Swin or a ConvNeXt
RELATIVE_RATE = 0.004  # for one with batch norms, as a share of the size of its weights
RELATIVE_RATE_LIMITS = (1e-4, 3e-3)
VIT_LAYER_DECAY = 0.75  # for 12 blocks. A deeper ViT gets the same fall from its last block to its first
NOMINAL_LAYERS = 12  # that a network with no blocks is cut into


class EncoderRates(NamedTuple):
    """The settings of a whole encoder's training, with "auto" worked out."""

    learning_rate: float  # at the peak, for its last layer
    layer_decay: float  # each layer's rate, as a share of the next one's


def encoder_rates(settings: Finetune, tuned: WholeNetwork) -> EncoderRates:
    """Ask before training, since it may read the weights."""
    blocks = len(tuned.network.blocks)
    learning_rate = settings.learning_rate
    if learning_rate == "auto":
        learning_rate = _relative_rate(tuned.module) if tuned.batch_norms and not blocks else LAYER_NORM_RATE
    layer_decay = settings.layer_decay
    if layer_decay == "auto":
        layer_decay = round(VIT_LAYER_DECAY ** (12 / max(blocks, 12)), 2) if blocks else 1.0
    return EncoderRates(learning_rate, layer_decay)


def _relative_rate(network: nn.Module) -> float:
    """A batch norm cancels the scale of the weights before it, so a step counts only in proportion to them.

    That scale is an accident of pretraining, and differs tenfold between two published ResNets.
    """
    weights = [parameter.detach() for parameter in network.parameters() if parameter.ndim in (2, 4)]
    size = np.median([weight.square().mean().sqrt().item() for weight in weights])
    rate = np.clip(RELATIVE_RATE * size, *RELATIVE_RATE_LIMITS)
    return float(f"{rate:.1g}")  # rounded, so that it is the same on any device


def parameter_groups(model: MilModel, method: Method) -> list[ParameterGroup]:
    """The head's first. Each has its peak learning rate and its weight decay."""
    settings = method.finetune
    groups = [_group(list(model.head.parameters()), method.head.learning_rate, weight_decay=0)]
    if isinstance(model.tail, WholeNetwork):
        groups += _groups_by_layer(model.tail, encoder_rates(settings, model.tail), settings.weight_decay)
    elif model.tail is not None:
        rate = float(settings.without_unused().learning_rate)
        groups.append(_group(list(model.tail.trained.parameters()), rate, weight_decay=0))
    return groups


def _group(parameters: list[nn.Parameter], rate: float, weight_decay: float) -> ParameterGroup:
    return {"params": parameters, "lr": rate, "peak_lr": rate, "weight_decay": weight_decay}


def _groups_by_layer(tuned: WholeNetwork, rates: EncoderRates, weight_decay: float) -> list[ParameterGroup]:
    layers = _layer_numbers(tuned)
    last = max(layers)
    alike = []
    for parameter, layer in zip(tuned.module.parameters(), layers, strict=True):
        rate = rates.learning_rate * rates.layer_decay ** (last - layer)
        is_matrix = parameter.ndim in (2, 4)  # and not a bias, a norm's scale, a token or the positions
        alike.append(((rate, weight_decay if is_matrix else 0), parameter))
    return [_group(parameters, *settings) for settings, parameters in grouped(alike).items()]


def _layer_numbers(tuned: WholeNetwork) -> list[int]:
    """For each parameter. In a ViT, what comes before the blocks is layer 0, and what follows goes with the last."""
    parameters = list(tuned.module.parameters())
    if not tuned.network.blocks:
        return [number * NOMINAL_LAYERS // len(parameters) for number in range(len(parameters))]
    block_of: dict[nn.Parameter, int] = {}
    for number, block in enumerate(tuned.network.blocks, start=1):
        block_of |= dict.fromkeys(block.parameters(), number)
    layers = []
    layer = 0
    for parameter in parameters:
        layer = block_of.get(parameter, layer)
        layers.append(layer)
    return layers


def share_of_peak(step: int, steps: int, warmup: float) -> float:
    """A linear rise over the `warmup` share of the steps, and then a cosine down to 0. `step` counts from 0."""
    rising = int(warmup * steps)
    if step < rising:
        return (step + 1) / rising
    return (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2
