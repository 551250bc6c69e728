"""Generated bags on disk, and the means to fit a model to them."""

from pathlib import Path

import numpy as np
import torch
from support import target

from uwfmil.core.stop import Stop
from uwfmil.features.packs import PackWriter
from uwfmil.features.store import ArrayStore
from uwfmil.method import RECIPES, Method
from uwfmil.mil.examples import BagSource, CachedFeatures
from uwfmil.mil.fast_head.trainer import FastHeadTrainer
from uwfmil.mil.fitting import fit
from uwfmil.mil.model import MilModel
from uwfmil.mil.problem import Checkpointing, Part, Problem
from uwfmil.mil.trainer import Trainer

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
    bags = CachedFeatures([[key] for key in files], ArrayStore(Path("bags")), "mean")
    return bags, Problem(Method(), target(task, classes), train, val, np.arange(len(labels)), 0)


def _solver_arguments(bags, problem, stop, device, head):
    problem = problem._replace(method=Method(head={"epochs": 3, **head}))
    torch.manual_seed(0)
    model = MilModel.untrained(problem.method, problem.target, WIDTH, None, torch.device(device))
    return model, bags, problem, Checkpointing(Path("checkpoint"), 1e9, stop or Stop())


def trainer(bags, problem, stop=None, device="cpu", kind=FastHeadTrainer, **head):
    return kind(*_solver_arguments(bags, problem, stop, device, head))


def ridge_on_unseen(bags, problem):
    """The strong recipe, fitted without the validation examples and scored on them."""
    unseen = problem.val
    blind = problem._replace(val=Part(unseen.rows[:0], unseen.labels[:0]))
    model, *rest = _solver_arguments(bags, blind, None, "cpu", RECIPES["strong"]["head"])
    decision = fit(model, *rest).decision
    return decision.scored(model.predict(bags.read(unseen.rows)).outputs, unseen.labels)


def parameters(trained):
    return [parameter.detach().cpu() for parameter in trained.parameters]


class TokensInMemory(BagSource):
    def __init__(self, bags):
        super().__init__([[number] for number in range(len(bags))])
        self.bags = bags

    def _read_images(self, hashes):
        return (self.bags[number] for number in hashes)

    def _layout(self, sha256):
        raise NotImplementedError


def tuning_trainer(encoder, bags, learning_rate, stop=None, **head):
    """For (tokens, positions) pairs whose labels alternate. It validates on the bags that it trains on."""
    method = Method(head=head, encode={"pooling": "mean"}, finetune={"blocks": 1, "learning_rate": learning_rate})
    rows = np.arange(len(bags))
    problem = Problem(method, target("binary", 2), Part(rows, rows % 2), Part(rows, rows % 2), rows, 0)
    torch.manual_seed(0)
    model = MilModel.untrained(method, problem.target, bags[0][0].shape[-1], encoder, encoder.device)
    return Trainer(model, TokensInMemory(bags), problem, Checkpointing(Path("checkpoint"), 1e9, stop or Stop()))
