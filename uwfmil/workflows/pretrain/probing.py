"""Chooses and checks the images of --probe, before any GPU time is spent."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from uwfmil.cohort.audit import join_repeats
from uwfmil.cohort.cohort import Cohort
from uwfmil.cohort.example import Example
from uwfmil.cohort.reading import read_any_listing, read_cohort
from uwfmil.cohort.settings import Dataset
from uwfmil.cohort.splits import stratified_parts
from uwfmil.core.errors import InputError
from uwfmil.core.iterables import map_ahead
from uwfmil.core.machine import cores
from uwfmil.core.messages import counted, say
from uwfmil.features.prepare import Manifest, inspect_image
from uwfmil.imaging.reasons import by_reason, too_many_rejected
from uwfmil.imaging.repeats import components, equal_pairs, members, similar_pairs
from uwfmil.imaging.settings import Images
from uwfmil.pretrain.probe.images import Probed, ProbeSet
from uwfmil.workflows.sweep.study_file import load_study

TASKS = ("binary", "graded", "multiclass")
MIN_GROUPS = 2  # of a class: with one, holding it out leaves nothing of that class to learn from


def choose_probe(spec: Dataset, max_images: int, canvas: Images) -> tuple[ProbeSet, Probed]:
    """No image of a given test split is read, and its file need not even be there."""
    by_image = _resolve(spec).model_copy(update={"unit": "image"})
    cohort = _first_target(read_cohort(by_image, strict=False))
    examples = _sample(_outside_the_test_split(cohort), max_images)
    inspected = map_ahead(lambda example: inspect_image(example.images[0].path, canvas), examples, min(8, cores()))
    manifest = Manifest.of(inspected)
    reasons = [facts["rejected"] for facts in manifest.facts if "rejected" in facts]
    problem = too_many_rejected(reasons, len(examples), cohort.spec.max_rejected)
    if problem:
        raise InputError(f"The probe: {problem}")

    usable = [row for row, facts in enumerate(manifest.facts) if "rejected" not in facts]
    examples = [examples[row] for row in usable]
    probed = Probed(
        hashes=[manifest.facts[row]["sha256"] for row in usable],
        patients=[example.patient.casefold() for example in examples],
        signatures=manifest.signatures[usable],
    )
    probe = ProbeSet(
        task=cohort.task,
        classes=cohort.classes,
        paths=[example.images[0].path for example in examples],
        hashes=probed.hashes,
        labels=[example.label for example in examples],
        groups=_groups(probed),
    )
    _require_scorable(probe)

    say(f"The probe: {counted(len(examples), 'image')}, {probe.target.describe(probe.labels)}.")
    left_out = by_reason([*(reason for _, reason in cohort.left_out), *reasons])
    if left_out:
        say(f"  Left out: {left_out}.")
    return probe, probed


def _resolve(spec: Dataset) -> Dataset:
    """With absolute paths. A study file means the first of its data sets."""
    source = spec.source or ""
    flags = spec.model_dump(exclude_defaults=True)
    if not source.lower().endswith(".toml"):
        study, _ = load_study(None, flags, {})
        return next(iter(study.datasets.values()))
    del flags["source"]
    study, _ = load_study(Path(source), flags, {})
    name = next(name for name, dataset in study.datasets.items() if dataset.source)
    say(f"The probe is the data set {name} of {source}.")
    return study.datasets[name]


def _first_target(whole: Cohort) -> Cohort:
    """The labelled examples of the first target that a probe can score."""
    for name, cohort in whole.by_target.items():
        if cohort.task not in TASKS:
            continue
        if name:
            say(f"The probe's target is {name}.")
        return replace(cohort, examples=[cohort.examples[row] for row in cohort.labelled()])
    raise InputError(f"The probe scores classes or grades, and this is a {cohort.task} task; give it other labels.")


def _outside_the_test_split(cohort: Cohort) -> list[Example]:
    # From the listing, which still has the rows whose files are missing or whose labels were dropped.
    listing = read_any_listing(cohort.spec, labelled=True)
    tested = [entry for entry in listing.entries if entry.split == "test"]
    if tested:
        say(f"The probe leaves out the {counted(len(tested), 'image')} of the test split, and their patients.")
    test_paths = {listing.path(entry) for entry in tested if entry.file}
    test_patients = {entry.patient.casefold() for entry in tested if entry.patient}
    return [
        example
        for example in cohort.examples
        if example.images[0].path not in test_paths and example.patient.casefold() not in test_patients
    ]


def _sample(examples: list[Example], max_images: int) -> list[Example]:
    """About so many, as whole patients and with the classes in proportion."""
    if len(examples) <= max_images:
        return examples
    same_patient = equal_pairs([example.patient.casefold() for example in examples])
    patients = members(components(len(examples), same_patient))  # the rows of each
    names_and_labels = []
    for rows in patients:
        names_and_labels.append((examples[rows[0]].order, [examples[row].label for row in rows]))
    share = max_images / len(examples)
    parts = stratified_parts(names_and_labels, [share, 1 - share], "probe", min_classes=2)

    sample = []
    for rows, part in zip(patients, parts, strict=True):
        if part == 0:
            sample += [examples[row] for row in rows]
    return sample


def _groups(images: Probed) -> list[int]:
    """A number for each image, shared by a patient's images and by an eye's repeats."""
    if not images.hashes:
        return []
    patients = components(len(images.hashes), equal_pairs(images.patients))
    return join_repeats(patients, list(similar_pairs(images.signatures)))


def _require_scorable(probe: ProbeSet) -> None:
    groups_by_class = Counter(label for label, _ in set(zip(probe.labels, probe.groups, strict=True)))
    if sum(count >= MIN_GROUPS for count in groups_by_class.values()) < 2:
        raise InputError(
            f"The probe needs two classes with {MIN_GROUPS} or more patients each, outside any test split; "
            "give it more images."
        )
