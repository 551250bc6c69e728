"""A sweep's results as the tables and figures see them."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from uwfmil.cohort.audit import Audit
from uwfmil.cohort.cohort import Cohort
from uwfmil.core.arrays import Array, read_arrays
from uwfmil.core.files import Json
from uwfmil.encoders.weights import Weights
from uwfmil.method import Method
from uwfmil.report.settings import Report
from uwfmil.stats.bootstrap import Resampler, Tested, mean_of_runs
from uwfmil.stats.metrics import Scored


@dataclass
class RunResult:
    seed: int
    fold: int
    model: str
    outputs: Path
    tested: Tested
    about: Json

    def array(self, name: str) -> Array:
        return read_arrays(self.outputs, (name,))[0][name]


@dataclass
class ArmResults:
    """One encoder and variant on one data set: a row of the paper's tables."""

    encoder: str
    variant: str
    method: Method
    weights: Weights
    is_base: bool
    planned: int
    runs: list[RunResult]

    @property
    def label(self) -> str:
        return self.encoder if self.variant == "default" else f"{self.encoder} ({self.variant})"

    @property
    def has_attention(self) -> bool:
        return bool(self.runs) and self.method.head.pool.has_attention


@dataclass
class Data:
    """One target of one data set."""

    dataset: str
    target_name: str  # empty where the data set has no other
    cohort: Cohort
    shared_audit: Audit  # of all the data set's targets
    facts: list[Json]
    arms: list[ArmResults]
    resamples: int

    @property
    def name(self) -> str:
        return f"{self.dataset}, {self.target_name}" if self.target_name else self.dataset

    @property
    def keys(self) -> Json:
        return {"dataset": self.dataset, "target": self.target_name}

    @cached_property
    def audit(self) -> Audit:
        return self.shared_audit.of(self.cohort)

    @property
    def left_out(self) -> list[tuple[str, str]]:
        """Each image once, though it can both lack a label and be unreadable."""
        unlabelled = {sample.name for sample in self.cohort.samples if sample.label is None}
        return [*self.cohort.left_out, *(pair for pair in self.audit.rejected if pair[0] not in unlabelled)]

    def labels(self, rows: Iterable[int]) -> Array:
        return np.array(self.cohort.labels(rows))

    @cached_property
    def groups(self) -> tuple[list[str], Array]:
        """The names of the target's groups, and each image's; -1 where it has no label."""
        names, found = self.cohort.target.groups(self.cohort.labels(self.audit.usable))
        groups = np.full(len(self.cohort.samples), -1)
        groups[self.audit.usable] = found
        return names, groups

    @cached_property
    def baselines(self) -> list[Tested]:
        """For each fold, what the target says of its test images without looking, where it has such a thing."""
        found = []
        for fold in self.audit.folds:
            scored = self.cohort.target.baseline(self.labels(fold["train"] + fold["val"]), self.labels(fold["test"]))
            found += [Tested(np.array(fold["test"]), scored)] if scored else []
        return found

    @property
    def primary(self) -> str:
        return self.cohort.target.primary

    @cached_property
    def has_patients(self) -> bool:
        return any(sample.patient for sample in self.cohort.samples)

    @property
    def unit(self) -> str:
        """What the bootstrap draws."""
        return "patients" if self.has_patients else "images"

    @property
    def metrics(self) -> tuple[str, ...]:
        return self.cohort.target.metrics

    @property
    def finished(self) -> list[ArmResults]:
        return [arm for arm in self.arms if arm.runs]

    @cached_property
    def resampler(self) -> Resampler:
        tested = np.unique(np.concatenate([fold["test"] for fold in self.audit.folds]))
        return Resampler(np.array(self.audit.groups), tested, self.resamples)

    @cached_property
    def _resampled(self) -> dict[int, dict[str, Array]]:
        return {id(run): self.resampled(run.tested) for arm in self.arms for run in arm.runs}

    def resampled(self, tested: Tested) -> dict[str, Array]:
        return self.resampler.scores(self.cohort.target.scores, tested)

    def scores(self, run: RunResult, metric: str) -> Array:
        """On the test set, then on each resample of it."""
        return self._resampled[id(run)][metric]

    def mean_scores(self, runs: list[RunResult], metric: str) -> Array:
        return mean_of_runs([self.scores(run, metric) for run in runs])

    def read_run(self, seed: int, fold: int, model: str, outputs: Path) -> RunResult:
        arrays, about = read_arrays(outputs, ("predicted", "probabilities"))
        rows = np.array(self.audit.folds[fold]["test"])
        scored = Scored(self.labels(rows), arrays["predicted"], arrays["probabilities"])
        return RunResult(seed, fold, model, outputs, Tested(rows, scored), about)


@dataclass
class Collected:
    datasets: list[Data]
    missing: list[str]
    settings: Report
    code: str
