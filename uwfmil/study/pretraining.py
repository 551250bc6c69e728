"""`uwfmil pretrain` as one task of several ranks."""

import json
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from uwfmil.cluster.attempt import Context, Outcome
from uwfmil.cluster.graph import Plan, Stage, Task
from uwfmil.cluster.ledger import Ledger
from uwfmil.cluster.local import Pool
from uwfmil.cluster.status import is_active
from uwfmil.cohort.folders import make_picture_folder
from uwfmil.core.config import merged, nested, read_toml, validated
from uwfmil.core.errors import InputError, listed, require_extra
from uwfmil.core.files import Json, read_json_if_there, versioned, write_once
from uwfmil.core.keys import hash_file
from uwfmil.core.machine import gpu_names
from uwfmil.core.settings import Pretraining
from uwfmil.models.names import ENCODER_FILE, RUN_FILE, Weights, parse_encoder
from uwfmil.models.weights import pin, verified
from uwfmil.shards.index import Index, damaged, faults, read_index
from uwfmil.study.launch import Launch, ledger_for, start


class Hardware(NamedTuple):
    gpus: int | None = None  # on each node
    processes: int | None = None
    nodes: int = 1


def load_recipe(path: Path | None, overrides: Mapping[str, Any]) -> Pretraining:
    content = merged(read_toml(path, "study") if path else {}, nested(overrides))
    return validated(Pretraining, content, str(path or "Settings"))


def pretrain(
    how: Pretraining, shards: Path, out: Path, hardware: Hardware, launch: Launch, weights: str | None = None
) -> bool:
    device, stage = _placement(hardware, launch)
    ledger, index = ledger_for(out, __name__), _sound_index(shards)
    if how.tracker:
        require_extra(how.tracker, how.tracker, f"The tracker {how.tracker}")
    init = _initial_weights(how, weights)
    identity = {**how.science(), "shards": index.key, "init weights": init.sha256 if init else None}
    run = _run_id(out, ledger, identity, launch.dry_run)
    shared = {"settings": how.model_dump(), "shards": str(index.folder), "index": index.key, "device": device}
    task = Task("pretrain", "pretrain", run, "pretrain", (), {"init": init.model_dump() if init else None})
    return start(out, ledger, Plan(__name__, {"pretrain": stage}, [task], shared), launch, Pool(), lambda _: None)


def _placement(hardware: Hardware, launch: Launch) -> tuple[str, Stage]:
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
    return device, Stage("ranks", gpu=device == "cuda", ranks=gpus or processes or 1, nodes=nodes)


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


def run_task(task: Task, context: Context) -> Outcome:
    from uwfmil.pretrain.ranks import Ranks
    from uwfmil.pretrain.train import Pretrainer

    shared, stage, out = context.plan.shared, context.plan.stages["pretrain"], context.ledger.folder.parent
    how, index = Pretraining(**shared["settings"]), read_index(Path(shared["shards"]))
    if index.key != shared["index"]:
        raise InputError(
            f"The shards in {index.folder} changed after this run was submitted; start it again in a new --out."
        )
    init = verified(Weights(**task.arguments["init"])) if task.arguments["init"] else None
    ranks = Ranks(how, shared["device"], stage.ranks * stage.nodes, out)
    summary = Pretrainer(out, index, how, init, ranks, context.stop).run()
    return (
        Outcome([out / ENCODER_FILE], result={**summary, "sha256": hash_file(out / ENCODER_FILE)})
        if ranks.rank == 0
        else Outcome()
    )
