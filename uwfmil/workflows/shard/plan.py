"""Lists the images that are to be sharded, checks them and the output folder, and starts the steps."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

from uwfmil.cluster.graph import Plan, Task
from uwfmil.cluster.local import Pool
from uwfmil.cluster.step import Step
from uwfmil.cohort.entries import Listing
from uwfmil.cohort.patients import patient_in
from uwfmil.cohort.reading import read_any_listing
from uwfmil.cohort.settings import Dataset
from uwfmil.core.config import validated
from uwfmil.core.errors import InputError
from uwfmil.core.files import Json, require_space, write_json
from uwfmil.core.keys import key_of, stamp_of
from uwfmil.core.machine import cores
from uwfmil.core.messages import counted, say
from uwfmil.imaging.pixels import try_decoders
from uwfmil.imaging.reasons import NO_FILE, too_many_rejected
from uwfmil.shards.index import INDEX, STATE_FOLDER
from uwfmil.shards.layout import SourceFile, lay_out
from uwfmil.shards.publish import ShardSetFolder
from uwfmil.shards.settings import Sharding
from uwfmil.workflows.launch import Launch, raise_if_failed, start
from uwfmil.workflows.outputs import ledger_for
from uwfmil.workflows.shard.origin import ORIGIN_FILE, Origin, read_origin
from uwfmil.workflows.shard.paths import inputs_file
from uwfmil.workflows.shard.steps.index import IndexStep
from uwfmil.workflows.shard.steps.pack import PackStep
from uwfmil.workflows.shard.steps.scan import ScanStep
from uwfmil.workflows.shard.steps.select import SelectStep
from uwfmil.workflows.sweep.study_file import load_study

FILES_IN_A_SCAN: dict[Literal["sources", "excluded_files"], int] = {"sources": 5000, "excluded_files": 1000}
BYTES_PER_PIXEL = {"png": 0.3, "jpeg": 0.1}  # low guesses: the check is for a disk that is plainly too small
MAX_LOCAL_WORKERS = 32


def make_shards(
    dataset: Mapping[str, Any], exclude: Sequence[Path], settings: Sharding, out: Path, launch: Launch, overwrite: bool
) -> bool:
    """Whether the set is finished, as against shown or queued."""
    launch.checked_device()
    ledger = ledger_for(out, IndexStep, STATE_FOLDER)
    folder = ShardSetFolder(out)
    if not launch.dry_run:
        folder.finish_publishing()  # first, since it needs no source file

    spec = validated(Dataset, dataset, "Settings")
    # Patients decide the shards' layout, and a pretrain run resumes only on the layout that it began with.
    # So file names are read for patients only where that keeps a labelled patient's other eye out.
    listing = read_any_listing(spec, labelled=False, patients_from_names=bool(exclude))
    excluded = []
    for path in exclude:
        excluded += _read_excluded(path, spec)
    inputs = _list_inputs(listing, excluded, settings)
    inputs_key = key_of(inputs)

    origin = Origin(
        source=str(listing.source),
        reading=spec.model_dump(mode="json", exclude={"source"}, exclude_defaults=True),
        exclude=sorted(str(path.absolute()) for path in exclude),
        settings=settings.identity(),
        folder=str(out.absolute()),
    )
    old_origin = read_origin(ledger)
    if old_origin and old_origin.is_same_command(origin):
        origin = origin.model_copy(update={"pillow_png": old_origin.pillow_png})

    # Before anything is written, so that a refusal leaves no trace in somebody else's folder.
    folder.require_replaceable(inputs["shards"])
    if not (overwrite or launch.dry_run):
        _require_same_command(out, old_origin, origin)

    def before_start(to_do: list[Task]) -> None:
        _require_disk_space(out, inputs, to_do, settings)
        # Otherwise the old record stays until the index step replaces the old set.
        has_no_set = old_origin is None and not (out / INDEX).exists()
        if has_no_set or (not to_do and origin != old_origin):
            origin.write(ledger.folder / ORIGIN_FILE)
        if to_do:
            write_json(inputs_file(ledger.folder, inputs_key), inputs)
            say(f"Sharding {counted(len(inputs['sources']), 'image')} into {counted(len(inputs['shards']), 'shard')}.")

    plan = _plan(inputs, inputs_key, settings, origin, overwrite)
    pool = Pool(launch.workers or min(cores(), MAX_LOCAL_WORKERS), (), [PackStep.__module__])
    has_ended = start(out, ledger, plan, launch, pool, before_start)
    if has_ended:
        raise_if_failed(out)
    return has_ended


def _require_same_command(out: Path, old: Origin | None, new: Origin) -> None:
    """A forgotten --exclude or patient flag must not quietly replace the shards with leaky ones."""
    remedy = "choose another --out, or pass --overwrite"
    has_index = (out / INDEX).exists()
    if old is None and (has_index or any(out.glob("*.tar"))):
        raise InputError(f"{out} holds shards with no record of the images and flags that made them; {remedy}.")
    if old and has_index and not old.is_same_command(new):
        raise InputError(f"{out} holds shards made with other images, settings or --exclude; {remedy}.")


def _require_disk_space(out: Path, inputs: Json, to_do: list[Task], settings: Sharding) -> None:
    """Counts only the tars that are absent. Whether the others must be packed again is not known until the scan."""
    tars = [task.step.tar for task in to_do if isinstance(task.step, PackStep)]
    images = sum(len(inputs["shards"][tar]) for tar in tars if not (out / tar).exists())
    pixels = images * settings.size**2 * settings.canvas().channels
    require_space(out, pixels * BYTES_PER_PIXEL[settings.format], "free some, or choose another --out")


def _read_excluded(path: Path, spec: Dataset) -> list[Listing]:
    """The cohorts of one --exclude. `spec` describes the images that are being sharded."""
    if path.suffix.lower() == ".toml":
        datasets = load_study(path, {}, {})[0].datasets.values()
        return [read_any_listing(dataset, labelled=False) for dataset in datasets if dataset.source]

    # Its columns may have the names that the flags gave, or the default ones.
    columns = spec.model_dump(include={"image_column", "patient_column"})
    read = partial(read_any_listing, labelled=False, patients_from_names=not spec.patient_pattern)
    try:
        listing = read(Dataset(source=str(path), **columns))
    except InputError:
        listing = read(Dataset(source=str(path)))
    if spec.patient_pattern:
        pattern = re.compile(spec.patient_pattern)
        listing.entries = [
            entry._replace(patient=entry.patient or patient_in(entry, pattern)) for entry in listing.entries
        ]
    return [listing]


def _list_inputs(listing: Listing, excluded: list[Listing], settings: Sharding) -> Json:
    """All that the steps need to know of the images. No file is hashed here, so a login node can do it."""
    sources = []
    missing = []
    for entry in sorted(listing.entries, key=lambda entry: (entry.file, entry.name)):
        if entry.file:
            path = listing.path(entry)
            sources.append(SourceFile(entry.name, path, entry.patient, stamp_of(path)))
        else:
            missing.append([entry.name, str(NO_FILE)])
    problem = too_many_rejected([reason for _, reason in missing], len(listing.entries), settings.max_rejected)
    if problem:
        raise InputError(f"{listing.source}: {problem}")
    try_decoders([source.path for source in sources], settings)
    for note in listing.notes:
        say(note)

    excluded_files = []
    excluded_patients = set()
    for cohort in excluded:
        _check_exclusion(listing, cohort)
        excluded_files += [cohort.path(entry) for entry in cohort.entries if entry.file]
        excluded_patients |= {entry.patient.casefold() for entry in cohort.entries if entry.patient}
    return {
        "sources": sources,
        "shards": lay_out(sources, settings),
        "missing": missing,
        "excluded_files": [[path, stamp_of(path)] for path in excluded_files],
        "excluded_patients": sorted(excluded_patients),
    }


def _check_exclusion(listing: Listing, cohort: Listing) -> None:
    """Each of the cohort's rows must be known by its file or by its patient."""
    absent = sum(not entry.file for entry in cohort.entries)
    no_file = f"{cohort.source} has {counted(absent, 'row')} with no file"
    if _has_patients(listing) and _has_patients(cohort):
        if absent:
            say(f"{no_file}; those are excluded by patient alone.")
        return
    if absent:
        raise InputError(f"{no_file}, which cannot be excluded; mend the paths.")
    say(f"Without patient ids on both sides, {cohort.source} is matched by its images alone.")


def _has_patients(listing: Listing) -> bool:
    return any(entry.patient for entry in listing.entries)


def _plan(inputs: Json, inputs_key: str, settings: Sharding, origin: Origin, overwrite: bool) -> Plan:
    shared: Json = {"inputs": inputs_key, "settings": settings}
    steps: list[Step] = []
    for kind, size in FILES_IN_A_SCAN.items():
        for first in range(0, len(inputs[kind]), size):
            steps.append(ScanStep(**shared, kind=kind, start=first, size=size))
    steps.append(SelectStep(**shared, after=(ScanStep.stage,)))
    for tar in inputs["shards"]:
        steps.append(PackStep(**shared, after=(SelectStep.stage,), tar=tar, pillow_png=origin.pillow_png))
    steps.append(IndexStep(**shared, after=(SelectStep.stage, PackStep.stage), origin=origin, overwrite=overwrite))
    return Plan.of(steps)
