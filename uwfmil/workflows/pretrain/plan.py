"""Checks what a pretrain run is asked for, and starts it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from uwfmil.cluster.graph import Plan, Task
from uwfmil.cluster.local import Pool
from uwfmil.cluster.status import is_active
from uwfmil.cohort.settings import Dataset
from uwfmil.core.arrays import is_whole
from uwfmil.core.config import merged, nested, read_toml, validated
from uwfmil.core.errors import InputError, listed, require_extra
from uwfmil.core.files import DamagedFile, Json
from uwfmil.core.messages import counted, say
from uwfmil.encoders.pinning import pin
from uwfmil.encoders.sources.pretrained import CHECKPOINT, ENCODER_FILE, would_overwrite
from uwfmil.encoders.sources.registry import parse_encoder, source_of
from uwfmil.encoders.trial import checked_weights
from uwfmil.encoders.weights import Weights
from uwfmil.imaging.settings import Images
from uwfmil.pretrain.loop.compiling import compile_fault
from uwfmil.pretrain.methods.registry import METHODS_FROM_SCRATCH
from uwfmil.pretrain.probe.images import Probed, record_probed
from uwfmil.pretrain.settings import DEFAULT_TEACHER, Pretraining
from uwfmil.shards.foreign import find_tars, index_foreign
from uwfmil.shards.index import (
    STATE_FOLDER,
    Index,
    describe_damage,
    find_damage,
    has_own_index,
    is_own_set,
    read_index,
)
from uwfmil.workflows.hardware import Hardware
from uwfmil.workflows.launch import Launch, raise_if_failed, start
from uwfmil.workflows.outputs import ledger_for
from uwfmil.workflows.pretrain.defaults import default_method, suited_to_length
from uwfmil.workflows.pretrain.probing import choose_probe
from uwfmil.workflows.pretrain.run_folder import (
    begun_run,
    choose_run_id,
    has_begun,
    run_identity,
    with_groups_of_run,
    write_run,
)
from uwfmil.workflows.pretrain.step import PretrainStep

FOREIGN_INDEX_FOLDER = "shards"  # under a run's state


def load_recipe(path: Path | None, overrides: Mapping[str, Any], out: Path | None = None) -> Pretraining:
    """The settings of a recipe file and the command line. A run that has begun in `out` can supply some defaults."""
    where = str(path or "Settings")
    recipe = read_toml(path, "study") if path else {}
    content = merged(_with_probe_table(recipe), _with_probe_table(nested(overrides)))
    if "probe" in content:
        if not content["probe"].get("source"):
            raise InputError("Columns and classes describe the probe's data; name that with --probe DATA.")
        content["probe"] = validated(Dataset, content["probe"], f"{where}: probe")
    run = begun_run(out) if out and out.is_dir() else {}
    for name in run.get("kept_settings", ()):
        content.setdefault(name, run["identity"][name])
    if "method" not in content:
        content["method"] = default_method(content)
    return validated(Pretraining, content, where)


def _with_probe_table(content: Json) -> Json:
    """A path alone is short for a table with that source."""
    if isinstance(content.get("probe", {}), dict):
        return content
    return content | {"probe": {"source": content["probe"]}}


def run_pretraining(
    settings: Pretraining, shards: Path, out: Path, hardware: Hardware, launch: Launch, weights: str | None = None
) -> Json | None:
    """The run's summary, or None if it has only been shown or queued."""
    device = hardware.choose_device(launch)
    ledger = ledger_for(out, PretrainStep)
    index = _open_shards(shards, settings, ledger.folder / FOREIGN_INDEX_FOLDER)
    if settings.tracker:
        require_extra(settings.tracker, settings.tracker, f"The tracker {settings.tracker}")
    if settings.unused():
        say(f"Warning: this run does not read {listed(settings.unused())}; check --method, --init and --probe.")
    settings = suited_to_length(settings, index.count("train"))
    init = _initial_weights(settings, weights)
    teacher = _teacher_weights(settings)
    if init:
        taught = f", from the teacher {teacher.name}" if teacher else ""
        say(f"{init.name} is trained by the method {settings.method}{taught}.")

    probe = None
    probed = []
    if settings.probe:
        probe, own_probed = choose_probe(settings.probe, settings.probe_images, settings.canvas(index.canvas))
        probe = with_groups_of_run(out, probe)
        probed.append(own_probed)
    for earlier in filter(None, (init, teacher)):
        inherited = Probed.read(source_of(earlier).run_folder(earlier))
        if inherited:
            probed.append(inherited)

    identity = run_identity(settings, index.key, init, teacher, probe)
    run_id = choose_run_id(out, identity, launch.dry_run)
    if index.is_foreign and has_begun(out):
        _require_same_foreign_shards(out, index)
    step = PretrainStep(
        id=run_id,
        settings=settings,
        shards=index.folder,
        index=index.key,
        init=init,
        device=device,
        ranks=hardware.ranks,
        nodes=hardware.nodes,
        probe=probe,
        teacher=teacher,
    )

    def before_start(to_do: list[Task]) -> None:
        if to_do and is_whole(out / ENCODER_FILE, "encoder") and not (out / CHECKPOINT).exists():
            raise would_overwrite(out)
        if to_do and settings.compile:
            _try_compiling(launch)
        write_run(out, run_id, identity)
        if index.is_foreign:
            index.write()
        record_probed(out, probed)

    if not start(out, ledger, Plan.of([step]), launch, Pool(), before_start):
        return None
    raise_if_failed(out)
    return ledger.result(run_id)


