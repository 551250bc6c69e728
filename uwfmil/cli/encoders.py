"""The command that makes an encoder."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from uwfmil.cli.options import Device, LaunchFlags, Out, count_option, given, set_option
from uwfmil.core.messages import counted, say


def pretrain(
    where: LaunchFlags,
    recipe: Annotated[Path | None, Argument(metavar="RECIPE", help="A file of settings, if not the paper's.")] = None,
    shards: Annotated[Path, Option(metavar="DIR", help="What `uwfmil shard` wrote.")] = Path("shards"),
    gpus: Annotated[int | None, count_option("GPUs on each node (default: 1).")] = None,
    nodes: Annotated[int, count_option("Nodes, with --slurm.")] = 1,
    processes: Annotated[int | None, count_option("Ranks on each node, on the CPU.")] = None,
    model: Annotated[Literal["tiny", "small", "base", "large"] | None, Option(help="The ViT (default: small).")] = None,
    init: Annotated[str | None, Option(metavar="timm:NAME", help="Continue from a published ViT.")] = None,
    weights: Annotated[str | None, Option(metavar="FILE", help="A copy on disk of what --init names.")] = None,
    epochs: Annotated[int | None, count_option("The most passes over the images.")] = None,
    batch_size: Annotated[int | None, count_option("Crops a step, over all ranks.")] = None,
    tracker: Annotated[Literal["tensorboard", "wandb"] | None, Option(help="Also log to this.")] = None,
    device: Device = "auto",
    changes: Annotated[list[str] | None, set_option("learning_rate=1e-4")] = None,
    out: Out = Path("runs/pretrain"),
) -> None:
    """Pretrain a masked autoencoder on shards.

    uwfmil pretrain --gpus 4 --slurm
    """
    from uwfmil.core.config import parse_assignments
    from uwfmil.workflows.pretrain.plan import Hardware, load_recipe, run_pretraining

    flags = given(model=model, init=init, epochs=epochs, batch_size=batch_size, tracker=tracker)
    how = load_recipe(recipe, parse_assignments(changes or ()) | flags)
    if result := run_pretraining(how, shards, out, Hardware(gpus, processes, nodes), where.launch(device), weights):
        test = "undefined" if result["test_loss"] is None else f"{result['test_loss']:.5f}"
        print(
            f"Best of {counted(result['epochs'], 'epoch')}: epoch {result['best_epoch']}, with validation loss "
            f"{result['val_loss']:.5f} (predicting the mean: {result['val_loss_of_mean']:.5f}) and test loss {test}."
        )
        say(f"Use it with: uwfmil sweep --encoder {shlex.quote(str(out))}")
