"""The commands that set a project up."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from uwfmil.cli.options import Out, ProfileFile
from uwfmil.core.messages import say


def demo(out: Out = Path("runs/demo")) -> int:
    """Run the whole pipeline on generated images.

    uwfmil demo --out runs/demo
    """
    from uwfmil.cli.main import run
    from uwfmil.commands.demo import prepare_demo

    for command in prepare_demo(out):
        say(f"\n$ uwfmil {shlex.join(command)}")
        if code := run(command):
            return code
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
) -> int:
    """Say what works on this machine, or on a GPU.

    uwfmil doctor --gpu --slurm
    """
    from uwfmil.commands.doctor import examine, try_gpu

    is_trial, all_work = gpu or slurm, True
    for works, subject, text in try_gpu(profile, slurm) if is_trial else examine(profile):
        print(f"{'ok' if works else 'no':4}{subject:13}{text}", flush=True)
        all_work &= works
    return int(is_trial and not all_work)
