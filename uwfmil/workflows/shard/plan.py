"""Checks what is to be sharded, and starts it."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from uwfmil.cluster.graph import Plan, Task
from uwfmil.cluster.local import Pool
from uwfmil.cohort.cohort import read_any_listing
from uwfmil.cohort.entries import Listing
from uwfmil.cohort.patients import patient_in
from uwfmil.cohort.settings import Dataset
from uwfmil.core.config import validated
from uwfmil.core.errors import InputError
from uwfmil.core.files import Json, read_json_if_there, require_space, write_json
from uwfmil.core.keys import key_of, stamp_of
from uwfmil.core.machine import cores
from uwfmil.core.messages import counted, say
from uwfmil.imaging.pixels import try_decoders
from uwfmil.imaging.reasons import NO_FILE, too_many_rejected
from uwfmil.shards import PRIVATE
from uwfmil.shards.index import INDEX
from uwfmil.shards.layout import Original, lay_out
from uwfmil.shards.settings import Sharding
from uwfmil.workflows.launch import Launch, raise_if_failed, start
from uwfmil.workflows.outputs import ledger_for
from uwfmil.workflows.shard.steps import IndexStep, PackStep, ScanStep, SelectStep, ShardFolder
from uwfmil.workflows.sweep.definition import load_study

CHUNKS: dict[Literal["sources", "excluded_files"], int] = {"sources": 5000, "excluded_files": 1000}
BYTES_A_SAMPLE = {"png": 0.3, "jpeg": 0.1}  # low guesses: the check is for a disk that is plainly too small


def make_shards(
    dataset: Mapping[str, Any], exclude: Sequence[Path], settings: Sharding, out: Path, launch: Launch, overwrite: bool
) -> bool:
    launch.checked_device()
    ledger = ledger_for(out, IndexStep, f"{PRIVATE}/state")
    spec = validated(Dataset, dataset, "Settings")
    listing = read_any_listing(spec, labelled=False)
    inputs = _inputs(listing, [cohort for path in exclude for cohort in _excluded(path, spec)], settings)
    # A forgotten --exclude or patient flag must not quietly replace the shards with leaky ones.
    origin = {
        "source": str(listing.source),
        "reading": spec.model_dump(exclude={"source"}, exclude_defaults=True),
        "exclude": sorted(str(path.absolute()) for path in exclude),
        "settings": settings.identity(),
    }
    known, name = read_json_if_there(ledger.folder / "origin.json"), key_of(inputs)
    # A shard that is packed again must get its old bytes, or the runs on its set could not resume.
    is_mended = known.get("origin") == origin and ShardFolder(ledger, name, "").inputs_file.exists()
    first_format = is_mended and known.get("first_format", True)
    plan = _plan(inputs, name, settings, first_format)

    def before(to_do: list[Task]) -> None:
        if not overwrite:
            _refuse_to_replace(out, known.get("origin"), origin)
        packing = [task.step.tar for task in to_do if isinstance(task.step, PackStep)]
        fresh = sum(len(inputs["shards"][tar]) for tar in packing if not (out / tar).exists())
        samples = fresh * settings.size**2 * settings.canvas().channels
        require_space(out, samples * BYTES_A_SAMPLE[settings.format], "free some, or choose another --out")
        if to_do or known.get("origin") != origin:
            write_json(ledger.folder / "origin.json", {"origin": origin, "first_format": first_format})
        if to_do:
            write_json(ShardFolder(ledger, name, "").inputs_file, inputs)
            (out / INDEX).unlink(missing_ok=True)  # until it is written again, nothing will train on these shards
            say(f"Packing {counted(len(inputs['sources']), 'image')} into {counted(len(inputs['shards']), 'shard')}.")

    pool = Pool(launch.workers or min(cores(), 32), (), [PackStep.__module__])
    if ended := start(out, ledger, plan, launch, pool, before):
        raise_if_failed(out)
    return ended


def _refuse_to_replace(out: Path, known: Json | None, origin: Json) -> None:
    remedy = "choose another --out, or pass --overwrite"
    if known is None and (any(out.glob("*.tar")) or (out / INDEX).exists()):
        raise InputError(f"{out} holds shards with no record of the images and flags that made them; {remedy}.")
    if known != origin and (out / INDEX).exists():
        raise InputError(f"{out} holds shards made with other images, settings or --exclude; {remedy}.")


def _excluded(path: Path, spec: Dataset) -> list[Listing]:
    if path.suffix.lower() == ".toml":
        specs = load_study(path, {}, {})[0].datasets.values()
        return [read_any_listing(each, labelled=False) for each in specs if each.source]
    columns = spec.model_dump(include={"image_column", "patient_column"})
    listing = None
    with suppress(InputError):  # its columns may be named as those of the images are, or plainly
        listing = read_any_listing(Dataset(source=str(path), **columns), labelled=False)
    listing = listing or read_any_listing(Dataset(source=str(path)), labelled=False)
    if spec.patient_pattern:
        pattern = re.compile(spec.patient_pattern)
        listing.entries = [
            entry._replace(patient=entry.patient or patient_in(entry, pattern)) for entry in listing.entries
        ]
    return [listing]


def _inputs(listing: Listing, excluded: list[Listing], settings: Sharding) -> Json:
    entries = sorted(listing.entries, key=lambda entry: (entry.file, entry.name))
    missing = [[entry.name, str(NO_FILE)] for entry in entries if not entry.file]
    if fault := too_many_rejected([reason for _, reason in missing], len(entries), settings.max_rejected):
        raise InputError(f"{listing.source}: {fault}")
    sources = [Original(e.name, listing.path(e), e.patient, stamp_of(listing.path(e))) for e in entries if e.file]
    try_decoders([source.path for source in sources], settings)
    for note in [*listing.notes, *(note for cohort in excluded for note in _exclusion_notes(listing, cohort))]:
        say(note)
    kept_out = [cohort.path(entry) for cohort in excluded for entry in cohort.entries if entry.file]
    return {
        "sources": sources,
        "shards": lay_out(sources, settings),
        "missing": missing,
        "excluded_files": [[path, stamp_of(path)] for path in kept_out],
        "excluded_patients": sorted({e.patient.casefold() for cohort in excluded for e in cohort.entries} - {""}),
    }


def _exclusion_notes(listing: Listing, cohort: Listing) -> list[str]:
    notes = []
    if not all(any(entry.patient for entry in side.entries) for side in (listing, cohort)):
        notes.append(f"Without patient ids on both sides, {cohort.source} is matched by its images alone.")
    if absent := sum(not entry.file for entry in cohort.entries):
        if notes:
            raise InputError(
                f"{cohort.source} has {counted(absent, 'row')} with no file, which cannot be excluded; mend the paths."
            )
        notes.append(f"{cohort.source} has {counted(absent, 'row')} with no file; those are excluded by patient alone.")
    return notes


def _plan(inputs: Json, name: str, settings: Sharding, first_format: bool) -> Plan:
    scans = [
        ScanStep(inputs=name, settings=settings, kind=kind, start=start, size=size)
        for kind, size in CHUNKS.items()
        for start in range(0, len(inputs[kind]), size)
    ]
    select = SelectStep(inputs=name, settings=settings, after=(ScanStep.stage,))
    packs = [
        PackStep(inputs=name, settings=settings, after=(SelectStep.stage,), tar=tar, first_format=first_format)
        for tar in inputs["shards"]
    ]
    return Plan.of(
        [*scans, select, *packs, IndexStep(inputs=name, settings=settings, after=(SelectStep.stage, PackStep.stage))]
    )
