"""Generated bags on disk, and a trainer for them."""

from pathlib import Path

import numpy as np
import torch
from support import target

from uwfmil.core.stop import Stop
from uwfmil.features.packs import PackWriter
from uwfmil.features.store import ArrayStore
from uwfmil.heads.head import Head
from uwfmil.heads.settings import HeadSettings
from uwfmil.mil.bags import Bags
from uwfmil.mil.fit import Checkpointing, Part, Problem, Trainer
from uwfmil.mil.learners import FrozenLearner
from uwfmil.mil.objective import Objective

WIDTH, TRAIN, VAL = 24, 140, 40


def write_bags(task, ragged=False):
    """One tile of each bag carries its class."""
    rng, classes = np.random.default_rng(0), 2 if task == "binary" else 3
    labels = rng.choice(classes, TRAIN + VAL, p=[0.7, 0.3] if classes == 2 else [0.5, 0.3, 0.2])
    files, pack = [f"{number:032}" for number in range(len(labels))], PackWriter(Path("bags"))
    for stale in Path("bags").glob("*"):
        stale.unlink()
    for key, label in zip(files, labels, strict=True):
        features = rng.normal(size=(tiles := rng.integers(1, 10) if ragged else 9, WIDTH)).astype(np.float32)
        features[rng.integers(tiles), :8] += 3 * label
        pack.add(key, {"mean": features, "places": np.c_[np.arange(tiles) % 3, np.arange(tiles) // 3]}, {})
    pack.close()
    train, val = (Part(rows, labels[rows]) for rows in (np.arange(TRAIN), TRAIN + np.arange(VAL)))
    return files, Problem(target(task, classes), train, val, 0)


def trainer(files, problem, stop=None, hold=True, device="cpu", **changes):
    how = HeadSettings(**{"epochs": 3, **changes})
    torch.manual_seed(0)
    head = Head(how, WIDTH, problem.target.goal(how.objective).outputs).to(device)
    bags = Bags(ArrayStore(Path("bags")), files, "mean", head)
    if hold:
        bags.hold(np.arange(len(files)))
    learner = FrozenLearner(head, bags, Objective(how, problem.target, problem.train.labels, torch.device(device)))
    return Trainer(learner, problem, Checkpointing(Path("checkpoint"), 1e9, stop or Stop()))


def parameters(trained):
    return [parameter.detach().cpu() for parameter in trained.learner.head.parameters()]
