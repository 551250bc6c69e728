"""Writes the encoder as a plain timm ViT: when a run ends, and each time that it has a new best."""

from contextlib import suppress
from pathlib import Path

from uwfmil.core.arrays import write_arrays
from uwfmil.core.files import Json, atomic_write, remove_partial_files
from uwfmil.core.tensors import to_arrays
from uwfmil.encoders.sources.pretrained import BEST_FILE, EPOCHS
from uwfmil.pretrain.backbone.adapters import merged_state
from uwfmil.pretrain.methods.pretext import Pretext
from uwfmil.pretrain.settings import Pretraining
from uwfmil.shards.index import Index


def write_encoder(pretext: Pretext, index: Index, path: Path, pooling: str | None = None) -> None:
    """`pooling` is the one that a probe preferred, if one did."""
    about = dict(pretext.recipe)
    about["pooling"] = pooling or about["pooling"]
    about["input"] = {"canvas": pretext.settings.canvas(index.canvas).size, **pretext.recipe["input"]}
    about["settings"] = pretext.settings.identity()
    about["shards"] = index.key
    write_arrays(path, to_arrays(merged_state(pretext.exported)), about, "encoder", durable=True)


def write_best(pretext: Pretext, index: Index, folder: Path, epoch: int, pooling: str | None) -> None:
    """Each best has a file of its own, so that a sweep of one is not disturbed by the next."""
    name = Path(EPOCHS, f"epoch-{epoch:03}.safetensors")
    remove_partial_files(folder / EPOCHS)
    write_encoder(pretext, index, folder / name, pooling)
    with suppress(OSError), atomic_write(folder / BEST_FILE) as draft:  # some file systems have no links
        draft.symlink_to(name)


def sweep_settings(settings: Pretraining, index: Index) -> Json:
    """The settings with which a sweep shows the encoder its images as they were shown here."""
    canvas = settings.canvas(index.canvas).model_dump(include={"size", "colour"}, exclude_defaults=True)
    changes = {f"images.{name}": value for name, value in canvas.items()}
    if settings.init and settings.normalise != "paper":
        changes["encode.normalise"] = settings.normalise
    return changes
