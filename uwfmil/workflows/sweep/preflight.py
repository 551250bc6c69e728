"""What is checked of a study's data before anything is queued: its tables, its size, and that its images decode."""

from collections.abc import Iterable, Mapping

from uwfmil.cohort.audit import Audit, audit_table
from uwfmil.cohort.cohort import Cohort
from uwfmil.cohort.crossing import crossed
from uwfmil.cohort.outcomes import flag_writer
from uwfmil.cohort.reading import read_cohort
from uwfmil.cohort.settings import Dataset
from uwfmil.cohort.splits import describe_split, has_given_folds
from uwfmil.core.errors import InputError, choices
from uwfmil.core.messages import counted, say
from uwfmil.imaging.pixels import try_decoders
from uwfmil.imaging.reasons import by_reason
from uwfmil.imaging.settings import Images
from uwfmil.report.settings import Clinical
from uwfmil.workflows.sweep.definition import Arm


def read_cohorts(datasets: Mapping[str, Dataset]) -> dict[str, Cohort]:
    # A data set's encoders and seeds are in the arms by now, and must not make its cohort look changed.
    specs = {name: spec.model_copy(update={"encoders": None, "seeds": None}) for name, spec in datasets.items()}
    with_source = {name: read_cohort(spec, name=name) for name, spec in specs.items() if spec.source}
    cohorts = {}
    for name, spec in specs.items():
        if spec.train_on and spec.test_on:
            cohorts[name] = crossed(spec, with_source[spec.train_on], with_source[spec.test_on])
        else:
            cohorts[name] = with_source[name]
    return cohorts


def count_folds(cohort: Cohort) -> int:
    """Without dealing them, which takes a while."""
    if has_given_folds(cohort):
        return len({example.split for example in cohort.examples})
    if cohort.examples[0].split:  # the data's own training and test sets
        return 1
    return cohort.spec.folds


def count_runs(arms: Iterable[Arm], cohorts: Mapping[str, Cohort], label_fractions: int) -> int:
    runs_a_seed = {}
    for name, cohort in cohorts.items():
        targets = len(cohort.several_targets) or 1
        runs_a_seed[name] = targets * label_fractions * count_folds(cohort)
    return sum(len(arm.seeds) * runs_a_seed[arm.dataset] for arm in arms)


def check_cohort(name: str, cohort: Cohort, images: Images) -> None:
    """Refuses a table that would give a wrong result, and describes any other."""
    audit = audit_table(cohort)
    audit.require_sound(name)
    try_decoders([image.path for image in cohort.images], images)
    _describe(name, cohort, audit)


def _describe(name: str, cohort: Cohort, audit: Audit) -> None:
    for target, one_target in cohort.by_target.items():
        title = f"{name}, {target}" if target else name
        advice = ""
        if cohort.spec.source:
            advice = one_target.target.advice(flag_writer(name, target))
        say(f"{title}: {one_target.describe()}. {advice}".rstrip())
    say(f"  Split: {describe_split(cohort)}.")
    for note in [*cohort.notes, *audit.notes]:
        say(f"  {note}")
    if cohort.left_out:
        say(f"  Left out: {by_reason(reason for _, reason in cohort.left_out)}.")
    if cohort.unlisted:
        say(f"  Not in the table: {counted(len(cohort.unlisted), 'image file')}, which `uwfmil check` lists.")


def check_clinical(clinical: Clinical, cohorts: Iterable[Cohort]) -> None:
    """Each setting must suit some target. Those that it does not suit keep their default thresholds."""
    targets = []
    subgroups: set[str] = set()
    for cohort in cohorts:
        targets += [one_target.target for one_target in cohort.by_target.values()]
        for example in cohort.examples:
            subgroups.update(example.covariates)

    grade = clinical.referable
    if grade is not None and not any(target.is_referable(grade) for target in targets):
        grades = []
        for target in targets:
            grades += [name for name in target.classes if target.is_referable(name)]
        remedy = choices(grade, grades) if grades else "leave --referable out"
        raise InputError(f"{grade} is not a grade above the lowest of any target; {remedy}.")
    if clinical.aim and not any(target.screens(grade) for target in targets):
        remedy = "name a grade with --referable, or merge the classes into two with --map"
        raise InputError(f"A target {clinical.aim[0]} needs a yes-or-no question; {remedy}.")
    unknown = clinical.bins.keys() - subgroups
    if unknown:
        raise InputError(f"clinical.bins names {min(unknown)}, which is not a subgroup; add it with --by.")
