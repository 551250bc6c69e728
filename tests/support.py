"""Running the command line, and small generated inputs."""

import contextlib
import io
import json
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import typer

from uwfmil.cli.main import app, main
from uwfmil.cohort.example import Example, ImageFile
from uwfmil.cohort.synthetic import GRADES, write_cohort
from uwfmil.core.arrays import write_arrays
from uwfmil.core.errors import InputError
from uwfmil.core.spreadsheet import read_csv
from uwfmil.core.tensors import to_arrays
from uwfmil.encoders.pinning import pin
from uwfmil.encoders.sources.registry import parse_encoder
from uwfmil.targets.registry import TARGETS

__all__ = ["InputError", "write_cohort"]

ROOT = Path(__file__).parents[1]
CLASSES = ("--classes", ",".join(GRADES))
# Four tiles a bag, and a few epochs.
SMALL = ("--set=images.size=420", "--set=head.epochs=4", "--set=report.resamples=100", "--device=cpu")


class Ran(NamedTuple):
    code: int
    out: str
    err: str


def uwfmil(*arguments, expect=0):
    """In this process, which saves starting Python. Workers, ranks and jobs are real processes all the same."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["uwfmil", *map(str, arguments)]),
        mock.patch("signal.signal"),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        code = main()
    assert code == expect, err.getvalue()
    return Ran(code, out.getvalue(), err.getvalue())


def spawn(*arguments):
    command = [sys.executable, "-m", "uwfmil", *map(str, arguments)]
    # A shell's background jobs ignore Ctrl-C, and their children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def children(process):
    """The ids of the workers or ranks that a spawned command has started."""
    return [
        int(pid) for path in Path(f"/proc/{process.pid}/task").glob("*/children") for pid in path.read_text().split()
    ]


def wait_for(condition, what, seconds=240):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value


def status(folder):
    return json.loads(uwfmil("status", folder, "--json").out)


def predictions(folder):
    """As text, so equal means equal in every digit."""
    rows = read_csv(Path(folder) / "predictions.csv")
    assert rows
    return rows


def stamps(folder, pattern="*.safetensors"):
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob(pattern)}


def pinned(name, path=None):
    wanted = parse_encoder(name, Path.cwd())
    return pin(wanted.model_copy(update={"path": str(path)}) if path else wanted)


def write_encoder(folder, seed=0):
    """A pretrain run's folder, with generated weights."""
    from uwfmil.pretrain.methods.pretext import build_pretext
    from uwfmil.pretrain.settings import Pretraining

    torch.manual_seed(seed)
    mae = build_pretext(Pretraining(model="tiny"), None, channels=1)
    about = {**mae.recipe, "input": {"mean": 0.5, "std": 0.5}}
    write_arrays(folder / "encoder.safetensors", to_arrays(mae.encoder.state_dict()), about, "encoder")
    return folder


def cosine(one, other):
    return torch.nn.functional.cosine_similarity(torch.as_tensor(one), torch.as_tensor(other), dim=-1)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def target(task, classes):
    return TARGETS[task]([str(number) for number in range(classes)])


def score(task, scored):
    return target(task, scored.probabilities.shape[1]).score(scored)


def parsed(command, *arguments):
    """The values that a command would be run with."""
    return typer.main.get_command(app).commands[command].make_context(command, list(arguments)).params


def numbered_example(number, label, patient="", split=""):
    """One whose image is never read."""
    image = ImageFile(f"{number}", f"/{number}")
    return Example((image,), label, patient, split=split, row=number + 2, order=f"{number}")
