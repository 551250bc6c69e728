"""A sweep's results as the tables and figures see them."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from uwfmil.cohort.audit import Audit
from uwfmil.cohort.cohort import Cohort
from uwfmil.core.arrays import Array, read_arrays
from uwfmil.core.files import Json
from uwfmil.core.settings import Method, Report
from uwfmil.models.names import Weights
from uwfmil.stats.bootstrap import Resampler, Tested, mean_of_runs
from uwfmil.stats.metrics import PRIMARY, Scored, metrics_of


@dataclass
class Run:
    seed: int
    fold: int
    model: str
    outputs: Path
    tested: Tested
    about: Json

    def array(self, name: str) -> Array:
        return read_arrays(self.outputs, (name,))[0][name]


@dataclass
class Arm:
    """One encoder and variant on one data set: a row of the paper's tables."""

    encoder: str
    variant: str
    method: Method
    weights: Weights
    is_base: bool
    planned: int
    runs: list[Run]

    @property
    def label(self) -> str:
        return self.encoder if self.variant == "default" else f"{self.encoder} ({self.variant})"

    @property
    def has_attention(self) -> bool:
        return bool(self.runs) and self.method.head.pooling in ("attention", "gated", "transformer")


@dataclass
class Data:
    name: str
    cohort: Cohort
    audit: Audit
    facts: list[Json]
    arms: list[Arm]
    resamples: int

    @cached_property
    def labels(self) -> Array:
        return np.array([sample.label for sample in self.cohort.samples])

    @property
    def primary(self) -> str:
        return PRIMARY[self.cohort.task]

    @property
    def unit(self) -> str:
        """What the bootstrap draws."""
        return "patients" if any(sample.patient for sample in self.cohort.samples) else "images"

    @property
    def metrics(self) -> tuple[str, ...]:
        return metrics_of(self.cohort.task)

    @property
    def finished(self) -> list[Arm]:
        return [arm for arm in self.arms if arm.runs]

    @cached_property
    def resampler(self) -> Resampler:
        tested = np.unique(np.concatenate([fold["test"] for fold in self.audit.folds]))
        return Resampler(np.array(self.audit.groups), tested, self.resamples)

    @cached_property
    def _resampled(self) -> dict[int, dict[str, Array]]:
        return {id(run): self.resampler.scores(self.cohort.task, run.tested) for arm in self.arms for run in arm.runs}

    def scores(self, run: Run, metric: str) -> Array:
        """On the test set, then on each resample of it."""
        return self._resampled[id(run)][metric]

    def mean_scores(self, runs: list[Run], metric: str) -> Array:
        return mean_of_runs([self.scores(run, metric) for run in runs])

    def read_run(self, seed: int, fold: int, model: str, outputs: Path) -> Run:
        arrays, about = read_arrays(outputs, ("predicted", "probabilities"))
        rows = np.array(self.audit.folds[fold]["test"])
        scored = Scored(self.labels[rows], arrays["predicted"], arrays["probabilities"])
        return Run(seed, fold, model, outputs, Tested(rows, scored), about)


@dataclass
class Collected:
    datasets: list[Data]
    missing: list[str]
    settings: Report
    code: str
