"""Narrows a study to one model, and plans its cross-validation and its final fit."""

from dataclasses import replace
from itertools import chain
from pathlib import Path

from uwfmil.cluster.graph import Plan, Task
from uwfmil.cohort.cohort import Cohort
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
from uwfmil.workflows.train.step import TrainStep


def work_folder(model: Path) -> Path:
    return model.with_suffix(".training")


def run_training(
    definition: ResolvedStudy, dataset: str | None, variant: str | None, model: Path, cache: Path | None, launch: Launch
) -> bool:
    """Whether it has run to its end, well or badly."""
    if model.suffix != ".safetensors" or model.is_dir():
        raise InputError(f"{model} is not a model file's name; give --out one like model.safetensors.")
    ledger = ledger_for(work_folder(model), TrainStep)
    if model.exists() and not ledger.exists():
        raise InputError(f"{model} is there already, and was not trained here; move it, or give --out another name.")
    definition = _narrowed(definition, dataset, variant)
    name = definition.arms[0].dataset
    cohorts = {name: _whole(read_cohorts(definition.datasets)[name])}
    clinical = _suited(definition.clinical, cohorts[name])
    definition = definition._replace(clinical=clinical)
    if not named_cache(cache) and DEFAULT_CACHE.is_dir():
        cache = DEFAULT_CACHE
    return start_planned(definition, cohorts, ledger, cache, launch, False, lambda plan: _ending_in(model, plan))


def _narrowed(definition: ResolvedStudy, dataset: str | None, variant: str | None) -> ResolvedStudy:
    if definition.candidates and variant is None:
        remedy = f"name the one to train with --variant ({listed(definition.candidates)})"
        raise InputError(f"This study has a grid; see the chosen column of its results.csv, and {remedy}.")
    choice = {"dataset": dataset, "variant": variant or definition.base_variant, "encoder": None}
    (found,) = select_rows([arm._asdict() for arm in definition.arms], choice, "study")
    arm = Arm(**found)
    return definition._replace(
        label_fractions=[1.0],
        base_variant=arm.variant,
        arms=[arm._replace(seeds=arm.seeds[:1])],
        encoders={arm.encoder: definition.encoders[arm.encoder]},
        candidates=[],
    )


def _whole(cohort: Cohort) -> Cohort:
    if cohort.spec.train_on:
        raise InputError(f"That data set only pairs two others; train on one, with --dataset {cohort.spec.train_on}")
    if cohort.several_targets:
        raise InputError(
            f"A model has one target, and this data has {listed(cohort.several_targets)}; choose with --target."
        )
    if cohort.examples[0].split not in PARTS:
        return cohort
    say("The data's own split is set aside: the model trains on its test images too, so they are no test of it.")
    return replace(cohort, examples=[example._replace(split="") for example in cohort.examples])


def _suited(clinical: Clinical, cohort: Cohort) -> Clinical:
    """A study's clinical settings can be meant for its other targets."""
    target, columns = cohort.target, cohort.examples[0].covariates
    has_grades = not target.screens(None) and any(map(target.is_referable, target.classes))
    unused = [] if has_grades or target.is_referable(clinical.referable or "") else ["referable"]
    unused += [] if target.classes else ["sensitivity", "specificity"]
    if given := [name for name in unused if getattr(clinical, name)]:
        say(f"Warning: {listed(given)} does not apply to this {target.task} target.")
    bins = {name: edges for name, edges in clinical.bins.items() if name in columns}
    return clinical.model_copy(update={**dict.fromkeys(unused), "bins": bins})


def _ending_in(model: Path, plan: Plan) -> Plan:
    """The final fit reads the features itself, so it waits for what the heads wait for as well as for them."""
    (_, head), (_, merge) = plan.steps(HeadStep)[0], plan.steps(MergeStep)[0]
    after = tuple(dict.fromkeys(chain(merge.after, head.after)))
    return Plan([*plan.tasks[:-1], Task.of(TrainStep(after=after, head=head, merge=merge, model=model.name))])
