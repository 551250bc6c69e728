"""A trainer of ours, set up as a sweep would, for the benchmarks of a training step."""

import numpy as np
import torch

from benchmarks.timing import Setup
from uwfmil.core.machine import resolve_device
from uwfmil.core.stop import Stop
from uwfmil.encoders.encoder import Encoder
from uwfmil.method import Method
from uwfmil.mil.examples import BagSource
from uwfmil.mil.fast_head.trainer import FastHeadTrainer
from uwfmil.mil.model import MilModel
from uwfmil.mil.problem import Checkpointing, Part, Problem
from uwfmil.mil.trainer import WINDOW, Trainer
from uwfmil.targets.binary import Binary

WIDTH = 768


def trainer_for(
    setup: Setup, method: Method, bags: BagSource, labels: np.ndarray, encoder: Encoder | None = None
) -> Trainer:
    rows = np.arange(len(labels))
    problem = Problem(method, Binary(["0", "1"]), Part(rows, labels), Part(rows[:0], labels[:0]), rows, seed=0)
    torch.manual_seed(0)
    model = MilModel.untrained(method, problem.target, WIDTH, encoder, resolve_device(setup.device))
    kind = FastHeadTrainer if FastHeadTrainer.suits(method) else Trainer
    return kind(model, bags, problem, Checkpointing(setup.scratch / "checkpoint", float("inf"), Stop()))


def train_in_order(trainer: Trainer, count: int) -> None:
    """A step on each of the first `count` bags, in the order that the baselines take them."""
    rows, labels = trainer.problem.train
    for start in range(0, count, WINDOW):
        window = slice(start, min(start + WINDOW, count))
        trainer.train_window(rows[window], labels[window], np.random.default_rng(0))
