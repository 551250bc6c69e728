"""What is checked before a sweep queues anything: its tables, its decoders and its weights."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from uwfmil.cluster.ledger import STATE, Ledger
from uwfmil.cluster.status import is_active
from uwfmil.cohort.audit import audit_table
from uwfmil.cohort.cohort import Cohort, read_cohort
from uwfmil.cohort.crossing import crossed
from uwfmil.cohort.outcomes import flag_writer
from uwfmil.cohort.settings import Dataset
from uwfmil.cohort.splits import describe_split
from uwfmil.core.errors import InputError, choices
from uwfmil.core.files import read_json_if_there
from uwfmil.core.keys import key_of
from uwfmil.core.messages import counted, say
from uwfmil.encoders.pinning import pin
from uwfmil.encoders.presets import preset
from uwfmil.encoders.sources.pretrained import RUN_FILE
from uwfmil.encoders.sources.registry import identity_of, source_of
from uwfmil.encoders.trial import Use, checked_weights
from uwfmil.encoders.weights import Weights
from uwfmil.imaging.pixels import try_decoders
from uwfmil.imaging.reasons import by_reason
from uwfmil.pretrain.probe.images import probe_behind
from uwfmil.report.settings import Clinical
from uwfmil.shards import PRIVATE
from uwfmil.shards.index import INDEX, read_index
from uwfmil.shards.sources import SOURCE_MAP
from uwfmil.workflows.pretrain.step import planned_run
from uwfmil.workflows.sweep.definition import ResolvedStudy


class Pinned(NamedTuple):
    weights: Weights
    token: str  # stands for the weights in task keys
    awaited_folder: str = ""  # the state folder of the pretrain run that has yet to write them


def read_cohorts(datasets: dict[str, Dataset]) -> dict[str, Cohort]:
    specs = {name: spec.model_copy(update={"encoders": None, "seeds": None}) for name, spec in datasets.items()}
    real = {name: read_cohort(spec, name=name) for name, spec in specs.items() if spec.source}
    return {
        name: real.get(name) or crossed(spec, real[spec.train_on or ""], real[spec.test_on or ""])
        for name, spec in specs.items()
    }


def check_cohorts(definition: ResolvedStudy, cohorts: dict[str, Cohort]) -> dict[str, int]:
    """Returns each data set's number of folds."""
    folds = {}
    check_clinical(definition.clinical, cohorts.values())
    for name in dict.fromkeys(arm.dataset for arm in definition.arms):
        cohort = cohorts[name]
        audit = audit_table(cohort)
        audit.require_sound(name)
        try_decoders([example.image.path for example in cohort.examples], definition.images)
        for target, each in cohort.by_target.items():
            advice = each.target.advice(flag_writer(name, target)) if cohort.spec.source else ""
            say(f"{', '.join(filter(None, (name, target)))}: {each.describe()}. {advice}".rstrip())
        say(f"  Split: {describe_split(cohort)}.")
        for note in [*cohort.notes, *audit.notes]:
            say(f"  {note}")
        if cohort.left_out:
            say(f"  Left out: {by_reason(reason for _, reason in cohort.left_out)}.")
        if cohort.unlisted:
            say(f"  Not in the table: {counted(len(cohort.unlisted), 'image file')}, which `uwfmil check` lists.")
        folds[name] = len(audit.folds)
    return folds


def shards_behind(weights: Weights) -> str | None:
    """The shard set that a pretrain run saw, where its private map is still there to compare with."""
    folder = source_of(weights).run_folder(weights)
    if not (run := folder and planned_run(folder)):
        return None
    if (run.shards / INDEX).is_file() and read_index(run.shards).is_foreign:
        say(f"{weights.name} trained on another tool's shards, so overlap with them cannot be checked.")
        return None
    is_there = (run.shards / PRIVATE / SOURCE_MAP).is_file() and (run.shards / INDEX).is_file()
    if is_there and read_index(run.shards).key == run.index:
        return str(run.shards)
    say(f"The shards that {weights.name} trained on have moved or changed, so overlap with them cannot be checked.")
    return None


def probe_of(weights: Weights) -> tuple[Path, str] | None:
    return probe_behind(source_of(weights).run_folder(weights))


def pin_encoder(wanted: Weights, uses: list[Use], cache: Path | None) -> Pinned:
    if any(use.needs_tokens for use in uses):
        source_of(wanted).require_tokens(wanted)
    folder = source_of(wanted).run_folder(wanted)
    run = read_json_if_there(folder / RUN_FILE).get("id") if folder else None
    if not (folder and run):
        weights = checked_weights(pin(wanted, cache), uses, cache)
        # A preset's pooling goes with its name; one that a study gives can change under the same name.
        chosen = [] if preset(weights.name) or folder or not weights.pooling else [weights.pooling]
        return Pinned(weights, key_of(identity_of(weights), *chosen))
    if not Path(wanted.path).exists() and is_active(folder / STATE):
        say(f"{wanted.name} is still pretraining; its tasks will wait for it.")
        return Pinned(wanted, run, str(folder / STATE))
    if not Path(wanted.path).exists():
        raise InputError(f"The pretrain run {wanted.name} stopped before it ended; repeat its command to resume it.")
    weights = checked_weights(pin(wanted, cache), uses, cache)
    # The run's id, while the file is what the run wrote: tasks that were queued before it ended keep their keys.
    written = Ledger(folder / STATE).read("done", run).get("result", {}).get("sha256")
    return Pinned(weights, run if written == weights.sha256 else key_of(identity_of(weights)))


def check_clinical(clinical: Clinical, cohorts: Iterable[Cohort]) -> None:
    """Each setting must suit some target. Those that it does not suit keep their default thresholds."""
    every = [each for cohort in cohorts for each in cohort.by_target.values()]
    targets, grade = [each.target for each in every], clinical.referable
    if grade is not None and not any(target.is_referable(grade) for target in targets):
        grades = [name for target in targets for name in target.classes if target.is_referable(name)]
        remedy = choices(grade, grades) if grades else "leave --referable out"
        raise InputError(f"{grade} is not a grade above the lowest of any target; {remedy}.")
    if clinical.aim and not any(target.screens(grade) for target in targets):
        remedy = "name a grade with --referable, or merge the classes into two with --map"
        raise InputError(f"A target {clinical.aim[0]} needs a yes-or-no question; {remedy}.")
    columns = {name for each in every for example in each.examples for name in example.covariates}
    if unknown := sorted(clinical.bins.keys() - columns):
        raise InputError(f"clinical.bins names {unknown[0]}, which is not a subgroup; add it with --by.")
