"""`uwfmil init`: a commented study file and cluster profile."""

from importlib.resources import files
from pathlib import Path

from uwfmil.core.files import write_text
from uwfmil.core.messages import say

STARTERS = ("uwfmil.toml", "cluster.toml")


def write_starters(folder: Path) -> None:
    for name in STARTERS:
        if (folder / name).exists():
            say(f"Kept {folder / name}, which is already there.")
        else:
            write_text(folder / name, files("uwfmil.commands").joinpath("starters", name).read_text(encoding="utf-8"))
            say(f"Wrote {folder / name}.")
