"""The `pretrain` command."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from uwfmil.cli.options import Device, LabelFlags, LaunchFlags, Out, count_option, given, name_option, set_option
from uwfmil.core.messages import say


@dataclass
class ProbeFlags(LabelFlags):
    """The flags that describe the labelled images of --probe."""

    targets: Annotated[list[str] | None, Option("--target", metavar="COLUMN", help="The column to predict.")] = None
    split_column: Annotated[str | None, name_option("The table's column of train, val and test.")] = None
    classes: Annotated[str | None, Option(metavar="A,B", help="In order, lowest or negative first.")] = None
    task: Annotated[str | None, Option(metavar="KIND", help="binary, graded or multiclass.")] = None
    preset: Annotated[Literal["mmrdr", "deepdrid", "tumour"] | None, Option(help="A public data set's layout.")] = None


def pretrain(
    launch_flags: LaunchFlags,
    labels: ProbeFlags,
    recipe: Annotated[Path | None, Argument(metavar="RECIPE", help="A file of settings, if not the paper's.")] = None,
    shards: Annotated[Path, Option(metavar="DIR", help="A WebDataset: a folder, or 'a/{0..9}.tar'.")] = Path("shards"),
    method: Annotated[str | None, Option(metavar="NAME", help="mae, dino or distil (default: by --init).")] = None,
    probe: Annotated[str | None, Option(metavar="DATA", help="Labelled images to score after each epoch.")] = None,
    gpus: Annotated[int | None, count_option("GPUs on each node (default: 1).", limit=1024)] = None,
    nodes: Annotated[int, count_option("Nodes, with --slurm.", limit=1024)] = 1,
    processes: Annotated[int | None, count_option("Ranks on each node, on the CPU.", limit=1024)] = None,
    model: Annotated[Literal["tiny", "small", "base", "large"] | None, Option(help="The ViT (default: small).")] = None,
    init: Annotated[str | None, Option(metavar="ENCODER", help="Adapt this ViT, named as for a sweep.")] = None,
    teacher: Annotated[str | None, Option(metavar="ENCODER", help="For distil (default: DINOv2-base).")] = None,
    weights: Annotated[str | None, Option(metavar="FILE", help="A copy on disk of what --init names.")] = None,
    epochs: Annotated[int | None, count_option("The maximum number of passes over the images.")] = None,
    batch_size: Annotated[int | None, count_option("Crops a step, over all ranks.")] = None,
    tracker: Annotated[Literal["tensorboard", "wandb"] | None, Option(help="Also log to this.")] = None,
    device: Device = "auto",
    changes: Annotated[list[str] | None, set_option("learning_rate=1e-4")] = None,
    out: Out = Path("runs/pretrain"),
) -> None:
    """Pretrain an encoder on shards, or adapt one to them. The flags for columns and labels describe --probe.

    uwfmil pretrain --init vit-b-dinov3 --probe grades.csv --gpus 4 --slurm
    """
    from uwfmil.core.config import merged, nested, parse_assignments
    from uwfmil.pretrain.verdicts import describe_run
    from uwfmil.workflows.hardware import Hardware
    from uwfmil.workflows.pretrain.plan import load_recipe, run_pretraining

    flags = given(method=method, model=model, init=init, teacher=teacher)
    flags |= given(epochs=epochs, batch_size=batch_size, tracker=tracker)
    probe_settings = labels.settings(probe)
    if probe_settings:
        flags["probe"] = probe_settings
    assignments = nested(parse_assignments(changes or ()))
    settings = load_recipe(recipe, merged(assignments, flags), out)

    hardware = Hardware(gpus, processes, nodes)
    summary = run_pretraining(settings, shards, out, hardware, launch_flags.launch(device), weights)
    if not summary:  # it was only shown, or queued
        return
    print(describe_run(summary))
    sweep_command = ["uwfmil", "sweep", "--encoder", str(out)]
    sweep_command += [f"--set={name}={value}" for name, value in summary.get("sweep_settings", {}).items()]
    say(f"Use it with: {shlex.join(sweep_command)}")
