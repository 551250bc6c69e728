"""Sharding and two-node pretraining on a real Slurm cluster."""

import json
import os
import shutil
from pathlib import Path

import pytest
from pretexts import assert_same_run, distilling, progress
from support import CLASSES, SMALL, status, uwfmil, wait_for, write_encoder

from uwfmil.core.arrays import read_arrays
from uwfmil.shards.index import read_index

pytestmark = pytest.mark.xdist_group("slurm")

RECIPE = (
    "--model=tiny",
    "--epochs=5",
    "--set=patience=5",
    "--batch-size=16",
    "--device=cpu",
    "--set=learning_rate=1e-3",
)


def test_shards_from_slurm_are_those_from_a_local_run(cluster, cohort, shards):
    uwfmil("shard", cohort, "--set=size=320", "--set=shard_size=5", "--slurm", "--wait")
    assert read_index(Path("shards")).key == read_index(shards).key


def test_two_nodes_survive_preemption_and_the_time_limit_while_a_sweep_waits(
    cluster, shards, cohort, encoder, monkeypatch
):
    monkeypatch.setenv("UWFMIL_CORES", "1")  # a sum's rounding depends on the number of threads
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    uwfmil("pretrain", "--shards", shards, *RECIPE, "--processes=2", "--out", "local")
    Path("cluster.toml").write_text("[stages.pretrain]\nsbatch.hold = true")
    job = uwfmil("pretrain", "--shards", shards, *RECIPE, "--nodes", 2, "--slurm", "--out", "mae").out.strip()
    sweep = ("sweep", "--data", cohort, *CLASSES, *SMALL, "--encoder", "mae", "--encoder", encoder)
    sweep += ("--seeds=1", "--folds=2", "--no-report", "--slurm")
    uwfmil(*sweep)
    wait_for(lambda: status("runs/sweep")["stages"]["head"]["done"] == 2, "the other encoder's heads")
    assert status("runs/sweep")["stages"]["weights"]["pending"] == 1
    assert "still being made" in uwfmil("export", "runs/sweep", "--encoder=mae", "--out=bags", expect=1).err

    log = Path(f"mae/state/logs/{job}_0_log.out")
    cluster.run("scontrol", "release", job)
    wait_for(lambda: log.exists() and "Epoch 1:" in log.read_text(), "the first epoch")
    assert cluster.field(job, "nodelist") == "n[1-2]"
    cluster.preempt("n2")
    wait_for(lambda: "Resuming" in log.read_text(), "the run to resume")
    cluster.run("scancel", "--signal=USR2", job)
    wait_for(lambda: status("mae")["done"] or status("mae")["failed"], "the run to end")

    assert "DUE TO PREEMPTION" in log.read_text()
    assert log.read_text().count("Resuming") == 2
    ours, theirs = (read_arrays(Path(run, "encoder.safetensors"), kind="encoder")[0] for run in ("mae", "local"))
    assert all((ours[name] == theirs[name]).all() for name in theirs)
    assert [json.loads(line)["epoch"] for line in Path("mae/metrics.jsonl").read_text().splitlines()] == [*range(1, 6)]
    assert "Submitted" not in uwfmil(*sweep, "--wait").err
    assert status("runs/sweep")["stages"]["head"]["done"] == 4


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_loader_that_raises_ends_the_job_within_seconds_with_its_cause(cluster, shards, nodes):
    """The damage keeps the tar's size and time, so only the loader that reads that one image finds it."""
    victim = Path(shutil.copytree(shards, "shards"), "train-000001.tar")
    before = victim.stat()
    with victim.open("r+b") as file:
        file.seek(1000)
        file.write(b"damage")
    os.utime(victim, ns=(before.st_atime_ns, before.st_mtime_ns))
    Path("cluster.toml").write_text("[stages.pretrain]\ncpus = 2")  # one for the rank, and one for its loader

    uwfmil("pretrain", *RECIPE, "--nodes", nodes, "--slurm", "--out", "out")
    wait_for(lambda: list(Path("out/state/failed").glob("*.json")), "the loader to fail")
    wait_for(lambda: not cluster.queued(), "the job to end", seconds=30)
    (failure,) = status("out")["failures"]
    assert failure["message"].startswith("Damaged shards: train-000001.tar does not match its checksum")


@pytest.mark.parametrize("method", ["mae", "dino"])
def test_a_real_start_adapts_to_real_images_on_two_nodes_and_survives_two_kills(
    cluster, hub, real_data, method, monkeypatch
):
    monkeypatch.setenv("UWFMIL_CORES", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    uwfmil("shard", real_data / "optos-native", "--set=size=400", "--workers=1")
    rows = (real_data / "tumour" / "labels.csv").read_text().splitlines()
    Path("few.csv").write_text("\n".join([rows[0], *rows[1::20]]))
    command = ("pretrain", "--method", method, "--init", hub("hf:facebook/dinov2-small").name, "--device=cpu")
    command += ("--probe", "few.csv", "--image-root", real_data / "tumour", "--model=tiny", "--epochs=2")
    command += ("--set=prototypes=256", "--set=local_views=2") if method == "dino" else ()
    command += ("--batch-size=3", "--set=crops=1", "--set=checkpoint_seconds=0", "--set=max_black=0.6")
    uwfmil(*command, "--processes=2", "--out", "local")
    for moment in ((0, 1), (1, 1)):
        job = uwfmil(*command, "--nodes", 2, "--slurm", "--out", "out").out.strip()
        wait_for(lambda moment=moment: progress() >= moment, "the step to kill it after")
        cluster.kill_task(job)
        wait_for(lambda: status("out")["failed"], "the job to end")
        assert progress() < (2, 0)
    uwfmil(*command, "--nodes", 2, "--slurm", "--wait", "--out", "out")
    assert_same_run("out", "local")
    ours, _ = read_arrays(Path("out/checkpoint.safetensors"), kind="checkpoint")
    assert ours["model.encoder.blocks.0.attn.qkv.parametrizations.weight.0.up"].any()


def test_distillation_on_two_nodes_survives_a_kill_bit_for_bit(cluster, shards, encoder, monkeypatch):
    monkeypatch.setenv("UWFMIL_CORES", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    command = distilling(shards, encoder, write_encoder(Path("teacher"), seed=1))
    uwfmil(*command, "--processes=2", "--out", "local")
    job = uwfmil(*command, "--nodes", 2, "--slurm", "--out", "out").out.strip()
    wait_for(lambda: progress() >= (0, 1), "the first step")
    cluster.kill_task(job)
    wait_for(lambda: status("out")["failed"], "the job to end")
    assert progress() < (2, 0)
    uwfmil(*command, "--nodes", 2, "--slurm", "--wait", "--out", "out")
    assert_same_run("out", "local")


def test_doctor_tries_the_fast_paths_in_a_job(cluster):
    """The cluster's GPUs are not real, so the job that asks for one must say so."""
    assert "torch sees none" in uwfmil("doctor", "--gpu", "--slurm", expect=2).err
    assert set(status("runs/doctor")["gpu_hours"]) == {"doctor"}
    Path("cluster.toml").write_text('device = "cpu"')
    job, *lines = uwfmil("doctor", "--gpu", "--slurm").out.splitlines()
    assert job.isdecimal() and len(lines) == 7 and all(line.startswith("ok") for line in lines)
