"""Fits the final model, once every fold's head has been tested."""

import math
import shutil
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING

import numpy as np

from uwfmil.cluster.ledger import Ledger
from uwfmil.cluster.step import Context, Needs, Outcome, Step
from uwfmil.core.errors import WorkError
from uwfmil.core.keys import hash_file, key_of
from uwfmil.core.machine import cores
from uwfmil.core.messages import counted
from uwfmil.core.version import REVISIONS
from uwfmil.report.results.collected import TargetResults
from uwfmil.report.results.operating import aim_of
from uwfmil.report.tables.csv_files import write_results
from uwfmil.stats.screening import threshold_for
from uwfmil.workflows.sweep.folder import SweepFolder
from uwfmil.workflows.sweep.steps.head import HeadStep
from uwfmil.workflows.sweep.steps.merge import MergeStep, PlannedSweep, require_current

if TYPE_CHECKING:
    from uwfmil.mil.final import Final, OutOfFold
    from uwfmil.mil.saved.model_file import ModelCard
    from uwfmil.mil.training import Run


class TrainStep(Step):
    stage = "train"
    default_needs = Needs("process", minutes=180, memory_gb=12)

    head: HeadStep  # any fold's: the final head is made as it was
    merge: MergeStep
    model: str  # the file's name. It goes beside the work's folder

    def needs(self) -> Needs:
        return self.default_needs._replace(gpu=self.head.needs().gpu)

    def key(self) -> str:
        return key_of(self.stage, REVISIONS["head"], self.merge.runs, self.merge.table_settings(), self.model)

    def is_still_valid(self, ledger: Ledger) -> bool:
        return self.head.features.has_same_weights(lambda: ledger.result(self.key()).get("weights"))

    def run(self, context: Context) -> Outcome:
        import torch

        from uwfmil.mil.final import fit_final
        from uwfmil.mil.fit import Checkpointing
        from uwfmil.mil.saved.model_file import save_model

        folder, collected = (
            SweepFolder(context.ledger),
            PlannedSweep(context.ledger, context.plan, self.merge).collect(),
        )
        if collected.missing:
            raise WorkError("Some of the folds' heads are missing; run the command again to make them.")
        (data,) = collected.datasets
        here = self.head.features.resolve(folder, self.head.device)
        run, folds = self._on_everything(self.head.run_of(folder, here), data), _out_of_fold(data)
        torch.set_num_threads(cores() if run.method.finetune.blocks else 1)
        saving = Checkpointing(folder.path("checkpoints", self.key()), self.head.checkpoint_seconds, context.stop)
        final = self.head.mending(folder, here, context.stop, lambda: fit_final(run, folds, saving))
        require_current(self, context)
        model: Path = folder.out.parent / self.model
        card = _card(run, final, data, folds.epochs, context.plan.code)
        if model.exists():
            (folder.out / "earlier").mkdir(exist_ok=True)
            shutil.copy2(model, folder.out / "earlier" / f"{hash_file(model)[:10]}-{self.model}")
        save_model(model, card, final.arrays, (run.facts[row] for row in run.seen))
        saving.path.unlink(missing_ok=True)
        return Outcome(
            published=[model, *write_results(collected, folder.out)], result={"weights": here.weights.sha256}
        )

    def _on_everything(self, run: "Run", data: TargetResults) -> "Run":
        from uwfmil.mil.fit import Part, Problem

        rows, labels = np.array(data.audit.usable), data.labels(data.audit.usable)
        target, nothing = data.cohort.target.fitted_to(labels), Part(rows[:0], labels[:0])
        return replace(run, problem=Problem(target, Part(rows, labels), nothing, self.head.seed), test_rows=rows[:0])


def _out_of_fold(data: TargetResults) -> "OutOfFold":
    """As many steps as the folds took, so that the final head is about as sure of itself as theirs were."""
    from uwfmil.mil.final import OutOfFold

    runs = data.arms[0].runs
    steps = median(run.about.get("best_epoch", 0) * len(data.audit.folds[run.fold]["train"]) for run in runs)
    outputs, labels = zip(*((run.array("outputs"), run.tested.scored.truth) for run in runs), strict=True)
    return OutOfFold(np.concatenate(outputs), np.concatenate(labels), math.ceil(steps / len(data.audit.usable)))


def _card(run: "Run", final: "Final", data: TargetResults, epochs: int, code: str) -> "ModelCard":
    from uwfmil.report.card import describe_model

    target, aim, referable = run.problem.target, aim_of(data), data.clinical.referable
    questions = target.questions(final.held_out, referable)
    patients = np.arange(len(final.held_out.truth))
    points = {name: threshold_for(*aim, answers, patients) for name, answers in questions.items()} if aim else {}
    thresholds = {question: point.threshold for question, point in points.items()}
    card = run.card((thresholds and target.with_thresholds(final.decision, thresholds)) or final.decision)
    changes: dict[str, object] = {}
    # Where the threshold does not settle the label, as with grades, the referral is a second answer beside it.
    if referable and target.is_referable(referable) and not target.screens(None):
        changes = {"referable": referable, "referral_threshold": next(iter(thresholds.values()), None)}
    limits = [f"For {question}, {point.note}." for question, point in points.items() if point.note]
    limits += (
        []
        if data.has_patients
        else ["The cohort had no patient ids, so its scores may be flattered, and a threshold may miss its target."]
    )
    fitting = _fitting(run, data, epochs, thresholds)
    return card.model_copy(update={**changes, "description": describe_model(data, fitting, limits, code)})


def _fitting(run: "Run", data: TargetResults, epochs: int, thresholds: dict[str, float]) -> str:
    if run.method.head.is_ridge:
        text, held_out = "Ridge regression was fitted to all the images.", data.leaving_out
    else:
        text, held_out = f"The head was trained on all the images for {counted(epochs, 'epoch')}.", "cross-validation"
    if data.cohort.classes:
        text += f" Its calibration and thresholds come from {held_out}."
    if (aim := aim_of(data)) and thresholds:
        each = ", ".join(f"{value:.4g} for {question}" for question, value in thresholds.items())
        text += f" For a {aim[0]} of {aim[1]:g} by image, the threshold is {each}."
    return text
