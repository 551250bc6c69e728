"""A data set that trains on one cohort and tests on another."""

from dataclasses import replace

from uwfmil.cohort.cohort import Cohort
from uwfmil.cohort.example import Example
from uwfmil.cohort.settings import Dataset
from uwfmil.core.errors import InputError, listed
from uwfmil.core.messages import counted
from uwfmil.targets.labels import identity


def crossed(spec: Dataset, train: Cohort, test: Cohort) -> Cohort:
    """Where either has a given split, its sides are kept to."""
    if _scales(train) != _scales(test):
        sides = f"{spec.train_on} has the classes {_told(train)} and {spec.test_on} has {_told(test)}"
        raise InputError(f"{sides}; make them the same with map and classes.")

    def moved(example: Example, source: str | None, split: str) -> Example:
        # Two hospitals can both have a patient 1 and an image 1.jpg.
        patient = f"{source}/{example.patient}" if example.patient else ""
        return example._replace(order=f"{source}/{example.order}", patient=patient, split=split)

    examples = [
        moved(s, spec.train_on, "val" if s.split == "val" else "train") for s in train.examples if s.split != "test"
    ]
    examples += [moved(s, spec.test_on, "test") for s in test.examples if s.split not in ("train", "val")]
    inherited = {"validation", "split_seed", "group_repeats", "max_rejected"} - spec.model_fields_set
    changes = {name: getattr(train.spec, name) for name in inherited} | {
        "allow": [*dict.fromkeys(train.spec.allow + spec.allow)]
    }
    notes = [f"Trained on {spec.train_on} and tested on {spec.test_on}."]
    fitted = train.patients(row for row, example in enumerate(train.examples) if example.split != "test")
    tested = test.patients(row for row, example in enumerate(test.examples) if example.split not in ("train", "val"))
    if shared := len(fitted & tested):
        notes.append(
            f"Warning: both have {counted(shared, 'patient id')}, which are taken for different people. "
            "If they are the same, the test is not external; use one table with a split column."
        )
    both = replace(train, spec=spec.model_copy(update=changes), examples=examples, unlisted=[], notes=notes)
    parts = (spec.train_on, train), (spec.test_on, test)
    patients = {image: f"{name}/{who}" for name, part in parts for image, who in part.left_out_patients.items()}
    return replace(both, left_out=train.left_out + test.left_out, left_out_patients=patients)


def _scales(cohort: Cohort) -> dict[str, list[str]]:
    return {name: list(map(identity, each.classes)) for name, each in cohort.by_target.items()}


def _told(cohort: Cohort) -> str:
    return " / ".join(f"{name} {listed(each.classes) or each.task}".strip() for name, each in cohort.by_target.items())


def written_patients(cohort: Cohort) -> list[str]:
    """Each example's patient as its own table has it."""
    spec = cohort.spec
    if not spec.train_on:
        return [example.patient for example in cohort.examples]
    return [s.patient.removeprefix(f"{spec.test_on if s.split == 'test' else spec.train_on}/") for s in cohort.examples]
