"""The three losses of DINOv2 (Oquab et al., arXiv:2304.07193). Each gives one value for each crop."""

import torch
from torch import Tensor
from torch.nn import functional as F

STUDENT_TEMPERATURE = 0.1


def teacher_probabilities(scores: Tensor, centre: Tensor, temperature: Tensor | float) -> Tensor:
    """Centring keeps one prototype from taking every crop, and a low temperature keeps them from sharing equally."""
    return ((scores.float() - centre) / temperature).softmax(dim=-1)


def _student_log_probabilities(scores: Tensor) -> Tensor:
    return (scores.float() / STUDENT_TEMPERATURE).log_softmax(dim=-1)


def image_loss(teacher: Tensor, student: Tensor) -> Tensor:
    """The mean cross-entropy of each of the teacher's views with each of the student's other views.

    `teacher` has probabilities and `student` has scores, both [crops, views, prototypes].
    The student's first views are the same as the teacher's.
    """
    log_student = _student_log_probabilities(student)
    teacher_views = teacher.shape[1]
    student_views = student.shape[1]
    # Summing all pairs at once, and then taking out those of a view with itself, needs no loop over pairs.
    all_pairs = (teacher.sum(dim=1) * log_student.sum(dim=1)).sum(dim=1)
    same_view = (teacher * log_student[:, :teacher_views]).sum(dim=(1, 2))
    return (same_view - all_pairs) / (teacher_views * (student_views - 1))


def patch_loss(teacher: Tensor, student: Tensor, crop_numbers: Tensor, counts: Tensor) -> Tensor:
    """The mean cross-entropy over each crop's masked patches.

    `teacher` and `student` are [patches, prototypes]. `crop_numbers` is [patches], and `counts` is [crops].
    """
    by_patch = -(teacher * _student_log_probabilities(student)).sum(dim=1)
    by_crop = by_patch.new_zeros(len(counts)).index_add(0, crop_numbers, by_patch)
    return by_crop / counts.clamp(min=1)


def koleo_loss(features: Tensor, usable: Tensor) -> Tensor:
    """Minus the log of the distance to the nearest other crop of the group.

    `features` is [groups, crops, width]. `usable` and the result are [groups, crops].
    """
    # Neighbours differ in the digits that bf16 lacks.
    with torch.autocast(features.device.type, enabled=False):
        points = F.normalize(features.float(), dim=-1)
        is_other = ~torch.eye(usable.shape[1], dtype=torch.bool, device=usable.device)
        is_pair = usable[:, :, None] & usable[:, None] & is_other  # [groups, crops, crops]
        cosines = (points @ points.mT).detach().masked_fill(~is_pair, -2)
        nearest = points.gather(1, cosines.argmax(dim=2)[..., None].expand_as(points))
        distances = F.pairwise_distance(points, nearest, eps=1e-8)
    return torch.where(is_pair.any(dim=2), -(distances + 1e-8).log(), 0)
