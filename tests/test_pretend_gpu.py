"""What can be shown of the GPU paths with no GPU."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import CLASSES, ROOT, uwfmil

from uwfmil.core import machine
from uwfmil.core.errors import InputError
from uwfmil.core.spreadsheet import write_csv


@pytest.mark.pretend_gpu
@pytest.mark.slow
def test_the_cuda_branches(tmp_path):
    command = [sys.executable, "-m", "pytest", "--tb=short", f"--basetemp={tmp_path}/own", "tests/pretended.py"]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert ran.returncode == 0, ran.stdout[-6000:]


@pytest.mark.parametrize("is_available", [False, True])
def test_a_gpu_that_cannot_be_used_is_never_passed_over(monkeypatch, is_available):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: is_available)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", no_kernel)
    monkeypatch.setattr(machine, "_cpu_gains_from_bf16", bool)
    for asked in ("auto", "cuda"):
        with pytest.raises(InputError, match="cu126 build"):
            machine.resolve_device(asked)
    assert machine.resolve_device("cpu").type == "cpu"
    assert "no  GPUs         There is a GPU here" in uwfmil("doctor").out


@pytest.mark.parametrize(("bf16_seconds", "expected"), [(1.8, "fp32"), (0.95, "fp32"), (0.4, "bf16")])
def test_auto_is_the_faster_on_a_cpu_with_the_flag(monkeypatch, bf16_seconds, expected):
    times = iter([[1.0], [bf16_seconds]])
    monkeypatch.setattr(machine, "has_bf16", lambda _: True)
    monkeypatch.setattr(machine.timeit, "repeat", lambda *_, **__: next(times))
    monkeypatch.setattr(machine, "_cpu_gains_from_bf16", machine._cpu_gains_from_bf16.__wrapped__)
    assert machine.resolve_precision("auto", torch.device("cpu")) == expected


def test_a_gpu_job_is_minutes_of_work_and_a_ridge_head_asks_for_none(encoder):
    rows = [{"image": f"{n}.jpg", "label": CLASSES[1].split(",")[n % 4]} for n in range(10_404)]  # as many as MMRDR
    for row in rows:
        Path(row["image"]).touch()
    write_csv(Path("t.csv"), list(rows[0]), rows)
    flags = "--encoder", encoder, "--seeds=1", "--set=variants.strong.recipe=strong", "--slurm", "--dry-run"
    tasks, *scripts = uwfmil("sweep", "--data=t.csv", *CLASSES, *flags).out.split("#!/bin/bash")
    assert (tasks.count("prepare/"), tasks.count("encode/")) == (16, 1)
    assert ["--gres=gpu:1" in script for script in scripts if "job-name=uwfmil-head" in script] == [True, False]
