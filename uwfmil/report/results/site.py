"""What one model made of another site's images, in the form of a sweep's results, so that the same code scores it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from uwfmil.cohort.audit import Audit
from uwfmil.cohort.cohort import Cohort
from uwfmil.cohort.example import Example, ImageFile
from uwfmil.cohort.settings import Dataset
from uwfmil.core.arrays import Array
from uwfmil.core.files import Json
from uwfmil.imaging.reasons import Reason
from uwfmil.imaging.repeats import components, equal_pairs
from uwfmil.imaging.settings import Images
from uwfmil.mil.saved.model_file import ModelCard
from uwfmil.mil.saved.promise import Promise
from uwfmil.report.results.collected import ArmResults, RunResult, TargetResults
from uwfmil.report.results.promises import Judged, judged_figures
from uwfmil.report.settings import Clinical, Report
from uwfmil.stats.bootstrap import MIN_GROUPS, Estimate, Tested
from uwfmil.stats.metrics import Scored
from uwfmil.stats.proportions import proportion
from uwfmil.stats.screening import Answers
from uwfmil.targets.base import Label


class KeptPrediction(NamedTuple):
    """What is kept of one example's prediction."""

    predicted: Label
    probabilities: Array  # [classes]
    outputs: Array  # [outputs]: what the decision rule read
    is_seen: bool  # the model was fitted to one of its images
    images: list[ImageFile]  # the usable ones
    facts: list[Json]  # for each of those: its hashes, and whether text is burned into it

    @property
    def is_shareable(self) -> bool:
        return not any(facts.get("burned_in") for facts in self.facts)


@dataclass
class Site:
    """The examples that `predict` was given, and what became of them. A row is an index into `examples`."""

    card: ModelCard
    spec: Dataset
    examples: Sequence[Example]
    graded: Mapping[int, KeptPrediction]  # by row, for those that have a usable image
    rejected: Mapping[int, Reason]  # by row, for the others
    distance: float | None  # of the new images as a whole from the training images. None where it cannot be measured
    clinical: Clinical  # the question that is asked, and the bins of subgroups. The thresholds are the model's own
    report: Report
    images: Images

    @property
    def noun(self) -> str:
        """What an example is."""
        return self.card.unit

    @cached_property
    def new_rows(self) -> list[int]:
        """Those that were graded, and that the model was not fitted to."""
        return [row for row in sorted(self.graded) if not self.graded[row].is_seen]

    @cached_property
    def scored_rows(self) -> list[int]:
        """Scores on images that the model trained on flatter it, so they are never mixed with those on new images."""
        return self.labelled(self.new_rows) or self.labelled(sorted(self.graded))

    def labelled(self, rows: Sequence[int]) -> list[int]:
        return [row for row in rows if self.examples[row].label is not None]

    @property
    def is_scored_on_seen(self) -> bool:
        return bool(self.scored_rows) and not self.labelled(self.new_rows)

    @property
    def promise(self) -> Promise:
        """It is empty for a model that has no card, and for a question that its threshold was not set for."""
        promise = self.card.promise or Promise()
        if self.card.referable and not self._asks_own_question:
            return promise.model_copy(update={"aim": None})
        return promise

    @property
    def _asks_own_question(self) -> bool:
        return self.card.target.parse(self.clinical.referable or "") == self.card.target.parse(
            self.card.referable or ""
        )

    @cached_property
    def scored(self) -> Scored:
        """Of `scored_rows`, as are the next two. There must be some."""
        return self._scored(self.scored_rows, [self.examples[row].label for row in self.scored_rows])

    @cached_property
    def answers(self) -> dict[str, Answers]:
        return self._answers(self.scored)

    @cached_property
    def results(self) -> TargetResults:
        """A sweep of one run, which tested every example of its cohort."""
        card = self.card
        rows = self.scored_rows
        everyone = list(range(len(rows)))
        horizon = card.labels.horizon if card.labels else None
        examples = [self.examples[row]._replace(images=tuple(self.graded[row].images)) for row in rows]
        cohort = Cohort(self.spec, card.classes, card.task, examples, horizon=horizon)
        fold = {"train": [], "val": [], "test": everyone}
        audit = Audit(usable=everyone, groups=self.patients(rows).tolist(), folds=[fold])
        run = RunResult(
            seed=0,
            fold=0,
            model="",
            outputs=Path(),
            tested=Tested(np.array(everyone), self.scored),
            held_out=None,
            about={"history": [], "decision": card.decision},
            answers=self.answers,
        )
        arm = ArmResults(card.encoder.name, "default", card.method, card.encoder, is_base=True, planned=1, runs=[run])
        facts = [facts for row in rows for facts in self.graded[row].facts]
        return TargetResults("site", "", cohort, audit, facts, [arm], self.report.resamples, self.clinical)

    @cached_property
    def figures(self) -> list[Judged]:
        """Empty where nothing has a label. A fit to the training images is held to no promise."""
        if not self.scored_rows:
            return []
        return judged_figures(self.results, Promise() if self.is_scored_on_seen else self.promise)

    @cached_property
    def referral_rates(self) -> dict[str, Estimate]:
        """By question: the share of the new examples for which the answer is yes. It needs no label."""
        if len(self.new_rows) < MIN_GROUPS:
            return {}
        # The truth has no part in an answer.
        scored = self._scored(self.new_rows, [self.graded[row].predicted for row in self.new_rows])
        patients = self.patients(self.new_rows)
        return {question: proportion(own.predicted, patients) for question, own in self._answers(scored).items()}

    def patients(self, rows: Sequence[int]) -> Array:
        """A number for each of `rows`. Those of one patient share it, and so do copies of one image."""
        names = [self.examples[row].patient.casefold() for row in rows]
        pictures = [self.pictures(row) for row in rows]
        return np.array(components(len(rows), equal_pairs(names) + equal_pairs(pictures)), dtype=int)

    def pictures(self, row: int) -> str:
        """The same for examples that have the same pixels."""
        return " ".join(facts["digest"] for facts in self.graded[row].facts)

    def _scored(self, rows: Sequence[int], labels: Sequence[Label]) -> Scored:
        predicted = [self.graded[row].predicted for row in rows]
        probabilities = [self.graded[row].probabilities for row in rows]
        return Scored(np.array(labels), np.array(predicted), np.array(probabilities))

    def _answers(self, scored: Scored) -> dict[str, Answers]:
        """By question, at the model's own thresholds."""
        if self._asks_own_question:
            return self.card.answers(scored)
        return self.card.target.questions(scored, self.clinical.referable)
