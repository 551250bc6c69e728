"""Checks what a pretrain run is asked for, and starts it."""

import json
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from uwfmil.cluster.graph import Plan, Task
from uwfmil.cluster.ledger import STATE
from uwfmil.cluster.local import Pool
from uwfmil.cluster.status import is_active
from uwfmil.cohort.folders import make_picture_folder
from uwfmil.cohort.settings import Dataset
from uwfmil.core.arrays import is_whole
from uwfmil.core.config import merged, nested, read_toml, validated
from uwfmil.core.errors import InputError, listed, require_extra
from uwfmil.core.files import Json, read_json_if_there, versioned, write_once
from uwfmil.core.machine import gpu_names
from uwfmil.core.messages import counted, say
from uwfmil.encoders.pinning import pin
from uwfmil.encoders.sources.pretrained import CHECKPOINT, ENCODER_FILE, RUN_FILE, would_overwrite
from uwfmil.encoders.sources.registry import parse_encoder, source_of
from uwfmil.encoders.trial import checked_weights
from uwfmil.encoders.weights import Weights
from uwfmil.imaging.settings import Images
from uwfmil.pretrain.loop.compiling import compile_fault
from uwfmil.pretrain.probe.images import Probed, ProbeSet, record_probed
from uwfmil.pretrain.settings import Pretraining, with_first_defaults
from uwfmil.shards.foreign import find_tars, index_foreign
from uwfmil.shards.index import SPLITS, Index, damaged, faults, is_own_set, read_index
from uwfmil.workflows.launch import Launch, raise_if_failed, start
from uwfmil.workflows.outputs import ledger_for
from uwfmil.workflows.pretrain.probing import choose_probe
from uwfmil.workflows.pretrain.step import PretrainStep, planned_run

INPUTS = "shards", "init weights", "the probe's images"  # known in a run's identity by their hashes
FOREIGN = "shards"


class Hardware(NamedTuple):
    gpus: int | None = None  # on each node
    processes: int | None = None
    nodes: int = 1


def load_recipe(path: Path | None, overrides: Mapping[str, Any], out: Path | None = None) -> Pretraining:
    """A run in `out` that began in the first format keeps the defaults that it began with."""
    content, where = read_toml(path, "study") if path else {}, str(path or "Settings")
    content = merged(_with_probe_table(content), _with_probe_table(nested(overrides)))
    if "probe" in content:
        if not content["probe"].get("source"):
            raise InputError("Columns and classes describe the probe's data; name that with --probe DATA.")
        content["probe"] = validated(Dataset, content["probe"], f"{where}: probe")
    is_first_format = out and out.is_dir() and _is_under_way(out) and "method" not in _known_identity(out)
    return validated(Pretraining, with_first_defaults(content) if is_first_format else content, where)


def _with_probe_table(content: Json) -> Json:
    """A path alone is short for a table with that source."""
    is_table = isinstance(content.get("probe", {}), dict)
    return content if is_table else content | {"probe": {"source": content["probe"]}}


def run_pretraining(
    settings: Pretraining, shards: Path, out: Path, hardware: Hardware, launch: Launch, weights: str | None = None
) -> Json | None:
    """Its summary, once it has run to its end."""
    device, ledger = _device(hardware, launch), ledger_for(out, PretrainStep)
    index = _sound_index(shards, settings, ledger.folder / FOREIGN)
    if settings.tracker:
        require_extra(settings.tracker, settings.tracker, f"The tracker {settings.tracker}")
    if idle := settings.idle():
        say(f"Warning: this run does not read {listed(idle)}; check --method, --init and --probe.")
    init = _initial_weights(settings, weights)
    probe, probed = (
        choose_probe(settings.probe, settings.probe_images, index.canvas) if settings.probe else (None, None)
    )
    identity = _identity(settings, index.key, init, probe)
    run = _run_id(out, identity, launch.dry_run)
    step = PretrainStep(
        id=run,
        settings=settings,
        shards=index.folder,
        index=index.key,
        init=init,
        device=device,
        ranks=hardware.gpus or hardware.processes or 1,
        nodes=hardware.nodes,
        probe=probe,
    )

    def before(to_do: list[Task]) -> None:
        if to_do and is_whole(out / ENCODER_FILE, "encoder") and not (out / CHECKPOINT).exists():
            raise would_overwrite(out)
        if to_do and settings.compile:
            _try_compiling(launch)
        write_once(out / RUN_FILE, json.dumps(versioned("state", {"id": run, "identity": identity})))
        if index.is_foreign:
            index.write()
        inherited = Probed.read(source_of(init).run_folder(init)) if init else None
        record_probed(out, [part for part in (probed, inherited) if part])

    if not start(out, ledger, Plan.of([step]), launch, Pool(), before):
        return None
    raise_if_failed(out)
    return ledger.read("done", run)["result"]


