"""The folder that `uwfmil pretrain --out` names, and the identity of the run in it.

A run's identity is all that must stay the same for it to resume: its settings, shards, start, teacher and probe.
"""

import json
import secrets
from pathlib import Path

from uwfmil.cluster.ledger import STATE, Ledger
from uwfmil.cluster.status import is_active
from uwfmil.cohort.folders import make_picture_folder
from uwfmil.core.errors import InputError, listed
from uwfmil.core.files import Json, read_json, versioned, write_once
from uwfmil.core.ownership import OwnFiles
from uwfmil.encoders.sources.pretrained import BEST_FILE, CHECKPOINT, ENCODER_FILE, EPOCHS, RUN_FILE
from uwfmil.encoders.weights import Weights
from uwfmil.migrations.pretraining import upgrade_run
from uwfmil.pretrain.probe.images import PROBED_FILE, ProbeSet
from uwfmil.pretrain.settings import Pretraining
from uwfmil.workflows.pretrain.step import planned_run

HASHED_INPUTS = ("shards", "init weights", "teacher weights", "the probe's images")
OUTPUTS = (
    *(RUN_FILE, CHECKPOINT, ENCODER_FILE, BEST_FILE, str(PROBED_FILE)),
    *("metrics.jsonl", "loss.png", "reconstructions.png", "views.png"),
)


def run_identity(
    settings: Pretraining, shards_key: str, init: Weights | None, teacher: Weights | None, probe: ProbeSet | None
) -> Json:
    hashes = (
        shards_key,
        init.sha256 if init else None,
        teacher.sha256 if teacher else None,
        probe.key() if probe else None,
    )
    return settings.identity() | dict(zip(HASHED_INPUTS, hashes, strict=True))


def has_begun(out: Path) -> bool:
    """Whether the folder holds training that a run with another identity would destroy."""
    return any(out.glob("*.safetensors")) or is_active(out / STATE)


def begun_run(out: Path) -> Json:
    """The `id` and `identity` of the run that has begun in the folder, or nothing."""
    if not has_begun(out):
        return {}
    recorded = _read_run(out)
    if recorded:
        return recorded
    step = planned_run(out)  # the plan has both too
    if step is None or not step.id:
        return {}
    return {"id": step.id, "identity": run_identity(step.settings, step.index, step.init, step.teacher, step.probe)}


def with_groups_of_run(out: Path, probe: ProbeSet) -> ProbeSet:
    """A run keeps the groups that it began with, though the finding of repeats may have changed since.

    Its epochs' scores are compared with each other, so all must hold out the same images together.
    """
    step = planned_run(out) if has_begun(out) else None
    if step is None or step.probe is None or step.probe.hashes != probe.hashes:
        return probe
    return probe.model_copy(update={"groups": step.probe.groups})


def choose_run_id(out: Path, identity: Json, dry_run: bool) -> str:
    """It is the same for every resume. A sweep that waits for this run knows it by this id."""
    if has_begun(out):
        run = begun_run(out)
        _require_same_run(out, run, identity)
        return str(run["id"])

    _require_no_foreign_files(out)
    run = _read_run(out)
    if run and run["identity"] == identity:
        return str(run["id"])
    new_id = secrets.token_hex(12)
    if dry_run:
        return new_id

    make_picture_folder(out)
    if run:  # it never trained, so nothing is lost
        (out / RUN_FILE).unlink()
    write_run(out, new_id, identity)
    return choose_run_id(out, identity, dry_run)  # of two commands that start at once, the first one's id holds


def write_run(out: Path, run_id: str, identity: Json) -> None:
    """Unless a sound record is there already."""
    path = out / RUN_FILE
    text = json.dumps(versioned("state", {"id": run_id, "identity": identity}))
    write_once(path, text)
    if not _read_run(out):
        path.unlink()
        write_once(path, text)


def _read_run(out: Path) -> Json:
    """Nothing if run.json is absent, damaged or another tool's."""
    path = out / RUN_FILE
    try:
        is_own = json.loads(path.read_bytes())["format"] == "state"
    except (FileNotFoundError, IsADirectoryError, ValueError, LookupError, TypeError):
        return {}
    return upgrade_run(read_json(path)) if is_own else {}


def _require_same_run(out: Path, run: Json, identity: Json) -> None:
    if not run:
        raise InputError(f"{out} holds an encoder or a checkpoint, and no record of its run; choose another --out.")
    changed = []
    for name, value in identity.items():
        before = run["identity"].get(name)
        if value != before:
            changed.append(name if name in HASHED_INPUTS else f"{name}, which was {before}")
    if changed:
        raise InputError(
            f"{out} holds a run with other settings ({listed(changed, 4)}); "
            "repeat those to resume it, or choose another --out."
        )


def _require_no_foreign_files(out: Path) -> None:
    """A run writes its record before anything else. So in a folder with none, no file is a run's."""
    if _read_run(out) or Ledger(out / STATE).exists():
        return
    epochs = [str(path.relative_to(out)) for path in out.glob(f"{EPOCHS}/epoch-*.safetensors")]
    OwnFiles(out).require_replaceable([*OUTPUTS, *epochs, f"{EPOCHS}/epoch-000.safetensors"])
