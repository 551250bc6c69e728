"""Narrows a study to one model, and plans its cross-validation and the joining of its heads."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from uwfmil.cluster.graph import Plan, Task
from uwfmil.cluster.ledger import Ledger
from uwfmil.cohort.cohort import Cohort
from uwfmil.cohort.covariates.variants import image_variant
from uwfmil.cohort.given_splits import PARTS
from uwfmil.core.choice import select_rows
from uwfmil.core.errors import InputError, listed
from uwfmil.core.messages import say
from uwfmil.features.cache import DEFAULT_CACHE, named_cache
from uwfmil.report.settings import Clinical
from uwfmil.workflows.launch import Launch
from uwfmil.workflows.outputs import ledger_for
from uwfmil.workflows.sweep.definition import Arm, ResolvedStudy
from uwfmil.workflows.sweep.preflight import read_cohorts
from uwfmil.workflows.sweep.start import start_planned
from uwfmil.workflows.sweep.steps.head import HeadStep
from uwfmil.workflows.sweep.steps.merge import MergeStep
from uwfmil.workflows.train.step import TrainStep, own_models


def work_folder(model: Path) -> Path:
    return model.with_suffix(".training")


def run_training(
    study: ResolvedStudy, dataset: str | None, variant: str | None, model: Path, cache: Path | None, launch: Launch
) -> bool:
    """Returns whether it has run to its end, well or badly, as against being shown or queued."""
    if model.suffix != ".safetensors" or model.is_dir():
        raise InputError(f"{model} is not a model file's name; give --out one like model.safetensors.")
    ledger = ledger_for(work_folder(model), TrainStep)
    if model.exists() and not ledger.exists():
        raise InputError(f"{model} is there already, and was not trained here; move it, or give --out another name.")
    own_models(model.parent).require_replaceable([model.name])

    study = _one_arm(study, dataset, variant)
    name = study.arms[0].dataset
    cohort = _without_given_split(read_cohorts(study.datasets)[name])
    study = study._replace(clinical=_clinical_for(cohort, study.clinical))
    if not named_cache(cache) and DEFAULT_CACHE.is_dir():
        cache = DEFAULT_CACHE
    return start_planned(study, {name: cohort}, ledger, cache, launch, False, partial(_ending_in, model, ledger))


def _one_arm(study: ResolvedStudy, dataset: str | None, variant: str | None) -> ResolvedStudy:
    """The study with one data set, encoder, variant and seed. With covariates, the model is the joint one."""
    if study.candidates and variant is None:
        raise InputError(
            "This study has a grid; see the chosen column of its results.csv, "
            f"and name the one to train with --variant ({listed(study.candidates)})."
        )
    choice = {"dataset": dataset, "variant": image_variant(variant or study.base_variant), "encoder": None}
    (found,) = select_rows([arm._asdict() for arm in study.arms], choice, "study")
    arm = Arm(**found)
    return study._replace(
        label_fractions=[1.0],
        base_variant=arm.variant,
        arms=[arm._replace(seeds=arm.seeds[:1])],
        encoders={arm.encoder: study.encoders[arm.encoder]},
        candidates=[],
        required_outputs=("held_outputs",),  # the heads are put on one scale by these
    )


def _without_given_split(cohort: Cohort) -> Cohort:
    """Every image is cross-validated. Given folds are kept."""
    if cohort.spec.train_on:
        raise InputError(f"That data set only pairs two others; train on one, with --dataset {cohort.spec.train_on}")
    if cohort.several_targets:
        targets = listed(cohort.several_targets)
        raise InputError(f"A model has one target, and this data has {targets}; choose with --target.")
    if cohort.examples[0].split not in PARTS:
        return cohort
    say("The data's own split is set aside: the model trains on its test images too, so they are no test of it.")
    return replace(cohort, examples=[example._replace(split="") for example in cohort.examples])


def _clinical_for(cohort: Cohort, clinical: Clinical) -> Clinical:
    """Leaves out the settings that a study has for its other targets."""
    target = cohort.target
    has_grades = not target.screens(None) and any(map(target.is_referable, target.classes))
    unused = []
    if not has_grades and not target.is_referable(clinical.referable or ""):
        unused.append("referable")
    if not target.has_classes:
        unused += ["sensitivity", "specificity"]
    given = [name for name in unused if getattr(clinical, name)]
    if given:
        say(f"Warning: {listed(given)} does not apply to this {target.task} target.")

    columns = cohort.examples[0].covariates
    bins = {name: edges for name, edges in clinical.bins.items() if name in columns}
    return clinical.model_copy(update={**dict.fromkeys(unused), "bins": bins})


def _ending_in(model: Path, ledger: Ledger, sweep: Plan) -> Plan:
    """The sweep's plan, with the step that writes the model in the place of its merge."""
    _, head = sweep.steps(HeadStep)[0]
    _, merge = sweep.steps(MergeStep)[0]
    step = TrainStep(after=merge.after, head=head, merge=merge, model=model.name)
    if model.exists() and not (ledger.is_intact(Task.of(step)) and step.is_still_valid(ledger)):
        say(f"Warning: {model} is of other data or settings, and this run will replace it; copy it now to keep it.")
    return Plan([*sweep.tasks[:-1], Task.of(step)])
