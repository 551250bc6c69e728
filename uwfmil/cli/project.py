"""The commands that set a project up."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from uwfmil.cli.options import Out, ProfileFile, count_option
from uwfmil.core.messages import say


def demo(context: Context, out: Out = Path("runs/demo")) -> int:
    """Run the whole pipeline on generated images.

    uwfmil demo --out runs/demo
    """
    from uwfmil.commands.demo import prepare_demo

    uwfmil = context.find_root().command
    for arguments in prepare_demo(out):
        say(f"\n$ uwfmil {shlex.join(arguments)}")
        exit_status = uwfmil.main(arguments, "uwfmil", standalone_mode=False)
        if exit_status:
            return exit_status
    say("These scores are from synthetic images. To use your own, start with `uwfmil check`.")
    return 0


def init() -> None:
    """Write a commented study file and cluster profile.

    uwfmil init
    """
    from uwfmil.commands.starter import write_starters

    write_starters(Path())
    say("Point `source` at your data, then run `uwfmil check uwfmil.toml` and `uwfmil sweep`.")


def doctor(
    profile: ProfileFile = None,
    gpu: Annotated[bool, Option("--gpu", help="Run each fast path against its plain one, and time both.")] = False,
    slurm: Annotated[bool, Option("--slurm", help="Do that in a Slurm job, and wait for it.")] = False,
    gpus: Annotated[int | None, count_option("Try pretraining's ranks, on N GPUs of each node.", limit=1024)] = None,
    nodes: Annotated[int, count_option("Nodes for the ranks, with --slurm.", limit=1024)] = 1,
    processes: Annotated[int | None, count_option("Try ranks on the CPU, N on each node.", limit=1024)] = None,
) -> int:
    """Say what works on this machine, on a GPU, or on several.

    uwfmil doctor --gpu --gpus 4 --slurm
    """
    from uwfmil.commands.doctor import examine, try_gpu
    from uwfmil.workflows.hardware import Hardware

    hardware = Hardware(gpus, processes, nodes)
    is_trial = gpu or slurm or hardware.is_given
    findings = try_gpu(profile, slurm, hardware) if is_trial else examine(profile)
    all_work = True
    for finding in findings:
        verdict = "ok" if finding.works else "no"
        print(f"{verdict:4}{finding.subject:13}{finding.text}", flush=True)
        all_work &= finding.works
    # Outside a trial, a "no" is no failure: a login node has no GPU, and a laptop no Slurm.
    return int(is_trial and not all_work)
