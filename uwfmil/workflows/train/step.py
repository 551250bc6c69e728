"""Joins the folds' heads into one model's file, once every one of them has been tested."""

import shutil
from pathlib import Path

import numpy as np

from uwfmil.cluster.ledger import Ledger
from uwfmil.cluster.step import Context, Needs, Outcome, Step
from uwfmil.core.arrays import read_arrays
from uwfmil.core.errors import InputError, WorkError
from uwfmil.core.keys import hash_file, key_of
from uwfmil.core.ownership import OwnFiles
from uwfmil.core.version import FORMATS
from uwfmil.mil.saved.alignment import FoldOutputs, align_heads, has_softmax
from uwfmil.mil.saved.fold_ensemble import RuleSettings, card_fields, cross_fit, fit_rule
from uwfmil.mil.saved.label_source import label_source_of
from uwfmil.mil.saved.model_file import ModelCard, join_models, read_card, stored_encoder
from uwfmil.report.results.collected import RunResult, TargetResults
from uwfmil.report.results.operating import aim_of
from uwfmil.report.results.promises import promise_of
from uwfmil.stats.bootstrap import Tested
from uwfmil.workflows.sweep.steps.head import HeadStep
from uwfmil.workflows.sweep.steps.merge import MergeStep, PlannedSweep, require_current

EARLIER = "earlier"  # in the work's folder: replaced models that could not be made again


class TrainStep(Step):
    """The last step of `uwfmil train`, in the place of a sweep's merge."""

    stage = "train"
    default_needs = Needs("main", memory_gb=12)

    head: HeadStep  # any fold's
    merge: MergeStep
    model: str  # the file's name. It goes beside the work's folder

    def key(self) -> str:
        return key_of(self.stage, FORMATS["model"], self.merge.runs, self.merge.table_settings(), self.model)

    def is_still_valid(self, ledger: Ledger) -> bool:
        return self.head.features.has_same_weights(lambda: ledger.result(self.key()).get("weights"))

    def run(self, context: Context) -> Outcome:
        work = context.ledger.folder.parent
        sweep = PlannedSweep(context.ledger, context.plan, self.merge)
        results = sweep.collect()
        if results.missing:
            raise WorkError("Some of the folds' heads are missing; run the command again to make them.")
        (data,) = results.datasets
        arm = next((arm for arm in data.arms if arm.is_joint), data.arms[0])
        folds = [work / run.model for run in arm.runs]
        card = _joined_card(data, arm.runs, [read_card(fold) for fold in folds], context.plan.code)

        require_current(self, context)
        model = work.parent / self.model
        own = own_models(model.parent)
        if own.owns(self.model) and not own.has_record(self.model):
            _keep_copy(model, work)
        with own.writing() as drafts:
            join_models(drafts / self.model, card, folds, stored_encoder(folds[0]))
        return Outcome(published=[model, *sweep.write_tables(results)], result={"weights": card.encoder.sha256})


def own_models(folder: Path) -> OwnFiles:
    return OwnFiles(folder, _is_from_train)


def _is_from_train(path: Path) -> bool:
    try:
        return bool(read_card(path).description)
    except InputError:
        return False


def _keep_copy(model: Path, work: Path) -> None:
    """Of a model that we have no record of writing. Its heads need not be among the work folder's."""
    (work / EARLIER).mkdir(exist_ok=True)
    shutil.copy2(model, work / EARLIER / f"{hash_file(model)[:10]}-{model.name}")


def _joined_card(data: TargetResults, runs: list[RunResult], fold_cards: list[ModelCard], code: str) -> ModelCard:
    """The card of all the folds' heads together. `fold_cards` has that of each of the `runs`."""
    from uwfmil.report.card import CardEvidence, describe_model

    fold_card = fold_cards[0]
    loss = fold_card.loss
    target = data.cohort.target.fitted_to(data.labels(data.audit.usable))
    alignment = align_heads([_fold_outputs(run) for run in runs], has_softmax(loss))
    members = []
    for member, card in zip(alignment.members, fold_cards, strict=True):
        members.append(member.model_copy(update={"covariates": card.members[0].covariates}))
    labels = data.labels(alignment.rows)
    patients = np.array(data.audit.groups)[alignment.rows]

    settings = RuleSettings(target, loss, data.clinical.referable, aim_of(data))
    rule = fit_rule(settings, alignment.outputs, labels, patients)
    held_out = cross_fit(settings, alignment.outputs, labels, patients)
    evidence = CardEvidence(Tested(alignment.rows, held_out.scored), held_out.answers, rule.points)

    changes = {
        "members": members,
        "promise": promise_of(data, evidence.tested, held_out.answers, settings.aim),
        "labels": label_source_of(data.cohort, data.target_name),
        "description": describe_model(data, evidence, code),
    }
    return fold_card.model_copy(update=changes | card_fields(settings, rule))


def _fold_outputs(run: RunResult) -> FoldOutputs:
    assert run.held_out is not None
    arrays, _ = read_arrays(run.outputs)
    return FoldOutputs(run.tested.rows, arrays["outputs"], run.held_out.rows, arrays["held_outputs"])
