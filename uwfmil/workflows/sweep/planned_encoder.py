"""An encoder as the planner needs it: pinned and tried, or else still pretraining."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from uwfmil.cluster.ledger import STATE, Ledger
from uwfmil.cluster.status import is_active
from uwfmil.core.errors import InputError
from uwfmil.core.files import read_json_if_there
from uwfmil.core.keys import key_of
from uwfmil.core.messages import say
from uwfmil.encoders.pinning import pin
from uwfmil.encoders.presets import preset
from uwfmil.encoders.sources.pretrained import RUN_FILE
from uwfmil.encoders.sources.registry import identity_of, source_of
from uwfmil.encoders.trial import checked_weights
from uwfmil.encoders.weights import Weights
from uwfmil.method import Method
from uwfmil.pretrain.probe.images import probe_behind
from uwfmil.shards import PRIVATE
from uwfmil.shards.index import INDEX, read_index
from uwfmil.shards.sources import SOURCE_MAP
from uwfmil.workflows.pretrain.step import planned_run


class PlannedEncoder(NamedTuple):
    """An encoder's weights, the id that names them in task keys, and what their pretraining has seen."""

    weights: Weights
    weights_id: str
    awaited_folder: str  # the state folder of a pretrain run that has yet to write them, if there is one
    shards: str | None  # the shard set that they were pretrained on, if a cohort can be compared with it
    probe: tuple[Path, str] | None  # the run that has a record of its probe's images, and that record's hash


def plan_encoder(wanted: Weights, methods: Iterable[Method], cache: Path) -> PlannedEncoder:
    """Fetches and hashes the weights, and refuses them if they cannot do what one of the methods needs."""
    uses = [method.encoder_use for method in methods]
    source = source_of(wanted)
    if any(use.needs_tokens for use in uses):
        source.require_tokens(wanted)
    run_folder = source.run_folder(wanted)
    run_id = read_json_if_there(run_folder / RUN_FILE).get("id") if run_folder else None

    if run_folder and run_id and not Path(wanted.path).exists():
        if not is_active(run_folder / STATE):
            raise InputError(
                f"The pretrain run {wanted.name} stopped before it ended; repeat its command to resume it."
            )
        say(f"{wanted.name} is still pretraining; its tasks will wait for it.")
        weights = wanted
        weights_id = run_id
        awaited_folder = str(run_folder / STATE)
    else:
        weights = checked_weights(pin(wanted, cache), uses, cache)
        weights_id = _weights_id(weights, run_folder, run_id)
        awaited_folder = ""
    shards = _pretraining_shards(wanted.name, run_folder)
    return PlannedEncoder(weights, weights_id, awaited_folder, shards, probe_behind(run_folder))


def _weights_id(weights: Weights, run_folder: Path | None, run_id: str | None) -> str:
    """A sweep files its choice of precision under this id, so its form must stay as it is."""
    if run_folder and run_id:
        # While the file is the one that the run wrote, tasks that were queued before the run ended keep their keys.
        written = Ledger(run_folder / STATE).result(run_id).get("sha256")
        if written == weights.sha256:
            return run_id
    if weights.pooling and not run_folder and not preset(weights.name):
        return key_of(identity_of(weights), weights.pooling)
    return key_of(identity_of(weights))


def _pretraining_shards(name: str, run_folder: Path | None) -> str | None:
    run = planned_run(run_folder) if run_folder else None
    if run is None:
        return None
    index = read_index(run.shards) if (run.shards / INDEX).is_file() else None
    if index and index.is_foreign:
        say(f"{name} trained on another tool's shards, so overlap with them cannot be checked.")
        return None
    if index and index.key == run.index and (run.shards / PRIVATE / SOURCE_MAP).is_file():
        return str(run.shards)
    say(f"The shards that {name} trained on have moved or changed, so overlap with them cannot be checked.")
    return None
