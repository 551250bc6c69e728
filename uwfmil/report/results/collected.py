"""A sweep's results in memory: runs make an arm, arms make a target's results, and those make the sweep's."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from uwfmil.cohort.audit import Audit
from uwfmil.cohort.cohort import Cohort, UsableImage
from uwfmil.cohort.covariates.variants import ALONE, NO_ENCODER, is_joint
from uwfmil.cohort.subsets import fitted_rows
from uwfmil.core.arrays import Array, read_arrays
from uwfmil.core.files import Json
from uwfmil.core.messages import share_text
from uwfmil.encoders.weights import Weights
from uwfmil.imaging.evidence import EvidenceMap
from uwfmil.method import Method
from uwfmil.migrations.run_outputs import has_arrays, logged_validation_score, upgraded_description
from uwfmil.report.settings import Clinical, Report
from uwfmil.stats.bootstrap import Resampler, Tested, mean_of_runs, pooled
from uwfmil.stats.metrics import Scored
from uwfmil.stats.screening import Answers


@dataclass
class RunResult:
    """What one head, of one seed and fold, predicted."""

    seed: int
    fold: int
    model: str  # its file, from the sweep's folder. The covariates alone have none
    outputs: Path  # the file that these predictions were read from, which also has its tiles' values
    tested: Tested
    held_out: Tested | None  # the examples that its decisions were taken on, if their predictions were kept
    about: Json  # its history, decision rule, weights and versions
    chosen: str = ""  # in an arm of selected runs: the variant that it came from
    answers: Mapping[str, Answers] | None = None  # by question, from a model that has thresholds of its own

    def array(self, name: str) -> Array:
        arrays, _ = read_arrays(self.outputs, (name,))
        return arrays[name]


@dataclass
class ArmResults:
    """The runs of one encoder and variant on one target: a row of the paper's tables."""

    encoder: str
    variant: str
    method: Method
    weights: Weights
    is_base: bool  # it has the study's own settings, not a variant's
    planned: int  # how many runs it should have
    runs: list[RunResult]
    fraction: float = 1.0  # of the labels that it trained on
    is_candidate: bool = False  # one of a grid's variants, whose test score must choose nothing
    is_selected: bool = False  # made of the candidates' runs that were best on validation
    repeats: list[RunResult] = field(default_factory=list)  # the runs of seeds that gave the same as another

    @property
    def uses_images(self) -> bool:
        """False for the covariates alone, whose `method` and `weights` mean nothing."""
        return (self.encoder, self.variant) != (NO_ENCODER, ALONE)

    @property
    def is_joint(self) -> bool:
        """Whether it adds the covariates to the heads of another arm."""
        return is_joint(self.variant)

    @property
    def label(self) -> str:
        name = self.encoder if self.uses_images else "covariates alone"
        details = []
        if self.variant != "default" and self.uses_images:
            details.append(self.variant)
        if self.fraction < 1:
            details.append(f"{share_text(self.fraction)} of labels")
        if not details:
            return name
        return f"{name} ({', '.join(details)})"

    @property
    def keys(self) -> Json:
        """The columns that name it in a table."""
        return {"encoder": self.encoder, "variant": self.variant, "label_fraction": self.fraction}

    @property
    def every_run(self) -> list[RunResult]:
        """With the repeats."""
        return sorted([*self.runs, *self.repeats], key=lambda run: (run.seed, run.fold))

    @property
    def by_seed(self) -> list[list[RunResult]]:
        seeds = sorted({run.seed for run in self.runs})
        return [[run for run in self.runs if run.seed == seed] for seed in seeds]

    @property
    def tested_by_seed(self) -> list[Tested]:
        """Each seed's test folds as one set, in which an example appears once."""
        return [pooled([run.tested for run in runs]) for runs in self.by_seed]

    @cached_property
    def shows(self) -> str:
        """What its runs kept of each tile: "attention", "evidence", or nothing."""
        kind = self.method.head.pool.shows
        if self.is_selected or not self.runs:
            return ""
        if not all(has_arrays(run.outputs, [kind]) for run in self.runs):
            return ""
        return kind


# From a run, an example's images and its probabilities, to a map of each image. It may raise NotMapped.
MapSource = Callable[[ArmResults, RunResult, Sequence[UsableImage], Array], list[EvidenceMap]]


