"""How an epoch is cut into steps, and each step's learning rate. Neither depends on the number of ranks."""

import math
from dataclasses import dataclass

from uwfmil.pretrain.settings import Pretraining

MOST_FROZEN_STEPS = 200  # so that a long run's first epoch already shows where the encoder is going
Span = tuple[int, int]  # the first crop of an epoch's sequence, and the one after the last


def cut_up(start: int, end: int, size: int) -> list[Span]:
    return [(first, min(first + size, end)) for first in range(start, end, size)]


@dataclass(frozen=True)
class Schedule:
    settings: Pretraining
    images: int

    @property
    def batch(self) -> int:
        return min(self.settings.batch_size, self.images * self.settings.crops)

    @property
    def steps(self) -> int:
        """In an epoch."""
        return self.images * self.settings.crops // self.batch

    @property
    def total(self) -> int:
        return self.settings.epochs * self.steps

    @property
    def remainder(self) -> int:
        """The images at the end of each epoch's order that no whole batch reaches."""
        return self.images - math.ceil(self.steps * self.batch / self.settings.crops)

    def pass_size(self, ranks: int, group: int) -> int:
        """The crops that the ranks take at once. It is whole groups, so that no group is cut."""
        return max(1, self.settings.micro_batch * ranks // group) * group

    def passes(self, step: int, ranks: int, group: int) -> list[Span]:
        """Those whose gradients a step accumulates, as even as they can be."""
        count = math.ceil(self.batch / self.pass_size(ranks, group))
        return cut_up(step * self.batch, (step + 1) * self.batch, math.ceil(self.batch / count / group) * group)

    def max_crops(self, ranks: int, group: int) -> int:
        """That one rank can get in a pass. The ranks take the images in turn, so theirs can be uneven."""
        rounds, rest = divmod(self.passes(0, ranks, group)[0][1], self.settings.crops * ranks)
        return rounds * self.settings.crops + min(rest, self.settings.crops)

    def learning_rate(self, step: int) -> float:
        """Of the step with this number, counted from 0 over the whole run."""
        peak = self.settings.learning_rate * (self.batch / 256 if self.settings.scale_learning_rate else 1)
        warmup = self.settings.warmup_epochs * self.steps
        if step < warmup:
            return peak * min(1, (step + 1) / warmup)
        return peak * (1 + math.cos(math.pi * (step - warmup) / (self.total - warmup))) / 2

    def encoder_rate(self, step: int) -> float:
        """New heads give noise for gradients, so the encoder waits for them, and then takes as long to speed up."""
        waiting = min(int(self.settings.frozen_share * self.total), MOST_FROZEN_STEPS)
        ramp = min(1, max(0, (step + 1 - waiting) / waiting)) if waiting else 1
        return self.learning_rate(step) * self.settings.encoder_rate * ramp
