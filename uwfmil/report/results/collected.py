"""A sweep's results as the tables and figures see them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from uwfmil.cohort.audit import Audit
from uwfmil.cohort.cohort import Cohort
from uwfmil.cohort.subsets import fitted_rows
from uwfmil.core.arrays import Array, read_arrays
from uwfmil.core.files import Json
from uwfmil.core.messages import share_text
from uwfmil.encoders.weights import Weights
from uwfmil.method import Method
from uwfmil.migrations.run_outputs import has_array, has_held_out
from uwfmil.report.settings import Clinical, Report
from uwfmil.stats.bootstrap import Resampler, Tested, mean_of_runs
from uwfmil.stats.metrics import Scored


@dataclass
class RunResult:
    seed: int
    fold: int
    model: str
    outputs: Path
    tested: Tested
    held_out: Tested | None  # the images that its decisions were taken on; the first release kept none
    about: Json
    chosen: str = ""  # the variant that it is of, where it was selected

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
    fraction: float = 1.0
    is_candidate: bool = False  # one of a grid's, whose test score must choose nothing
    is_selected: bool = False
    repeats: list[RunResult] = field(default_factory=list)  # of seeds that gave the same as another

    @property
    def label(self) -> str:
        parts = [] if self.variant == "default" else [self.variant]
        parts += [f"{share_text(self.fraction)} of labels"] if self.fraction < 1 else []
        return f"{self.encoder} ({', '.join(parts)})" if parts else self.encoder

    @property
    def keys(self) -> Json:
        return {"encoder": self.encoder, "variant": self.variant, "label_fraction": self.fraction}

    @property
    def every_run(self) -> list[RunResult]:
        return sorted([*self.runs, *self.repeats], key=lambda run: (run.seed, run.fold))

    @property
    def by_seed(self) -> list[list[RunResult]]:
        return [[run for run in self.runs if run.seed == seed] for seed in sorted({run.seed for run in self.runs})]

    @cached_property
    def shows(self) -> str:
        """What its heatmaps are of, if it has any."""
        kind = "" if self.is_selected else self.method.head.pool.shows
        return kind if self.runs and all(has_array(run.outputs, kind) for run in self.runs) else ""

    @property
    def has_attention(self) -> bool:
        return self.shows == "attention"


@dataclass(eq=False)
class TargetResults:
    """One target of one data set."""

    dataset: str
    target_name: str  # empty where the data set has no other
    cohort: Cohort
    shared_audit: Audit  # of all the data set's targets
    facts: list[Json]
    every_arm: list[ArmResults]
    resamples: int
    clinical: Clinical = field(default_factory=Clinical)
    _resampled: dict[int, dict[str, Array]] = field(default_factory=dict)

    @property
    def fractions(self) -> list[float]:
        return sorted({arm.fraction for arm in self.every_arm})

    @property
    def arms(self) -> list[ArmResults]:
        """Those with the most labels. The others are for the learning curve."""
        most = max(self.fractions, default=1)
        return [arm for arm in self.every_arm if arm.fraction == most]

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
        unlabelled = {example.name for example in self.cohort.examples if example.label is None}
        return [*self.cohort.left_out, *(pair for pair in self.audit.rejected if pair[0] not in unlabelled)]

    def labels(self, rows: Iterable[int]) -> Array:
        return np.array(self.cohort.labels(rows))

    @cached_property
    def groups(self) -> tuple[list[str], Array]:
        """The names of the target's groups, and each image's; -1 where it has no label."""
        names, found = self.cohort.target.groups(self.cohort.labels(self.audit.usable))
        groups = np.full(len(self.cohort.examples), -1)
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
        """Among the tested: where one cohort trains and another tests, either can lack them."""
        return any(self.cohort.examples[row].patient for fold in self.audit.folds for row in fold["test"])

    @property
    def leaving_out(self) -> str:
        """How ridge regression is validated."""
        is_known = any(self.cohort.examples[row].patient for row in self.audit.folds[0]["train"])
        return f"leaving out one {'patient' if is_known else 'image'} at a time"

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

    @property
    def contenders(self) -> list[ArmResults]:
        """Those that may be ranked by their test scores."""
        return [arm for arm in self.finished if not arm.is_candidate]

    @cached_property
    def resampler(self) -> Resampler:
        tested = np.unique(np.concatenate([fold["test"] for fold in self.audit.folds]))
        return Resampler(np.array(self.audit.groups), tested, self.resamples)

    def resampled(self, tested: Tested) -> dict[str, Array]:
        return self.resampler.scores(self.cohort.target.scores, tested)

    def scores(self, run: RunResult, metric: str) -> Array:
        """On the test set, then on each resample of it."""
        if id(run.tested) not in self._resampled:
            self._resampled[id(run.tested)] = self.resampled(run.tested)
        return self._resampled[id(run.tested)][metric]

    def validation_score(self, run: RunResult) -> float:
        if run.held_out:
            return self.cohort.target.score(run.held_out.scored)[self.primary]
        history = run.about["history"]
        return float(history[run.about["best_epoch"] - 1]["val_score"]) if history else np.nan

    def mean_scores(self, runs: list[RunResult], metric: str) -> Array:
        return mean_of_runs([self.scores(run, metric) for run in runs])

    def fitted_rows(self, seed: int, fold: int, fraction: float) -> tuple[list[int], list[int]]:
        return fitted_rows(self.cohort, self.audit, fold, seed, fraction)

    def read_run(self, seed: int, fold: int, fraction: float, model: str, outputs: Path) -> RunResult:
        def tested(rows: Array, prefix: str) -> Tested:
            arrays = read_arrays(outputs, (f"{prefix}predicted", f"{prefix}probabilities"))[0]
            return Tested(
                rows, Scored(self.labels(rows), arrays[f"{prefix}predicted"], arrays[f"{prefix}probabilities"])
            )

        held_out = None
        if has_held_out(outputs):
            places = read_arrays(outputs, ("held_places",))[0]["held_places"]
            held_out = tested(np.concatenate(self.fitted_rows(seed, fold, fraction))[places], "held_")
        test = tested(np.array(self.audit.folds[fold]["test"]), "")
        return RunResult(seed, fold, model, outputs, test, held_out, read_arrays(outputs, ())[1])


@dataclass
class SweepResults:
    datasets: list[TargetResults]
    missing: list[str]
    settings: Report
    code: str
    gpu_hours: dict[str, float]  # by stage