def _device(hardware: Hardware, launch: Launch) -> str:
    gpus, processes, nodes = hardware
    device = launch.checked_device()
    if (gpus and (processes or launch.device == "cpu")) or (processes and launch.device == "cuda"):
        raise InputError("--gpus N is for GPUs and --processes N for --device cpu; give one or the other.")
    if nodes > 1 and not launch.slurm:
        raise InputError("--nodes needs --slurm, which starts the ranks on the other nodes; add it.")
    device = "cuda" if gpus else "cpu" if processes else device
    if gpus and not launch.slurm and (found := len(gpu_names())) < gpus:
        raise InputError(
            f"--gpus {gpus} was asked for, and torch sees {found} here; use --slurm, fewer, or --device cpu."
        )
    return device


def _try_compiling(launch: Launch) -> None:
    """A job's own set-up can bring a compiler that this node lacks."""
    say("Trying torch.compile here first.")
    if not (fault := compile_fault("cpu" if launch.slurm else launch.checked_device())):
        return
    if not (launch.slurm and (launch.cluster().setup or launch.cluster().python)):
        raise InputError(f"torch.compile does not work here ({fault}); install gcc and g++, or --set compile=false.")
    say(f"Warning: torch.compile does not work here ({fault}). If it fails in the job too, that goes on without it.")


def _sound_index(shards: Path, settings: Pretraining, foreign: Path) -> Index:
    """`foreign` is where the index of another tool's shards is kept."""
    canvas = settings.model_dump(include={"size", "colour"}, exclude_none=True)
    if not is_own_set(shards) and (tars := find_tars(shards)):
        index = index_foreign(tars, Images(**canvas), foreign)
        counts = ", ".join(f"{index.count(split):,} {split}" for split in SPLITS)
        say(f"{counted(len(tars), 'tar')} of another tool: {counts}; {index.canvas.size} px, {index.canvas.colour}.")
    else:
        index = read_index(shards)
        if found := faults(index, thorough=False):
            raise InputError(damaged(found))
        if wrong := [name for name, value in canvas.items() if value != getattr(index.canvas, name)]:
            raise InputError(f"{shards} has its own {wrong[0]}; change that with `uwfmil shard --set {wrong[0]}=...`.")
    for split in ("train", "val"):
        if not index.count(split):
            raise InputError(f"{shards} has no {split} images; shard more of them.")
    return index


def _initial_weights(settings: Pretraining, path: str | None) -> Weights | None:
    if not settings.init:
        if path:
            raise InputError("--weights are those of the model that --init names; give both.")
        return None
    wanted = parse_encoder(settings.init, Path.cwd())
    try:
        source_of(wanted).require_tokens(wanted)
    except InputError:
        raise InputError(f"--init takes a ViT, and {settings.init} is not one; try vit-b-dinov3.") from None
    return checked_weights(
        pin(wanted.model_copy(update={"path": str(Path(path).absolute())}) if path else wanted), [], None
    )


def _is_under_way(out: Path) -> bool:
    return any(out.glob("*.safetensors")) or is_active(out / STATE)


def _known_identity(out: Path) -> Json:
    return _known_run(out).get("identity", {})


def _identity(settings: Pretraining, index: str, init: Weights | None, probe: ProbeSet | None) -> Json:
    return settings.science() | dict(zip(INPUTS, (index, init and init.sha256, probe and probe.key()), strict=True))


def _known_run(out: Path) -> Json:
    """Its id and identity. If their file is lost, the plan has them too."""
    if known := read_json_if_there(out / RUN_FILE):
        return known
    step = planned_run(out) if _is_under_way(out) else None
    return (
        {"id": step.id, "identity": _identity(step.settings, step.index, step.init, step.probe)}
        if step and step.id
        else {}
    )


def _completed(identity: Json) -> Json:
    """With the settings that were added after it was written, as they must then have been."""
    settings = {name: value for name, value in identity.items() if name not in INPUTS}
    return Pretraining(**with_first_defaults(settings)).science() | dict.fromkeys(INPUTS) | identity


def _run_id(out: Path, identity: Json, dry_run: bool) -> str:
    """The same for every resume. A sweep that waits for this run knows it by its id."""
    known = _known_run(out)
    before = _completed(known.get("identity", {}))
    is_under_way = _is_under_way(out)
    if known and identity == (before if is_under_way else known["identity"]):
        return str(known["id"])
    if is_under_way and not known:
        raise InputError(f"{out} holds an encoder or a checkpoint, and no record of its run; choose another --out.")
    if is_under_way:
        changed = [
            name if name in INPUTS else f"{name}, which was {before[name]}"
            for name in identity
            if before[name] != identity[name]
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
    return _run_id(out, identity, dry_run)  # of two who start at once, the first one's id stands