@dataclass(eq=False)
class TargetResults:
    """Every arm's results on one target of one data set, with its cohort and folds."""

    dataset: str
    target_name: str  # empty where the data set has no other
    cohort: Cohort
    shared_audit: Audit  # of all the data set's targets
    facts: list[Json]  # what was measured of each of the cohort's images
    every_arm: list[ArmResults]
    resamples: int
    clinical: Clinical = field(default_factory=Clinical)
    map_source: MapSource | None = None
    _run_scores: dict[int, dict[str, Array]] = field(default_factory=dict)  # by the id of a run's `tested`

    @property
    def name(self) -> str:
        if self.target_name:
            return f"{self.dataset}, {self.target_name}"
        return self.dataset

    @property
    def keys(self) -> Json:
        """The columns that name it in a table."""
        return {"dataset": self.dataset, "target": self.target_name}

    # Its arms

    @property
    def fractions(self) -> list[float]:
        return sorted({arm.fraction for arm in self.every_arm})

    @property
    def arms(self) -> list[ArmResults]:
        """Those with the largest share of the labels. The others are for the learning curve."""
        largest = max(self.fractions, default=1)
        return [arm for arm in self.every_arm if arm.fraction == largest]

    @property
    def finished(self) -> list[ArmResults]:
        """Those of `arms` that have a run."""
        return [arm for arm in self.arms if arm.runs]

    @property
    def contenders(self) -> list[ArmResults]:
        """Those that may be ranked by their test scores."""
        return [arm for arm in self.finished if not arm.is_candidate]

    # Its examples

    @cached_property
    def audit(self) -> Audit:
        return self.shared_audit.of(self.cohort)

    @cached_property
    def images(self) -> list[list[UsableImage]]:
        """For each example, those that its bag was made of."""
        return self.cohort.usable_images(self.facts)

    @property
    def left_out(self) -> list[tuple[str, str]]:
        """Names and reasons. Each image is there once, though it can both lack a label and be unreadable."""
        unlabelled = {
            image.name for example in self.cohort.examples if example.label is None for image in example.images
        }
        rejected = [(name, reason) for name, reason in self.audit.rejected if name not in unlabelled]
        return [*self.cohort.left_out, *rejected]

    def labels(self, rows: Iterable[int]) -> Array:
        return np.array(self.cohort.labels(rows))

    @cached_property
    def groups(self) -> tuple[list[str], Array]:
        """The names of the target's classes or ranges, and each example's number among them; -1 if it is not used."""
        names, numbers = self.cohort.target.groups(self.cohort.labels(self.audit.usable))
        groups = np.full(len(self.cohort.examples), -1)
        groups[self.audit.usable] = numbers
        return names, groups

    def fitted_rows(self, seed: int, fold: int, fraction: float) -> tuple[list[int], list[int]]:
        """A run's training and validation examples."""
        return fitted_rows(self.cohort, self.audit, fold, seed, fraction)

    @cached_property
    def has_patients(self) -> bool:
        """Among the tested examples: where one cohort trains and another tests, either can lack patient ids."""
        return any(self.cohort.examples[row].patient for fold in self.audit.folds for row in fold["test"])

    @property
    def unit(self) -> str:
        """What the bootstrap draws."""
        return "patients" if self.has_patients else "images"

    @property
    def leaving_out(self) -> str:
        """The phrase for leave-one-out validation on the training examples."""
        if any(self.cohort.examples[row].patient for row in self.audit.folds[0]["train"]):
            return "leaving out one patient at a time"
        return "leaving out one image at a time"

    # Its scores

    @property
    def metrics(self) -> tuple[str, ...]:
        return self.cohort.target.metrics

    @property
    def primary(self) -> str:
        return self.cohort.target.primary

    def direction(self, metric: str) -> int:
        """The sign that makes a better score a higher one."""
        return 1 if self.cohort.target.higher_is_better(metric) else -1

    @cached_property
    def resampler(self) -> Resampler:
        tested = np.unique(np.concatenate([fold["test"] for fold in self.audit.folds]))
        return Resampler(np.array(self.audit.groups), tested, self.resamples)

    def resampled(self, tested: Tested) -> dict[str, Array]:
        """Each metric on those examples, and then on each resample of them."""
        return self.resampler.scores(self.cohort.target.scores, tested)

    def scores(self, run: RunResult, metric: str) -> Array:
        """On the run's test set, and then on each resample of it."""
        key = id(run.tested)
        if key not in self._run_scores:
            self._run_scores[key] = self.resampled(run.tested)
        return self._run_scores[key][metric]

    def mean_scores(self, runs: list[RunResult], metric: str) -> Array:
        return mean_of_runs([self.scores(run, metric) for run in runs])

    def validation_score(self, run: RunResult) -> float:
        if run.held_out is None:
            return logged_validation_score(run.about)
        return self.cohort.target.score(run.held_out.scored)[self.primary]

    @cached_property
    def baselines(self) -> list[Tested]:
        """For each fold, what could be said of its test examples without looking. Empty if the target has no such."""
        found = []
        for fold in self.audit.folds:
            scored = self.cohort.target.baseline(self.labels(fold["train"] + fold["val"]), self.labels(fold["test"]))
            if scored:
                found.append(Tested(np.array(fold["test"]), scored))
        return found

    def read_run(self, seed: int, fold: int, fraction: float, model: str, outputs: Path) -> RunResult:
        """From the outputs file that a head's step wrote."""
        arrays, about = read_arrays(outputs, ("predicted", "probabilities"))
        rows = np.array(self.audit.folds[fold]["test"])
        tested = Tested(rows, Scored(self.labels(rows), arrays["predicted"], arrays["probabilities"]))

        held_out = None
        if has_arrays(outputs, ["held_probabilities"]):
            arrays, _ = read_arrays(outputs, ("held_places", "held_predicted", "held_probabilities"))
            # `held_places` indexes the training examples followed by the validation ones.
            rows = np.concatenate(self.fitted_rows(seed, fold, fraction))[arrays["held_places"]]
            held_out = Tested(rows, Scored(self.labels(rows), arrays["held_predicted"], arrays["held_probabilities"]))
        return RunResult(seed, fold, model, outputs, tested, held_out, upgraded_description(about))


@dataclass
class SweepResults:
    """All that a sweep's tables and report are made from."""

    datasets: list[TargetResults]
    missing: list[str]  # the names of the runs that have not finished
    settings: Report
    code: str  # the version of uwfmil
    gpu_hours: dict[str, float]  # by stage
