"""`doctor` on real ranks, and what it says when one hangs."""

import os
import re
from pathlib import Path

import pytest
from support import uwfmil

from uwfmil.workflows.trial import plan
from uwfmil.workflows.trial.watch import Position, describe_hang

SUBJECTS = ["Ranks", "All-reduce", "Steps", "Steps", "Resume"]
# Ranks import this at their start. It stands in for the checks, so that no rank need import torch.
FAULTY_CHECKS = """
import os, sys, time, types

class RankChecks:
    def __init__(self, device, count, folder, watch):
        self.watch = watch

    def findings(self):
        yield True, "Ranks", "two"
        self.watch.mark("in the all-reduce")
        if os.environ["RANK"] == "1":
            {fault}
        self.watch.mark("waiting for the other ranks")
        time.sleep(600)

sys.modules["uwfmil.workflows.trial.rank_checks"] = types.SimpleNamespace(RankChecks=RankChecks)
"""


@pytest.mark.xdist_group("slurm")
def test_ranks_on_two_nodes_of_slurm(cluster, monkeypatch):
    monkeypatch.setattr(plan, "SECONDS", 500)  # the suite may be sharing two cores
    Path("cluster.toml").write_text("[stages.doctor]\ncpus = 2\nmemory_gb = 2")
    lines = uwfmil("doctor", "--gpu", "--processes=1", "--nodes=2", "--slurm").out.splitlines()[1:]
    assert [line.split()[:2] for line in lines] == [["ok", subject] for subject in SUBJECTS]
    assert "with 1 loader a rank: gradients 0.0% from an unbroken run" in lines[-1]
    assert not list(Path("runs/doctor/state/trial").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "seconds", "expected"),
    [
        ("time.sleep(600)", 6, r"no end after 6 s: the others were waiting for rank 1 on \S+ still in the all-reduce"),
        ("time.sleep(2); raise OSError('no link')", 60, r"rank 1 on \S+ failed while in the all-reduce: no link"),
    ],
)
def test_a_rank_that_hangs_or_fails_is_named(monkeypatch, tmp_path, fault, seconds, expected):
    Path("sitecustomize.py").write_text(FAULTY_CHECKS.format(fault=fault))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(plan, "SECONDS", seconds)
    *earlier, last = uwfmil("doctor", "--gpu", "--processes=2", expect=1).out.splitlines()
    assert earlier == ["ok  Ranks        two"]
    assert last.startswith("no  Trial") and re.search(expected, last)


def at(rank, marks=5, line="step.py:50", seconds=100):
    return Position(rank, f"node{rank // 2}", marks, "resuming", line, seconds)


@pytest.mark.parametrize(
    ("positions", "expected"),
    [
        ([at(0), at(2)], "rank 1 never started"),
        ([at(0), at(1), at(2, seconds=30)], "rank 2 on node1, stopped answering while resuming (step.py:50)"),
        ([at(0), at(1, marks=4), at(2)], "waiting for rank 1 on node0, still resuming"),
        ([at(0), at(1), at(2, line="loaders.py:9")], "s: rank 2 on node1, still resuming (loaders.py:9); rank 0 on"),
    ],
)
def test_the_rank_that_holds_the_others_up_comes_first(positions, expected):
    assert expected in describe_hang(positions, 3, 100)
    assert describe_hang(positions, 3, 200) == ""


@pytest.mark.parametrize(
    ("flags", "expected"),
    [(["--gpus=1000"], "torch sees"), (["--nodes=2"], "--nodes needs --slurm"), (["--gpus=0"], "1 or more")],
)
def test_ranks_that_cannot_be_had_are_refused_at_once(flags, expected):
    assert expected in uwfmil("doctor", "--gpu", *flags, expect=2).err
    assert not Path("runs").exists()
