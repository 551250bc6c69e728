"""What a head is trained to do, one bag at a time."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from uwfmil.core.arrays import Array
from uwfmil.heads.settings import HeadSettings
from uwfmil.targets.base import Target


class Objective:
    def __init__(self, how: HeadSettings, target: Target, training_labels: Array, device: torch.device) -> None:
        self.goal, self.device = target.goal(how.objective), device
        self.balance = target.balance(training_labels) if how.class_weights else None

    def of(self, labels: Array) -> tuple[Tensor, Tensor]:
        """What each bag's outputs should be, and the weights of their losses: [bags, 1] or [bags, outputs]."""
        both = self.goal.wanted(labels), self.balance(labels) if self.balance else np.ones((len(labels), 1))
        targets, weights = (torch.from_numpy(v.astype(np.float32)).to(self.device, non_blocking=True) for v in both)
        return targets, weights

    def loss(self, outputs: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """Each bag's. The weight multiplies it here: torch's own weighted mean would cancel it for a single bag."""
        if self.goal.loss == "softmax":
            return -weights[..., 0] * (targets * outputs.log_softmax(dim=-1)).sum(dim=-1)
        if self.goal.loss == "sigmoid":
            return (weights * F.binary_cross_entropy_with_logits(outputs, targets, reduction="none")).sum(dim=-1)
        return (weights * (outputs - targets).square()).sum(dim=-1) / 2

    def gradient(self, output: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        """Of one bag's loss by its output."""
        if self.goal.loss == "squared":
            return (output - target).mul_(weight)
        expected = output.softmax(dim=-1) if self.goal.loss == "softmax" else output.sigmoid()
        return expected.sub_(target).mul_(weight)
