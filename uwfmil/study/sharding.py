"""`uwfmil shard` as a graph of tasks: scan, select, pack, index."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from uwfmil.cluster.graph import Plan, Stage, Task
from uwfmil.cluster.local import Pool
from uwfmil.cohort.audit import too_many_rejected
from uwfmil.cohort.cohort import NO_FILE, read_any_listing
from uwfmil.cohort.listing import Listing, patient_in
from uwfmil.core.config import validated
from uwfmil.core.errors import InputError
from uwfmil.core.files import Json, read_json_if_there, require_space, write_json
from uwfmil.core.keys import key_of, stamp_of
from uwfmil.core.machine import cores
from uwfmil.core.messages import counted, say
from uwfmil.core.settings import Dataset, Sharding
from uwfmil.core.version import REVISIONS
from uwfmil.shards.index import INDEX
from uwfmil.shards.layout import Source, lay_out
from uwfmil.shards.sources import PRIVATE
from uwfmil.study.definition import load_study
from uwfmil.study.launch import Launch, ledger_for, start
from uwfmil.study.preflight import try_decoders

MODULE = "uwfmil.study.shard_tasks"
STAGES = {"scan": Stage("thread"), "select": Stage("thread"), "pack": Stage("process"), "index": Stage("thread")}
HASH_CHUNK, DECODE_CHUNK = 5000, 1000
BYTES_A_PIXEL = {"png": 0.3, "jpeg": 0.1}  # low guesses: the check is for a disk that is plainly too small


def shard(
    dataset: Mapping[str, Any], exclude: Sequence[Path], how: Sharding, out: Path, launch: Launch, overwrite: bool
) -> bool:
    launch.checked_device()
    ledger = ledger_for(out, MODULE, f"{PRIVATE}/state")
    spec = validated(Dataset, dataset, "Settings")
    listing = read_any_listing(spec, labelled=False)
    inputs = _inputs(listing, [cohort for path in exclude for cohort in _excluded(path, spec)], how)
    plan = _plan(inputs, how)
    # A forgotten --exclude or patient flag must not quietly replace the shards with leaky ones.
    origin = {
        "source": str(listing.source),
        "reading": spec.model_dump(exclude={"source"}, exclude_defaults=True),
        "exclude": sorted(str(path.absolute()) for path in exclude),
        "settings": how.model_dump(exclude={"max_rejected"}),
    }

    def before(to_do: list[Task]) -> None:
        if not overwrite:
            _refuse_to_replace(out, read_json_if_there(ledger.folder / "origin.json").get("origin"), origin)
        packing = [task.arguments["name"] for task in to_do if task.stage == "pack"]
        fresh = sum(len(inputs["shards"][name]) for name in packing if not (out / name).exists())
        require_space(out, fresh * how.size**2 * BYTES_A_PIXEL[how.format], "free some, or choose another --out")
        if to_do:
            write_json(ledger.folder / "origin.json", {"origin": origin})
            write_json(ledger.folder / "inputs" / f"{plan.shared['inputs']}.json", inputs)
            (out / INDEX).unlink(missing_ok=True)  # until it is written again, nothing will train on these shards
            say(f"Packing {counted(len(inputs['sources']), 'image')} into {counted(len(inputs['shards']), 'shard')}.")

    return start(out, ledger, plan, launch, Pool(launch.workers or min(cores(), 32), (), [MODULE]), before)


def _refuse_to_replace(out: Path, known: Json | None, origin: Json) -> None:
    is_foreign = known is None and any(out.glob("*.tar"))
    if is_foreign or (known != origin and (out / INDEX).exists()):
        raise InputError(
            f"{out} holds shards made with other images, settings or --exclude; "
            "choose another --out, or pass --overwrite."
        )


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


def _inputs(listing: Listing, excluded: list[Listing], how: Sharding) -> Json:
    entries = sorted(listing.entries, key=lambda entry: (entry.file, entry.name))
    missing = [[entry.name, NO_FILE] for entry in entries if not entry.file]
    if fault := too_many_rejected([NO_FILE] * len(missing), len(entries), how.max_rejected):
        raise InputError(f"{listing.source}: {fault}")
    sources = [Source(e.name, listing.path(e), e.patient, stamp_of(listing.path(e))) for e in entries if e.file]
    try_decoders([source.path for source in sources], how)
    for note in [*listing.notes, *(note for cohort in excluded for note in _exclusion_notes(listing, cohort))]:
        say(note)
    kept_out = [cohort.path(entry) for cohort in excluded for entry in cohort.entries if entry.file]
    return {
        "sources": sources,
        "shards": lay_out(sources, how),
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


def _plan(inputs: Json, how: Sharding) -> Plan:
    name = key_of(inputs)
    key = key_of(REVISIONS["shard"], REVISIONS["prepare"], name, how.model_dump(exclude={"max_rejected"}))
    scans = [
        Task(
            f"scan/{kind}/{start // size}",
            "scan",
            key_of(key, kind, start),
            "scan",
            (),
            {"kind": kind, "rows": [start, start + size]},
        )
        for kind, size in (("sources", HASH_CHUNK), ("excluded_files", DECODE_CHUNK))
        for start in range(0, len(inputs[kind]), size)
    ]
    select = Task("select", "select", key_of(key, "select"), "select", ("scan",))
    packs = [
        Task(f"pack/{tar}", "pack", key_of(key, tar), "pack", ("select",), {"name": tar}) for tar in inputs["shards"]
    ]
    index = Task("index", "index", key_of(key, "index", how.max_rejected), "index", ("select", "pack"))
    return Plan(
        MODULE, STAGES, [*scans, select, *packs, index], {"inputs": name, "key": key, "settings": how.model_dump()}
    )
