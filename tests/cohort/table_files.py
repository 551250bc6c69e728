"""Tables over empty image files, for tests that read no pixels."""

import csv
import re
import shlex
from pathlib import Path

import pytest
from support import parsed

from uwfmil.cli.options import CohortFlags
from uwfmil.cohort.reading import read_cohort
from uwfmil.core.config import parse_assignments
from uwfmil.core.errors import InputError
from uwfmil.workflows.sweep.study_file import load_study

COUNT = 24


def touch(names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def write_table(columns):
    """Each column is a function of the row's number. `image` and `label` have defaults."""
    columns = {"image": lambda i: f"e{i:02}.png", "label": lambda i: i // 2 % 2} | columns
    columns = {name: cell for name, cell in columns.items() if cell}
    touch(columns["image"](i) for i in range(COUNT))
    with Path("t.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows([cell(i) for cell in columns.values()] for i in range(COUNT))


def read(flags="", source="t.csv"):
    """The cohort that `uwfmil check` would read, with these flags as a shell would get them."""
    values = parsed("check", source, *shlex.split(flags)) if flags else {}
    dataset = CohortFlags(**{name: values.get(name) or _kept(values, name) for name in vars(CohortFlags())})
    study, _ = load_study(None, dataset.settings(source), parse_assignments(values.get("changes") or ()))
    ((name, spec),) = study.datasets.items()
    return read_cohort(spec, name=name)


def _kept(values, name):
    """An empty column name is a choice. An empty list of a repeated flag's values is not."""
    return "" if values.get(name) == "" else None


def refusal(flags="", source="t.csv"):
    with pytest.raises(InputError) as caught:
        read(flags, source)
    return str(caught.value)


def offers(message):
    """The ways on that a message gives, each as the flags to paste."""
    return re.findall(r"(?:with|pass) (--.*?)(?= or keep| or, |$)", message, re.MULTILINE)


def groups(cohort):
    """The rows of the table that share a patient, counted from 0."""
    rows = {}
    for example in cohort.examples:
        rows.setdefault(example.patient or example.name, []).append(example.row - 2)
    return sorted(map(sorted, rows.values()))
