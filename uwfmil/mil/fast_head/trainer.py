"""The trainer, with a faster way to take a window's steps."""

import numpy as np
import torch
from torch import Tensor

from uwfmil.core.arrays import Array
from uwfmil.method import Method
from uwfmil.mil.examples import BagSource
from uwfmil.mil.fast_head.adam import FlatAdam
from uwfmil.mil.fast_head.held import HeldBags
from uwfmil.mil.fast_head.replay import Replayer, StepInputs
from uwfmil.mil.fast_head.steps import autograd_step, fastest_step
from uwfmil.mil.model import MilModel
from uwfmil.mil.problem import Checkpointing, Problem
from uwfmil.mil.trainer import WINDOW, Trainer


class FastHeadTrainer(Trainer):
    """A Trainer for a head on frozen features. It takes the same steps, and reads and writes the same checkpoints."""

    @staticmethod
    def suits(method: Method) -> bool:
        return not method.tunes_encoder and method.head.batch_size == 1

    def __init__(self, model: MilModel, bags: BagSource, problem: Problem, checkpointing: Checkpointing) -> None:
        super().__init__(model, bags, problem, checkpointing)
        self.held = HeldBags(model, bags, np.concatenate([problem.train.rows, problem.val.rows]))
        self.step = fastest_step(model.head, self.loss, self.optimiser)
        self.replayer: Replayer | None = None
        if model.device.type == "cuda":
            checked_against = autograd_step(model.head, self.loss, self.optimiser)
            self.replayer = Replayer(self.step, checked_against, self.optimiser.buffers())

    def make_optimiser(self) -> FlatAdam:
        return FlatAdam(self.parameters, self.settings.learning_rate)

    def train_window(self, rows: Array, labels: Array, rng: np.random.Generator) -> Tensor:
        x, is_tile = self.held.batch(rows)
        kept = kept_tiles(is_tile, self.settings.dropout, rng)
        wanted, weights = self.loss_inputs(labels)
        if self.replayer:
            mask = torch.from_numpy(kept).to(x.device, non_blocking=True)
            outputs = self.replayer(StepInputs(x, mask, wanted, weights))
        else:
            steps = zip(_without_dropped_tiles(x, kept), wanted, weights, strict=True)
            outputs = torch.stack([self.step(bag, None, *loss_inputs) for bag, *loss_inputs in steps])
        return self.loss(outputs, wanted, weights).sum()

    def validation_outputs(self) -> Array:
        rows = self.problem.val.rows
        return self.model.outputs(
            self.held.batch(rows[start : start + WINDOW]) for start in range(0, len(rows), WINDOW)
        )


def kept_tiles(is_tile: Array, dropout: float, rng: np.random.Generator) -> Array:
    """`drop_tiles` for a whole window [bags, tiles]. Padding gets no draw, so the random numbers are the same."""
    draws = np.full(is_tile.shape, -1.0)
    draws[is_tile] = rng.random(np.count_nonzero(is_tile))
    return draws >= np.minimum(dropout, draws.max(axis=1, keepdims=True))


def _without_dropped_tiles(x: Tensor, kept: Array) -> tuple[Tensor, ...]:
    """Each bag's kept tiles. On a CPU, taking the others out saves their share of the arithmetic."""
    index = torch.from_numpy(np.flatnonzero(kept))
    tiles = x.flatten(0, 1).index_select(0, index)  # [kept tiles of all the bags, features]
    return tiles.split(kept.sum(axis=1).tolist())
