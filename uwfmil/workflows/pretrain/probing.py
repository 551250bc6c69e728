"""Chooses and checks the images of --probe, before any GPU time is spent."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from uwfmil.cohort.cohort import Cohort, read_any_listing, read_cohort
from uwfmil.cohort.example import Example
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
from uwfmil.workflows.sweep.definition import load_study

TASKS = ("binary", "graded", "multiclass")
FEWEST_GROUPS = 2  # of a class: with one, leaving it out leaves nothing of that class to learn from


def choose_probe(spec: Dataset, most: int, canvas: Images) -> tuple[ProbeSet, Probed]:
    """A test image's file need not even be there."""
    cohort = _first_target(read_cohort(_resolved(spec), strict=False))
    examples = _at_most(_outside_the_test_split(cohort), most)
    manifest = Manifest.of(
        map_ahead(lambda example: inspect_image(example.image.path, canvas), examples, min(8, cores()))
    )
    reasons = [facts["rejected"] for facts in manifest.facts if "rejected" in facts]
    if fault := too_many_rejected(reasons, len(examples), cohort.spec.max_rejected):
        raise InputError(f"The probe: {fault}")
    usable = [row for row, facts in enumerate(manifest.facts) if "rejected" not in facts]
    examples, signatures = [examples[row] for row in usable], manifest.signatures[usable]
    hashes, patients = [manifest.facts[row]["sha256"] for row in usable], [s.patient.casefold() for s in examples]
    probe = ProbeSet(
        task=cohort.task,
        classes=cohort.classes,
        paths=[example.image.path for example in examples],
        hashes=hashes,
        labels=[example.label for example in examples],
        groups=components(len(examples), [*equal_pairs(patients), *similar_pairs(signatures)]) if examples else [],
    )
    _require_scorable(probe)
    say(f"The probe: {counted(len(examples), 'image')}, {probe.target.describe(probe.labels)}.")
    if left_out := by_reason([*(reason for _, reason in cohort.left_out), *reasons]):
        say(f"  Left out: {left_out}.")
    return probe, Probed(hashes, patients, signatures)


def _resolved(spec: Dataset) -> Dataset:
    """With absolute paths. A study file stands for the first of its data sets."""
    source, flags = spec.source or "", spec.model_dump(exclude_defaults=True)
    if not source.lower().endswith(".toml"):
        return next(iter(load_study(None, flags, {})[0].datasets.values()))
    flags.pop("source")
    name, found = next(item for item in load_study(Path(source), flags, {})[0].datasets.items() if item[1].source)
    say(f"The probe is the data set {name} of {source}.")
    return found


def _first_target(whole: Cohort) -> Cohort:
    for name, cohort in whole.by_target.items():
        if cohort.task in TASKS:
            if name:
                say(f"The probe's target is {name}.")
            return replace(cohort, examples=[cohort.examples[row] for row in cohort.labelled()])
    raise InputError(f"The probe scores classes or grades, and this is a {cohort.task} task; give it other labels.")


def _outside_the_test_split(cohort: Cohort) -> list[Example]:
    # From the listing, which still has the rows whose files are missing or whose labels were dropped.
    listing = read_any_listing(cohort.spec, labelled=True)
    tested = [entry for entry in listing.entries if entry.split == "test"]
    paths, patients = {listing.path(e) for e in tested if e.file}, {e.patient.casefold() for e in tested} - {""}
    if tested:
        say(f"The probe leaves out the {counted(len(tested), 'image')} of the test split, and their patients.")
    return [s for s in cohort.examples if s.image.path not in paths and s.patient.casefold() not in patients]


def _at_most(examples: list[Example], most: int) -> list[Example]:
    """About so many, as whole patients and with the classes in proportion."""
    if len(examples) <= most:
        return examples
    groups = members(components(len(examples), equal_pairs([example.patient.casefold() for example in examples])))
    named = [(examples[group[0]].order, [examples[row].label for row in group]) for group in groups]
    parts = stratified_parts(named, [most / len(examples), 1 - most / len(examples)], "probe", min_classes=2)
    return [examples[row] for group, part in zip(groups, parts, strict=True) if part == 0 for row in group]


def _require_scorable(probe: ProbeSet) -> None:
    groups = Counter(label for label, _ in set(zip(probe.labels, probe.groups, strict=True)))
    if sum(count >= FEWEST_GROUPS for count in groups.values()) < 2:
        raise InputError(
            f"The probe needs two classes with {FEWEST_GROUPS} or more patients each, outside any test split; "
            "give it more images."
        )
