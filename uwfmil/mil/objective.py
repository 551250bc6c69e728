"""What a head is trained to do, one bag at a time."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from uwfmil.core.arrays import Array
from uwfmil.heads.settings import HeadSettings
from uwfmil.targets.base import Target


def class_weights(labels: Array, classes: int) -> Array:
    """n / (classes × n of the class), over the classes that have images."""
    counts = np.bincount(labels, minlength=classes)
    return len(labels) / (np.count_nonzero(counts) * np.maximum(counts, 1))


class Objective:
    def __init__(self, how: HeadSettings, target: Target, training_labels: Array, device: torch.device) -> None:
        goal, classes = target.goal(how.objective), len(target.classes)
        weights = class_weights(training_labels, classes) if how.class_weights else np.ones(classes)
        self.kind = goal.loss
        # By class: [classes, outputs] and [classes].
        self.targets = torch.tensor(goal.wanted, dtype=torch.float32, device=device)
        self.weights = torch.tensor(weights, dtype=torch.float32, device=device)

    def of(self, labels: Array) -> tuple[Tensor, Tensor]:
        index = torch.from_numpy(labels).to(self.targets.device, non_blocking=True)
        return self.targets[index], self.weights[index]

    def loss(self, outputs: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """Each bag's. The weight multiplies it here: torch's own weighted mean would cancel it for a single bag."""
        if self.kind == "softmax":
            return -weights * (targets * outputs.log_softmax(dim=-1)).sum(dim=-1)
        if self.kind == "sigmoid":
            return weights * F.binary_cross_entropy_with_logits(outputs, targets, reduction="none").sum(dim=-1)
        return weights * (outputs - targets).square().sum(dim=-1) / 2

    def gradient(self, output: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        """Of one bag's loss by its output."""
        if self.kind == "squared":
            return (output - target).mul_(weight)
        expected = output.softmax(dim=-1) if self.kind == "softmax" else output.sigmoid()
        return expected.sub_(target).mul_(weight)
