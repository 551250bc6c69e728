"""What a study asks of GPUs, and what it is found to have cost."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from in_process import module_without_workers  # noqa: F401
from support import CLASSES, ROOT, SMALL, predictions, status, uwfmil, wait_for, write_encoder

from uwfmil.cluster import meter
from uwfmil.cluster.graph import Task
from uwfmil.cluster.ledger import Ledger
from uwfmil.cluster.step import Needs
from uwfmil.core.spreadsheet import read_csv, write_csv
from uwfmil.features import node_copy
from uwfmil.pretrain.schedule import Schedule
from uwfmil.pretrain.settings import Pretraining


def table(name, count):
    rows = [{"image": f"{name}{n}.jpg", "label": n % 4} for n in range(count)]
    for row in rows:
        Path(row["image"]).touch()
    write_csv(Path(f"{name}.csv"), list(rows[0]), rows)
    return f"{name}.csv"


def preview(*flags):
    tasks, *scripts = uwfmil(*flags, "--slurm", "--dry-run").out.split("#!/bin/bash")
    return tasks, scripts


def gpu_jobs(tasks):
    return int(re.search(r"(\d+) GPU jobs?", tasks)[1])


@pytest.mark.slow
def test_the_papers_study_at_its_real_size_has_a_tenth_of_the_324_encode_jobs():
    study = re.sub(r"preset = .*\n|source = .*\n", "", (ROOT / "launch" / "paper.toml").read_text())
    for name, count in {"mmrdr": 10_404, "deepdrid": 256, "tumour": 1200}.items():
        study = study.replace(f"[datasets.{name}]\n", f'[datasets.{name}]\nsource = "{table(name, count)}"\n')
    for number, name in enumerate(sorted({*re.findall(r'"(vit-b-\w+|resnet\d+|../runs/pretrain)"', study)})):
        study = study.replace(f'"{name}"', f'"{write_encoder(Path(f"encoder{number}"), number)}"')
    Path("paper.toml").write_text(study)
    tasks, _ = preview("sweep", "paper.toml", "--set=variants.fine-tuned.finetune.cache=true")
    assert 18 < tasks.count("  encode/") <= 32


@pytest.mark.slow
def test_a_ridge_head_asks_for_no_gpu_and_the_rest_are_counted(encoder):
    flags = "--data", table("t", 10_000), "--encoder", encoder, "--seeds=1", "--set=variants.strong.recipe=strong"
    tasks, scripts = preview("sweep", *flags)
    assert (tasks.count("prepare/"), tasks.count("encode/")) == (16, 1)
    assert ["--gres=gpu:1" in script for script in scripts if "job-name=uwfmil-head" in script] == [True, False]
    assert gpu_jobs(tasks) == 6
    Path("cluster.toml").write_text("[stages.head]\npack = 5")
    assert gpu_jobs(preview("sweep", *flags)[0]) == 2
    assert gpu_jobs(preview("sweep", *flags, "--device=cpu")[0]) == 0


def test_every_attempt_counts_while_it_runs_and_however_it_ends(monkeypatch):
    clock, ledger = [0.0], Ledger(Path("state"))
    monkeypatch.setattr(meter, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(meter, "TICK_SECONDS", 0.01)
    ledger.folder.mkdir()
    task = Task("", "pretrain", "", "", needs=Needs(gpu=True, ranks=4, nodes=2))
    with pytest.raises(KeyError), meter.metered(ledger, task, 0):
        clock[0] += 900
        wait_for(lambda: meter.gpu_hours(ledger) == {"pretrain": 2}, "what a kill would leave", 20)
        clock[0] += 450
        raise KeyError
    for each, rank in ((task, 0), (task, 1), (Task("", "merge", "", ""), 0)):
        with meter.metered(ledger, each, rank):
            clock[0] += 450
    assert meter.gpu_hours(ledger) == {"pretrain": 4}
    assert len(list((ledger.folder / meter.FOLDER).iterdir())) == 2


def test_status_and_the_report_give_the_hours(cohort, encoder, without_rendering):
    uwfmil("sweep", "--data", cohort, *CLASSES, *SMALL, "--encoder", encoder, "--seeds=1", "--folds=2", "--no-report")
    assert "GPU hours" not in uwfmil("status").out
    (folder := Path("runs/sweep/state", meter.FOLDER)).mkdir()
    for name in ("encode-a-1800", "head-b-3600", "head-c-3540", "head-c-3600"):  # the last two as a tick passes
        (folder / name).touch()
    assert "GPU hours spent: 2.5 (encode 0.5, head 2)" in uwfmil("status").out
    assert status("runs/sweep")["gpu_hours"] == {"encode": 0.5, "head": 2}
    uwfmil("report", "runs/sweep")
    assert read_csv(Path("runs/sweep/tables/compute.csv"))[-1] == {"Stage": "all", "GPU hours": "2.5"}


@pytest.mark.parametrize(("ranks", "crops", "batch"), [(1, 8, 128), (4, 8, 128), (3, 8, 128), (3, 5, 37), (4, 8, 6)])
def test_no_rank_gets_more_crops_than_its_graph_holds(ranks, crops, batch):
    schedule = Schedule(Pretraining(crops=crops, batch_size=batch, micro_batch=24), 500)
    spans = [span for step in range(schedule.steps) for span in schedule.passes(step, ranks, 1)]
    most = max(np.bincount(np.arange(*span) // crops % ranks).max() for span in spans)
    assert schedule.max_crops(ranks, 1) == most


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_tokens_cross_the_network_once_while_the_node_has_room(dtype, monkeypatch):
    bags, reads = {name: (torch.randn(n, 5, 8).to(dtype), np.full((n, 2), n)) for n, name in enumerate("abc", 1)}, []

    def source(name):
        reads.append(name)
        return bags[name]

    Path("cache").mkdir()
    monkeypatch.setattr(node_copy, "is_on_own_disk", lambda folder: folder.name != "cache")
    monkeypatch.setattr(node_copy, "LEFT_FREE", 0)
    read = node_copy.with_node_copy(source, Path("cache"))
    read("b"), read("a")
    monkeypatch.setattr(node_copy, "LEFT_FREE", 1)
    for name in "cabcab":
        tokens, positions = read(name)
        assert torch.equal(tokens, bags[name][0]) and (positions == bags[name][1]).all()
    assert reads == list("bacc")


def test_tokens_are_never_copied_into_memory(monkeypatch, capsys):
    monkeypatch.setattr("tempfile.tempdir", "/dev/shm")
    assert node_copy.with_node_copy(len, Path("/proc")) is len
    assert "TMPDIR" in capsys.readouterr().err


def test_a_small_cohort_is_encoded_in_even_pieces_on_a_cpu_with_the_same_result(cohort, encoder):
    flags = "sweep", "--data", cohort, *CLASSES, *SMALL, "--encoder", encoder, "--seeds=1", "--folds=2", "--no-report"
    flags += ("--recipe=strong",)
    uwfmil(*flags, "--set=images.size=812", "--out=pieces")
    uwfmil(*flags, "--set=images.size=812", "--set=sweep.chunk=32", "--out=whole")
    assert [status(out)["stages"]["encode"]["done"] for out in ("pieces", "whole")] == [3, 1]
    assert "failed its check" not in "".join(log.read_text() for log in Path("pieces/state/logs").iterdir())
    assert predictions("pieces") == predictions("whole")
