"""Tuning a whole encoder on a real Slurm cluster."""

from pathlib import Path

import pytest
from pixel_files import CNN, generated
from test_slurm_sweep import Study, catch_training, heads, short_pauses  # noqa: F401

pytestmark = pytest.mark.xdist_group("slurm")


def test_a_killed_run_resumes_and_predicts_as_an_undisturbed_one(cluster, cohort, tmp_path, monkeypatch):
    monkeypatch.setenv("UWFMIL_CORES", "1")  # sums depend on how many threads share them
    weights, _ = generated(CNN)
    settings = "--set=images.size=32", "--set=head.epochs=40", "--set=sweep.checkpoint_seconds=0.2"
    own_copy = f"--weights={weights.name}={weights.path}"
    study = Study(cohort, weights.name, tmp_path, tmp_path / "cache", own_copy, "--recipe=tuned", *settings)

    caught, _ = catch_training(cluster, study, heads_left=1)
    cluster.kill_task(caught)
    cluster.drain()
    assert [task["state"] for task in heads()] == ["done", "failed"]
    study.finish()
    assert any("Resuming in epoch" in log.read_text() for log in Path("out/state/logs").glob("*_log.out"))
