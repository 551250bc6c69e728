"""A run, and the two ways in which its head gets its features: from the cache, or through blocks that train too."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uwfmil.core.arrays import Array
from uwfmil.core.files import Json
from uwfmil.core.iterables import map_ahead
from uwfmil.core.tensors import to_arrays
from uwfmil.encoders.encoder import Encoder
from uwfmil.encoders.weights import Weights
from uwfmil.features.encode import encode_prepared, read_bag, stored_kind
from uwfmil.features.node_copy import with_node_copy
from uwfmil.features.store import ArrayStore
from uwfmil.heads.head import Head
from uwfmil.method import Method
from uwfmil.mil.bags import Bags, Window, windows_of
from uwfmil.mil.fit import Checkpointing, Fitted, Problem, Trainer, solve_ridge
from uwfmil.mil.learners import FrozenLearner, Learner, TuningLearner, apply_head
from uwfmil.mil.objective import Objective
from uwfmil.mil.saved.label_source import LabelSource
from uwfmil.mil.saved.model_file import ModelCard
from uwfmil.mil.saved.out_of_distribution import MAX_IMAGES, fit_ood_detector, mean_features


@dataclass(frozen=True)
class Run:
    method: Method
    problem: Problem
    columns: list[str]  # of the table, where --target named them
    labels: LabelSource
    test_rows: Array  # with no labels: nothing here can learn from them
    groups: Array
    facts: Sequence[Json]  # of every image of the data set
    weights: Weights
    precision: str
    prepared: ArrayStore
    features: ArrayStore | None  # None where fine-tuning recomputes the frozen blocks
    encoder: Callable[[], Encoder]
    device: torch.device

    def hashes(self, rows: Iterable[int]) -> list[str]:
        return [self.facts[row]["sha256"] for row in rows]

    @property
    def seen(self) -> Array:
        return np.concatenate([self.problem.train.rows, self.problem.val.rows])

    def card(self, decision: Any) -> ModelCard:
        target = self.problem.target
        return ModelCard(
            method=self.method,
            classes=target.classes,
            task=target.task,
            labels=self.labels,
            decision=asdict(decision),
            encoder=self.weights,
            precision=self.precision,
        )


@contextmanager
def denormals_flushed() -> Iterator[None]:
    """A head that fits its training set has gradients so small that a CPU handles them many times slower."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


class Training(ABC):
    def __init__(self, run: Run) -> None:
        how, problem, self.run = run.method.head, run.problem, run
        width = next(self.bags(problem.train.rows[:1]))[0].shape[-1]
        torch.manual_seed(problem.seed)
        self.head = Head(how, width, problem.target.goal(how.objective).outputs).to(run.device)
        self.objective = Objective(how, problem.target, problem.train.labels, run.device)

    @abstractmethod
    def bags(self, rows: Array) -> Iterator[tuple[Tensor, Array]]:
        """What the frozen part of the encoder gives for each, and its tiles' places."""

    @abstractmethod
    def learner(self) -> Learner: ...

    @abstractmethod
    def windows(self, rows: Array) -> Iterable[Window]: ...

    def fit(self, saving: Checkpointing) -> Fitted:
        with denormals_flushed():
            return Trainer(self.learner(), self.run.problem, saving).fit()

    def fit_for(self, epochs: int, saving: Checkpointing) -> None:
        with denormals_flushed():
            Trainer(self.learner(), self.run.problem, saving).fit_for(epochs)

    def arrays(self) -> dict[str, Array]:
        """All that a model's file holds of it, once it is fitted."""
        rows = np.sort(np.random.default_rng(0).permutation(self.run.seen)[:MAX_IMAGES])
        summaries = torch.stack([mean_features(bag) for bag, _ in self.bags(rows)])
        detector = fit_ood_detector(summaries, self.run.groups[rows])
        arrays = to_arrays(self.head.state_dict(), "head.") | (detector.arrays() if detector else {})
        if self.head.how.pool.shows == "evidence":
            arrays["usual"] = apply_head(self.head, self.windows(rows)).vectors.mean(axis=0)
        return arrays


class FrozenTraining(Training):
    def __init__(self, run: Run) -> None:
        assert run.features is not None
        self.store, self.hashes = run.features, run.hashes(range(len(run.facts)))
        self.kind = stored_kind(self.store, self.hashes[run.problem.train.rows[0]], run.method.encode, run.weights)
        super().__init__(run)
        self.held = Bags(self.store, self.hashes, self.kind, self.head)
        if self.head.how.standardise:
            self.held.standardise_on(run.problem.train.rows)

    def bags(self, rows: Array) -> Iterator[tuple[Tensor, Array]]:
        return (read_bag(self.store, self.hashes[row], self.kind) for row in rows)

    def learner(self) -> Learner:
        self.held.hold(self.run.seen)
        return FrozenLearner(self.head, self.held, self.objective)

    def windows(self, rows: Array) -> Iterable[Window]:
        return self.held.windows(windows_of(rows))

    def fit(self, saving: Checkpointing) -> Fitted:
        if not self.head.how.is_ridge:
            return super().fit(saving)
        with denormals_flushed():
            return solve_ridge(self.head, self.held, self.run.problem, self.run.groups)


class TunedTraining(Training):
    def __init__(self, run: Run) -> None:
        self.encoder = run.encoder()
        tail = self.encoder.tail(run.method.encode.pooling)
        store = run.features
        self.read = with_node_copy(partial(read_bag, store, kind="tokens"), store.folder) if store else None
        super().__init__(run)
        self.tuning = TuningLearner(self.head, tail, self.bags, self.objective, run.method.finetune.learning_rate)

    def bags(self, rows: Array) -> Iterator[tuple[Tensor, Array]]:
        run = self.run
        if self.read:
            return map_ahead(self.read, run.hashes(rows), 2)
        bags = encode_prepared(self.encoder, run.prepared, run.hashes(rows), run.method.tiles)
        return ((features["tokens"], layout.positions) for features, layout in bags)

    def learner(self) -> Learner:
        return self.tuning

    def windows(self, rows: Array) -> Iterable[Window]:
        return self.tuning.windows(rows)

    def arrays(self) -> dict[str, Array]:
        return super().arrays() | to_arrays(self.tuning.tail.blocks.state_dict(), "blocks.")


def training_of(run: Run) -> Training:
    return TunedTraining(run) if run.method.finetune.blocks else FrozenTraining(run)
