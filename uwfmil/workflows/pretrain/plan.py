"""Checks what a pretrain run is asked for, and starts it."""

import json
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from uwfmil.cluster.graph import Plan
from uwfmil.cluster.ledger import Ledger
from uwfmil.cluster.local import Pool
from uwfmil.cluster.status import is_active
from uwfmil.cohort.folders import make_picture_folder
from uwfmil.core.config import merged, nested, read_toml, validated
from uwfmil.core.errors import InputError, listed, require_extra
from uwfmil.core.files import Json, read_json_if_there, versioned, write_once
from uwfmil.core.machine import gpu_names
from uwfmil.encoders.pinning import pin
from uwfmil.encoders.sources.pretrained import RUN_FILE
from uwfmil.encoders.sources.registry import parse_encoder
from uwfmil.encoders.weights import Weights
from uwfmil.pretrain.settings import Pretraining
from uwfmil.shards.index import Index, damaged, faults, read_index
from uwfmil.workflows.launch import Launch, conclude, start
from uwfmil.workflows.outputs import ledger_for
from uwfmil.workflows.pretrain.step import PretrainStep


class Hardware(NamedTuple):
    gpus: int | None = None  # on each node
    processes: int | None = None
    nodes: int = 1


def load_recipe(path: Path | None, overrides: Mapping[str, Any]) -> Pretraining:
    content = merged(read_toml(path, "study") if path else {}, nested(overrides))
    return validated(Pretraining, content, str(path or "Settings"))


def run_pretraining(
    how: Pretraining, shards: Path, out: Path, hardware: Hardware, launch: Launch, weights: str | None = None
) -> Json | None:
    """Its summary, once it has run to its end."""
    device, ledger, index = _device(hardware, launch), ledger_for(out, PretrainStep), _sound_index(shards)
    if how.tracker:
        require_extra(how.tracker, how.tracker, f"The tracker {how.tracker}")
    init = _initial_weights(how, weights)
    identity = {**how.science(), "shards": index.key, "init weights": init.sha256 if init else None}
    run = _run_id(out, ledger, identity, launch.dry_run)
    ranks = hardware.gpus or hardware.processes or 1
    step = PretrainStep(
        id=run,
        how=how,
        shards=index.folder,
        index=index.key,
        init=init,
        device=device,
        ranks=ranks,
        nodes=hardware.nodes,
    )
    if not start(out, ledger, Plan.of([step]), launch, Pool(), lambda _: None):
        return None
    conclude(out)
    return ledger.read("done", run)["result"]


def _device(hardware: Hardware, launch: Launch) -> str:
    gpus, processes, nodes = hardware
    device = launch.checked_device()
    if (gpus and (processes or launch.device == "cpu")) or (processes and launch.device == "cuda"):
        raise InputError("--gpus N is for GPUs and --processes N for --device cpu; give one or the other.")
    if nodes > 1 and not launch.slurm:
        raise InputError("--nodes needs --slurm, which starts the ranks on the other nodes; add it.")
    device = "cuda" if gpus else "cpu" if processes else device
    if not launch.slurm and device != "cpu":
        found = len(gpu_names())
        if found < (gpus or 0):
            raise InputError(
                f"--gpus {gpus} was asked for, and torch sees {found} here; use --slurm, fewer, or --device cpu."
            )
        device = "cuda" if found else "cpu"
    return device


def _sound_index(shards: Path) -> Index:
    index = read_index(shards)
    if found := faults(index, thorough=False):
        raise InputError(damaged(found))
    for split in ("train", "val"):
        if not index.count(split):
            raise InputError(f"{shards} has no {split} images; shard more of them.")
    return index


def _initial_weights(how: Pretraining, path: str | None) -> Weights | None:
    if not how.init:
        if path:
            raise InputError("--weights are those of the model that --init names; give both.")
        return None
    wanted = parse_encoder(how.init, Path.cwd())
    if wanted.library != "timm":
        raise InputError(f"--init takes a timm ViT, and {how.init} is not one; try timm:vit_small_patch16_224.dino.")
    return pin(wanted.model_copy(update={"path": str(Path(path).absolute()) if path else ""}))


def _run_id(out: Path, ledger: Ledger, identity: Json, dry_run: bool) -> str:
    """The same for every resume. A sweep that waits for this run knows it by its id."""
    known = read_json_if_there(out / RUN_FILE)
    if known.get("identity") == identity:
        return str(known["id"])
    if any(out.glob("*.safetensors")) or is_active(ledger.folder):
        before = known.get("identity", {})
        changed = [
            name if name in ("shards", "init weights") else f"{name}, which was {before.get(name)}"
            for name in identity
            if before.get(name) != identity[name]
        ]
        raise InputError(
            f"{out} holds a run with other settings ({listed(changed, 4)}); "
            "repeat those to resume it, or choose another --out."
        )
    run = secrets.token_hex(12)
    if dry_run:
        return run
    make_picture_folder(out)
    if known:
        (out / RUN_FILE).unlink()
    write_once(out / RUN_FILE, json.dumps(versioned("state", {"id": run, "identity": identity})))
    return _run_id(out, ledger, identity, dry_run)  # of two who start at once, the first one's id stands
