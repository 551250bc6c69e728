"""The training loop: early stopping on the validation set, and checkpoints that resume exactly.

It is given no test rows. Order and dropout come from the seed, the epoch and the window, so they need no saving.
"""

import math
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from uwfmil.core.arrays import Array, is_whole, read_arrays, write_arrays
from uwfmil.core.errors import WorkError
from uwfmil.core.messages import say
from uwfmil.core.stop import Stop
from uwfmil.heads.head import Head
from uwfmil.mil.bags import Bags, windows_of
from uwfmil.mil.learners import Learner, apply_head, state_of
from uwfmil.stats.decision import Decider
from uwfmil.stats.metrics import merit
from uwfmil.stats.ridge import fit_ridge
from uwfmil.targets.base import Target


class Part(NamedTuple):
    rows: Array
    labels: Array


class Problem(NamedTuple):
    target: Target
    train: Part
    val: Part
    seed: int


class Checkpointing(NamedTuple):
    path: Path
    seconds: float
    stop: Stop


@dataclass
class FitProgress:
    epoch: int = 0  # those finished
    window: int = 0
    best_epoch: int = 0
    history: list[dict[str, float]] = field(default_factory=list)


class HeldOut(NamedTuple):
    """The images that a head's decisions are taken on."""

    places: Array  # among the training images and then the validation ones
    outputs: Array
    labels: Array


class Fitted(NamedTuple):
    decision: Decider
    held_out: HeldOut
    about: dict[str, object]


class Trainer:
    def __init__(self, learner: Learner, problem: Problem, saving: Checkpointing) -> None:
        self.learner, self.problem, self.saving, self.how = learner, problem, saving, learner.head.how
        self.values = [optimiser.values for optimiser in learner.optimisers]
        self.best = [values.clone() for values in self.values]
        self.loss = torch.zeros((), device=self.values[0].device)
        self.state = [*state_of(learner.optimisers), *self.best, self.loss]
        self.progress, self.saved_at = FitProgress(), time.monotonic()

    def fit(self) -> Fitted:
        self._resume()
        progress = self.progress
        while progress.epoch < self.how.epochs and progress.epoch - progress.best_epoch < self.how.patience:
            self._train_epoch()
            self._keep_if_best(self._end_epoch())
        torch._foreach_copy_(self.values, self.best)
        decision, held_out = self._validate(self.how.calibrate)
        return Fitted(decision, held_out, {"best_epoch": progress.best_epoch, "history": progress.history})

    def fit_for(self, epochs: int) -> None:
        """With no validation set."""
        self._resume()
        while self.progress.epoch < epochs:
            self._train_epoch()
            self._end_epoch()

    def _train_epoch(self) -> None:
        (rows, labels), seed, progress = self.problem.train, self.problem.seed, self.progress
        order = np.random.default_rng([seed, progress.epoch]).permutation(len(rows))
        for picks in windows_of(order)[progress.window :]:
            rng = np.random.default_rng([seed, progress.epoch, 1 + progress.window])
            self.loss += self.learner.train(rows[picks], labels[picks], rng)
            progress.window += 1
            stopping = self.saving.stop.requested
            if stopping or time.monotonic() - self.saved_at >= self.saving.seconds:
                self._save()
            if stopping:
                self.saving.stop.check()

    def _end_epoch(self) -> float:
        progress, loss = self.progress, self.loss.item() / len(self.problem.train.rows)
        if not math.isfinite(loss):
            raise WorkError(f"The loss is not finite in epoch {progress.epoch + 1}; lower the learning rate.")
        progress.epoch, progress.window = progress.epoch + 1, 0
        self.loss.zero_()
        return loss

    def _keep_if_best(self, loss: float) -> None:
        progress, target = self.progress, self.problem.target
        decision, held_out = self._validate(calibrate=False)
        value = target.score(decision.scored(held_out.outputs, held_out.labels))[target.primary]
        progress.history.append({"epoch": progress.epoch, "train_loss": loss, "val_score": value})
        gain = value - progress.history[progress.best_epoch - 1]["val_score"]
        if not progress.best_epoch or gain * merit(target.primary) > 0:
            progress.best_epoch = progress.epoch
            torch._foreach_copy_(self.best, self.values)

    def _validate(self, calibrate: bool) -> tuple[Decider, HeldOut]:
        target, (rows, labels) = self.problem.target, self.problem.val
        outputs = apply_head(self.learner.head, self.learner.windows(rows), details=False).outputs
        decision = target.decide(outputs, labels, self.how.objective, calibrate)
        return decision, HeldOut(len(self.problem.train.rows) + np.arange(len(rows)), outputs, labels)

    def _save(self) -> None:
        arrays = {str(index): tensor.cpu().numpy() for index, tensor in enumerate(self.state)}
        write_arrays(self.saving.path, arrays, {"progress": asdict(self.progress)}, "checkpoint")
        self.saved_at = time.monotonic()

    def _resume(self) -> None:
        if not is_whole(self.saving.path, "checkpoint"):
            return
        arrays, about = read_arrays(self.saving.path, kind="checkpoint")
        for index, tensor in enumerate(self.state):
            tensor.copy_(torch.from_numpy(arrays[str(index)]))
        self.progress = FitProgress(**about["progress"])
        say(f"Resuming in epoch {self.progress.epoch + 1}.")


def solve_ridge(head: Head, bags: Bags, problem: Problem, groups: Array) -> Fitted:
    """Nothing here needs an early stop, so the validation images train too; leaving patients out stands in for them."""
    rows, labels = (np.concatenate(both) for both in zip(problem.train, problem.val, strict=True))
    goal = problem.target.goal("ridge")
    ordinal, targets = goal.loss == "squared", goal.wanted(labels)
    ridge = fit_ridge(
        lambda some: apply_head(head, bags.windows(windows_of(rows[some]))).vectors, targets, groups[rows]
    )
    # Regression on one-hot targets gives outputs near 0 and 1, far too flat to be logits.
    sharpen = 1 if ordinal else 4
    head.classifier.weight.data.copy_(torch.from_numpy(sharpen * ridge.weight))
    head.classifier.bias.data.copy_(torch.from_numpy(sharpen * ridge.bias))
    held_out = HeldOut(ridge.rows, sharpen * ridge.held_out, labels[ridge.rows])
    calibrate = problem.target.calibrates("ridge", head.how.calibrate)
    decision = problem.target.decide(held_out.outputs, held_out.labels, "ridge", calibrate)
    return Fitted(decision, held_out, {"penalty": ridge.penalty, "history": []})