def _try_compiling(launch: Launch) -> None:
    say("Trying torch.compile here first.")
    fault = compile_fault("cpu" if launch.slurm else launch.checked_device())
    if not fault:
        return
    # A job's own set-up can bring a compiler that this node lacks.
    job_may_have_one = launch.slurm and (launch.cluster().setup or launch.cluster().python)
    if not job_may_have_one:
        raise InputError(f"torch.compile does not work here ({fault}); install gcc and g++, or --set compile=false.")
    say(f"Warning: torch.compile does not work here ({fault}). If it fails in the job too, that goes on without it.")


def _open_shards(shards: Path, settings: Pretraining, foreign_index_folder: Path) -> Index:
    canvas = settings.model_dump(include={"size", "colour"}, exclude_none=True)
    foreign_tars = [] if is_own_set(shards) else find_tars(shards)
    if foreign_tars:
        index = index_foreign(foreign_tars, Images(**canvas), foreign_index_folder)
        tars = counted(len(foreign_tars), "tar")
        say(f"{tars} of another tool: {index.describe_counts()}; {index.canvas.size} px, {index.canvas.colour}.")
        remedy = "names like test, val, dev, eval and holdout keep a tar out of training, so add or rename some"
    else:
        index = _open_own_shards(shards, settings.colour)
        remedy = "shard more of them"
    for split in ("train", "val"):
        if not index.count(split):
            raise InputError(f"{shards} has no {split} images; {remedy}.")
    return index


def _open_own_shards(shards: Path, colour: str | None) -> Index:
    index = read_index(shards)
    if _is_being_sharded(shards):
        raise InputError(f"`uwfmil shard` is still at work in {shards}, and may replace its shards; wait for it.")
    damage = find_damage(index, thorough=False)
    if damage:
        raise InputError(describe_damage(damage))
    if colour and index.canvas.colour not in (colour, "rgb"):  # any colour can be made from rgb, and from no other
        raise InputError(f"{shards} has its own colour; change that with `uwfmil shard --set colour=...`.")
    return index


def _is_being_sharded(shards: Path) -> bool:
    try:
        return is_active(shards / STATE_FOLDER)
    except (DamagedFile, PermissionError):  # the private folder is not needed here, and may be closed to this user
        return False


def _require_same_foreign_shards(out: Path, index: Index) -> None:
    """The index's key covers the tars' names and headers. A run also depends on their splits and their content."""
    if not has_own_index(index.folder):
        return
    before = read_index(index.folder)
    if [(shard.split, shard.count) for shard in before.shards] != [
        (shard.split, shard.count) for shard in index.shards
    ]:
        raise InputError(
            f"The run in {out} split these tars in another way ({before.describe_counts()}), so it may have trained "
            "on images that are held out; choose another --out."
        )
    if before.about.get("samples", index.about["samples"]) != index.about["samples"]:
        raise InputError(f"The images in these tars have changed since the run in {out} began; choose another --out.")


def _initial_weights(settings: Pretraining, path: str | None) -> Weights | None:
    """Those that --init names. `path` is a copy of them on disk."""
    if settings.init:
        return _pinned_vit("--init", settings.init, path)
    if settings.method not in METHODS_FROM_SCRATCH:
        raise InputError(
            f"--method {settings.method} needs a ViT to train; name a small one, like --init hf:facebook/dinov2-small."
        )
    if path:
        raise InputError("--weights are those of the model that --init names; give both.")
    return None


def _teacher_weights(settings: Pretraining) -> Weights | None:
    if settings.method != "distil":
        return None
    return _pinned_vit("--teacher", settings.teacher or DEFAULT_TEACHER, None)


def _pinned_vit(flag: str, name: str, path: str | None) -> Weights:
    wanted = parse_encoder(name, Path.cwd())
    try:
        source_of(wanted).require_tokens(wanted)
    except InputError:
        raise InputError(f"{flag} takes a ViT, and {name} is not one; try vit-b-dinov3.") from None
    if path:
        wanted = wanted.model_copy(update={"path": str(Path(path).absolute())})
    return checked_weights(pin(wanted), [], None)
