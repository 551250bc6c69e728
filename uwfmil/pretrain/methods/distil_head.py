"""The linear map from a student's tokens to its teacher's, and its fit by ridge regression before the first step."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

MIN_DEVIATION = 1e-3  # so that a feature which never varies is not magnified without limit


class Moments(NamedTuple):
    """The sums from which a head is fitted. Those of several batches, or ranks, add up."""

    crops: Tensor
    student: Tensor  # [places, student's width]
    teacher: Tensor  # [places, teacher's width]
    student_by_student: Tensor  # [student's width, student's width]
    student_by_teacher: Tensor  # [student's width, teacher's width]
    teacher_squared: Tensor  # [teacher's width]

    @classmethod
    def of(cls, student: Tensor, teacher: Tensor) -> "Moments":
        """From [crops, places, width] each."""
        student = student.double()
        teacher = teacher.double()
        student_rows = student.flatten(0, 1)
        teacher_rows = teacher.flatten(0, 1)
        return cls(
            crops=student.new_tensor(len(student)),
            student=student.sum(dim=0),
            teacher=teacher.sum(dim=0),
            student_by_student=student_rows.T @ student_rows,
            student_by_teacher=student_rows.T @ teacher_rows,
            teacher_squared=teacher_rows.square().sum(dim=0),
        )

    def plus(self, other: "Moments") -> "Moments":
        return Moments(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))


class TokenHead(nn.Module):
    """It predicts how a teacher's token differs from the usual one at its place, in standard deviations.

    To an encoder of everyday photographs, all retinas look much alike. So most of a raw token is the same for every
    tile, or says only where the patch lies, and a loss on it would teach little else.
    """

    student_mean: Tensor
    student_deviation: Tensor
    teacher_means: Tensor
    teacher_deviations: Tensor

    def __init__(self, student_width: int, teacher_width: int, places: int) -> None:
        super().__init__()
        self.linear = nn.Linear(student_width, teacher_width)
        self.register_buffer("student_mean", torch.zeros(student_width))
        self.register_buffer("student_deviation", torch.ones(()))
        self.register_buffer("teacher_means", torch.zeros(places, teacher_width))
        self.register_buffer("teacher_deviations", torch.ones(teacher_width))

    def forward(self, student: Tensor, teacher: Tensor) -> Tensor:
        """From [crops, places, width] each, to each crop's mean squared error. Predicting the mean gives about 1."""
        predicted = self.linear((student - self.student_mean) / self.student_deviation).float()
        wanted = (teacher - self.teacher_means) / self.teacher_deviations
        return (predicted - wanted).square().mean(dim=(1, 2))

    @torch.no_grad()
    def fit(self, sums: Moments) -> None:
        if sums.crops < 2:  # nothing varies
            return
        places, width = sums.student.shape
        rows = sums.crops * places
        student_mean = sums.student.sum(dim=0) / rows
        teacher_means = sums.teacher / sums.crops

        covariance = sums.student_by_student / rows - student_mean.outer(student_mean)
        cross = (sums.student_by_teacher - sums.student.T @ teacher_means) / rows
        teacher_variances = sums.teacher_squared / rows - teacher_means.square().mean(dim=0)
        student_deviation = covariance.diagonal().mean().clamp(min=MIN_DEVIATION**2).sqrt()
        teacher_deviations = teacher_variances.clamp(min=MIN_DEVIATION**2).sqrt()

        # The penalty counts for as many rows as the student has features.
        penalised = covariance / student_deviation**2 + torch.eye(width) * width / rows
        weight = torch.linalg.solve(penalised, cross / student_deviation / teacher_deviations)
        self.linear.weight.copy_(weight.T)
        self.linear.bias.zero_()
        self.student_mean.copy_(student_mean)
        self.student_deviation.copy_(student_deviation)
        self.teacher_means.copy_(teacher_means)
        self.teacher_deviations.copy_(teacher_deviations)
