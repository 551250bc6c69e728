"""Cuts an epoch into steps and passes, and gives each step's learning rate.

An epoch is one sequence of crops, image after image. A step updates the weights once, on `batch` crops. Its gradient
is accumulated over one or more passes, in each of which all the ranks take some crops at once.
"""

import math
from dataclasses import dataclass

from uwfmil.migrations.pretraining import SECOND_FORMAT_FROZEN_STEPS
from uwfmil.pretrain.settings import Pretraining

# DINOv2's ViT-L had this momentum for its teacher, at this batch.
REFERENCE_MOMENTUM = 0.994
REFERENCE_BATCH = 3072
TEACHER_RENEWALS = 10  # how often in a run, at the least, a teacher should catch up with its student
MIN_MOMENTUM = 0.9  # a teacher that averages fewer than ten steps is hardly steadier than its student

Span = tuple[int, int]  # the number of its first crop in the epoch, and of the one after its last


def cut_into_spans(start: int, end: int, size: int) -> list[Span]:
    return [(first, min(first + size, end)) for first in range(start, end, size)]


@dataclass(frozen=True)
class Schedule:
    """The steps of a run on so many training images. They do not depend on the number of ranks."""

    settings: Pretraining
    images: int
    second_format: bool = False  # the run's checkpoint began in that format or before, and it keeps those rules

    @property
    def batch(self) -> int:
        """The crops of one step."""
        return min(self.settings.batch_size, self.images * self.settings.crops)

    @property
    def steps(self) -> int:
        """In one epoch."""
        return self.images * self.settings.crops // self.batch

    @property
    def total_steps(self) -> int:
        return self.settings.epochs * self.steps

    @property
    def remainder(self) -> int:
        """The images at the end of each epoch's order that no whole batch reaches."""
        return self.images - math.ceil(self.steps * self.batch / self.settings.crops)

    def pass_size(self, ranks: int, group_size: int) -> int:
        """The crops that the ranks can take at once, in whole groups."""
        groups = max(1, self.settings.micro_batch * ranks // group_size)
        return groups * group_size

    def passes(self, step: int, ranks: int, group_size: int) -> list[Span]:
        """The passes of one step of an epoch, as equal as whole groups allow."""
        count = math.ceil(self.batch / self.pass_size(ranks, group_size))
        groups = math.ceil(self.batch / count / group_size)
        return cut_into_spans(step * self.batch, (step + 1) * self.batch, groups * group_size)

    def max_crops(self, ranks: int, group_size: int) -> int:
        """The most that one rank can get in a pass. The ranks take whole images in turn, so shares are uneven."""
        crops = self.settings.crops
        _, longest_pass = self.passes(0, ranks, group_size)[0]
        rounds, rest = divmod(longest_pass, crops * ranks)
        return rounds * crops + min(rest, crops)

    def learning_rate(self, step: int) -> float:
        """A linear warm-up, then a cosine down to 0. `step` counts from 0 over the whole run."""
        peak = self.settings.learning_rate
        if self.settings.scale_learning_rate:
            peak *= self.batch / 256
        warmup = self.settings.warmup_epochs * self.steps
        if step < warmup:
            return peak * min(1, (step + 1) / warmup)
        return peak * (1 + math.cos(math.pi * (step - warmup) / (self.total_steps - warmup))) / 2

    def encoder_rate(self, step: int) -> float:
        """New heads give noise for gradients, so the encoder waits for them, and then takes as long to speed up."""
        rate = self.learning_rate(step) * self.settings.encoder_rate
        frozen_steps = int(self.settings.frozen_share * self.total_steps)
        if self.second_format:
            frozen_steps = min(frozen_steps, SECOND_FORMAT_FROZEN_STEPS)
        if not frozen_steps:
            return rate
        ramp = (step + 1 - frozen_steps) / frozen_steps
        return rate * min(1, max(0, ramp))

    def is_out_of_patience(self, epoch: int, best_epoch: int) -> bool:
        """After so many epochs. A score often stalls while the rate is high, and gains as it falls.

        So only the epochs that begin after the rate has fallen to half of its peak are counted.
        """
        half_rate_epoch = math.ceil((self.settings.warmup_epochs + self.settings.epochs) / 2)
        counted_from = best_epoch if self.second_format else max(best_epoch, half_rate_epoch)
        return epoch - counted_from >= self.settings.patience

    def suitable_momentum(self) -> float:
        """For DINO's teacher. It averages over as many crops as DINOv2's did, unless the run is too short for that."""
        for_batch = REFERENCE_MOMENTUM ** (self.batch / REFERENCE_BATCH)
        # The momentum rises to 1 along a cosine, so on average a step moves the teacher by half of (1 − momentum).
        for_length = 1 - 2 * TEACHER_RENEWALS / self.total_steps
        momentum = max(MIN_MOMENTUM, min(for_batch, for_length))
        return round(momentum, 6)  # since a resumed run must get exactly the same on any machine
