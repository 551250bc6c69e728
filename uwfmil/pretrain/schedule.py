"""How an epoch is cut into steps, and each step's learning rate. Neither depends on the number of ranks."""

import math
from dataclasses import dataclass

from uwfmil.pretrain.settings import Pretraining


@dataclass(frozen=True)
class Schedule:
    how: Pretraining
    images: int

    @property
    def batch(self) -> int:
        return min(self.how.batch_size, self.images * self.how.crops)

    @property
    def steps(self) -> int:
        """In an epoch."""
        return self.images * self.how.crops // self.batch

    @property
    def remainder(self) -> int:
        """The images at the end of each epoch's order that no whole batch reaches."""
        return self.images - math.ceil(self.steps * self.batch / self.how.crops)

    def span(self, step: int, rank: int, ranks: int) -> tuple[int, int]:
        return step * self.batch + self.batch * rank // ranks, step * self.batch + self.batch * (rank + 1) // ranks

    def passes(self, ranks: int) -> int:
        """How many micro-batches each rank accumulates."""
        return math.ceil(math.ceil(self.batch / ranks) / self.how.micro_batch)

    def learning_rate(self, step: int) -> float:
        """Of the step with this number, counted from 0 over the whole run."""
        peak = self.how.learning_rate * (self.batch / 256 if self.how.scale_learning_rate else 1)
        warmup, total = self.how.warmup_epochs * self.steps, self.how.epochs * self.steps
        if step < warmup:
            return peak * min(1, (step + 1) / warmup)
        return peak * (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2
