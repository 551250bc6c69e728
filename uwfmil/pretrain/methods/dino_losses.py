"""The three losses of DINOv2 (Oquab et al., arXiv:2304.07193). Each gives one value a crop."""

import torch
from torch import Tensor
from torch.nn import functional as F

STUDENT_TEMPERATURE = 0.1


def sharpened(scores: Tensor, centre: Tensor, temperature: Tensor | float) -> Tensor:
    """The teacher's scores as probabilities. Centring keeps one prototype from taking all."""
    return ((scores.float() - centre) / temperature).softmax(dim=-1)


def _log_chances(scores: Tensor) -> Tensor:
    return (scores.float() / STUDENT_TEMPERATURE).log_softmax(dim=-1)


def image_loss(teacher: Tensor, student: Tensor) -> Tensor:
    """Mean cross-entropy of each teacher's view with every other view. Both are [crops, views, prototypes].

    The student's first views are the teacher's. All pairs are summed at once, and those of a view with itself removed.
    """
    logs, shared = _log_chances(student), teacher.shape[1]
    every = (teacher.sum(dim=1) * logs.sum(dim=1)).sum(dim=1)
    same = (teacher * logs[:, :shared]).sum(dim=(1, 2))
    return (same - every) / (shared * (student.shape[1] - 1))


def patch_loss(teacher: Tensor, student: Tensor, owners: Tensor, counts: Tensor) -> Tensor:
    """Mean cross-entropy over each crop's masked patches. Both are [patches, prototypes], of `owners`."""
    each = -(teacher * _log_chances(student)).sum(dim=1)
    return each.new_zeros(len(counts)).index_add(0, owners, each) / counts.clamp(min=1)


def koleo_loss(features: Tensor, usable: Tensor) -> Tensor:
    """Minus the log of the distance to the group's nearest other crop: [groups, crops, width] to [groups, crops]."""
    with torch.autocast(features.device.type, enabled=False):  # neighbours differ in the digits that bf16 lacks
        points = F.normalize(features.float(), dim=-1)
        others = ~torch.eye(usable.shape[1], dtype=torch.bool, device=usable.device)
        pairs = usable[:, :, None] & usable[:, None] & others
        nearest = (points @ points.mT).detach().masked_fill(~pairs, -2).argmax(dim=2)
        distances = F.pairwise_distance(points, points.gather(1, nearest[..., None].expand_as(points)), eps=1e-8)
    return torch.where(pairs.any(dim=2), -(distances + 1e-8).log(), 0)
