"""Runs a sweep's tasks. Those that need torch or matplotlib are imported only when one runs."""

import time
from pathlib import Path

from uwfmil.cluster.attempt import Context, Outcome
from uwfmil.cluster.graph import Task
from uwfmil.cluster.status import is_active
from uwfmil.cohort.audit import audit_pixels, by_reason
from uwfmil.core.ahead import map_ahead
from uwfmil.core.arrays import DamagedFile
from uwfmil.core.errors import WorkError
from uwfmil.core.machine import cores
from uwfmil.features.cache import prepared_shelf
from uwfmil.features.prepare import Inspected, Manifest, inspect_image
from uwfmil.shards.sources import in_shards, overlap_note
from uwfmil.study.frozen import Frozen


def run_task(task: Task, context: Context) -> Outcome:
    frozen = Frozen(context.ledger, context.plan)
    if task.stage == "merge":
        from uwfmil.study.merge import merge_task

        return merge_task(frozen, task)
    try:
        if task.stage in ("encode", "head"):
            from uwfmil.study import device_tasks

            return getattr(device_tasks, task.stage)(frozen, task, context.stop)
        return {"prepare": _prepare, "split": _split, "weights": _weights}[task.stage](frozen, task, context)
    except (DamagedFile, FileNotFoundError) as error:
        # Slurm can start a task whose dependency it has forgotten, and scratch space gets purged.
        raise WorkError(f"An input is missing or cut short ({error}); run the command again to make it anew.") from None


def _prepare(frozen: Frozen, task: Task, context: Context) -> Outcome:
    images = frozen.method(task.arguments["method"]).images
    shelf = prepared_shelf(frozen.cache, images)
    samples = frozen.cohort(task.arguments["dataset"]).samples[slice(*task.arguments["rows"])]

    def prepare(path: str) -> Inspected:
        context.stop.check()
        return inspect_image(path, images, shelf)

    manifest = Manifest.of(map_ahead(prepare, [sample.path for sample in samples], min(cores(), 16)))
    manifest.write(frozen.manifest_path(task.key))
    stored = [shelf.path(fact["sha256"]) for fact in manifest.facts if "rejected" not in fact]
    return Outcome([frozen.manifest_path(task.key), *stored])


def _split(frozen: Frozen, task: Task, _: Context) -> Outcome:
    cohort = frozen.cohort(task.arguments["dataset"])
    manifest = Manifest.read([frozen.manifest_path(key) for key in task.arguments["manifests"]])
    places = {fact["path"]: place for place, fact in enumerate(manifest.facts)}
    order = [places[sample.path] for sample in cohort.samples]
    facts = [manifest.facts[place] for place in order]
    audit = audit_pixels(cohort, facts, manifest.signatures[order])
    audit.require_sound(task.arguments["dataset"])
    hashes, patients = [fact["sha256"] for fact in facts], [sample.patient for sample in cohort.samples]
    for encoder, shards in task.arguments["shards"].items():
        if seen := int(in_shards(Path(shards), hashes, patients, manifest.signatures[order]).sum()):
            audit.notes.append(overlap_note(f"The pretraining set of {encoder}", seen))
    frozen.keep_split(task.key, audit, facts)
    rejected = [f"Left out: {by_reason(reason for _, reason in audit.rejected)}; see rejected.csv."] * bool(
        audit.rejected
    )
    return Outcome([frozen.split_path(task.key)], result={"notes": rejected + audit.notes})


def _weights(frozen: Frozen, task: Task, context: Context) -> Outcome:
    """Waits without a GPU. It has to poll only where the pretrain run is not a Slurm job."""
    weights = frozen.weights(task.arguments["encoder"])
    while not Path(weights.path).exists() and is_active(Path(task.gate)):
        for _ in range(30):
            context.stop.check()
            time.sleep(1)
    if not Path(weights.path).exists():
        raise WorkError(f"The pretrain run {weights.name} ended without an encoder; resume it, then run this again.")
    return Outcome([Path(weights.path)])
