"""A data set that trains on one cohort and tests on another."""

from dataclasses import replace

from uwfmil.cohort.cohort import Cohort
from uwfmil.cohort.covariates.external import check_external
from uwfmil.cohort.example import Example
from uwfmil.cohort.patient_ids import is_made_up
from uwfmil.cohort.settings import Dataset
from uwfmil.core.errors import InputError, listed
from uwfmil.core.messages import counted
from uwfmil.targets.labels import identity

INHERITED = ("validation", "split_seed", "group_repeats", "max_rejected")  # from the training set, unless given


def crossed(spec: Dataset, train: Cohort, test: Cohort) -> Cohort:
    """Joins two cohorts into one with a given split. A cohort that has its own split gives only that side of it."""
    if set(spec.covariate_columns) - set(train.spec.covariate_columns):
        raise InputError(f"Covariates are columns of a source; list them under {spec.train_on} and {spec.test_on}.")
    if train.unit != test.unit or spec.unit not in ("image", train.unit):
        raise InputError(f"The unit is a setting of a source; give {spec.train_on} and {spec.test_on} the same one.")
    if _comparable_targets(train) != _comparable_targets(test):
        raise InputError(
            f"{spec.train_on} has the classes {_describe_targets(train)} and {spec.test_on} has "
            f"{_describe_targets(test)}; make them the same with map and classes."
        )
    train_rows = [row for row, example in enumerate(train.examples) if example.split != "test"]
    test_rows = [row for row, example in enumerate(test.examples) if example.split not in ("train", "val")]
    examples = []
    for row in train_rows:
        split = "val" if train.examples[row].split == "val" else "train"
        examples.append(_in_split(train.examples[row], spec.train_on, split))
    examples += [_in_split(test.examples[row], spec.test_on, "test") for row in test_rows]

    notes = [f"Trained on {spec.train_on} and tested on {spec.test_on}.", *check_external(train, test, spec.test_on)]
    allow = list(dict.fromkeys(train.spec.allow + spec.allow))
    shared_ids = train.patients(train_rows) & test.patients(test_rows)
    shared = sum(not is_made_up(patient) for patient in shared_ids)
    if shared and "overlap" not in allow:
        raise InputError(
            f"{spec.train_on} and {spec.test_on} both have {counted(shared, 'patient id')}. If those are the same "
            "people, the test is not external, so remove them from one side. "
            "If they only share numbers, pass --allow overlap"
        )
    if shared:
        notes.append(f"Both have {counted(shared, 'patient id')}, taken for different people; this was allowed.")
    settings = {name: getattr(train.spec, name) for name in INHERITED if name not in spec.model_fields_set}
    settings |= {"allow": allow, "unit": train.unit, "visit_column": test.spec.visit_column or train.spec.visit_column}
    left_out_patients: dict[str, str] = {}
    for dataset, cohort in ((spec.train_on, train), (spec.test_on, test)):
        left_out_patients |= {image: f"{dataset}/{patient}" for image, patient in cohort.left_out_patients.items()}
    return replace(
        train,
        spec=spec.model_copy(update=settings),
        examples=examples,
        left_out=train.left_out + test.left_out,
        notes=notes,
        unlisted=[],
        readings=test.readings,
        left_out_patients=left_out_patients,
        training_spec=train.spec.model_dump(exclude={"source", "image_root"}),
    )


def _in_split(example: Example, dataset: str | None, split: str) -> Example:
    """With its data set's name before its own: two hospitals can both have a patient 1 and an image 1.jpg."""
    patient = f"{dataset}/{example.patient}" if example.patient else ""
    return example._replace(order=f"{dataset}/{example.order}", patient=patient, split=split)


def _comparable_targets(cohort: Cohort) -> dict[str, list[str]]:
    return {name: list(map(identity, each.classes)) for name, each in cohort.by_target.items()}


def _describe_targets(cohort: Cohort) -> str:
    texts = [f"{name} {listed(each.classes)} ({each.task})" for name, each in cohort.by_target.items()]
    return " / ".join(" ".join(text.split()) for text in texts)


def written_patients(cohort: Cohort) -> list[str]:
    """Each example's patient as its own table has it, without the data set's name that `crossed` adds."""
    spec = cohort.spec
    if not spec.train_on:
        return [example.patient for example in cohort.examples]
    patients = []
    for example in cohort.examples:
        dataset = spec.test_on if example.split == "test" else spec.train_on
        patients.append(example.patient.removeprefix(f"{dataset}/"))
    return patients
