"""What can be shown of the GPU paths with no GPU."""

import subprocess
import sys

import pytest
import torch
from support import ROOT, uwfmil

from uwfmil.core import machine
from uwfmil.core.errors import InputError


@pytest.mark.pretend_gpu
@pytest.mark.slow
def test_the_cuda_branches(tmp_path):
    files = sorted(ROOT.glob("tests/gpu/pretended*.py"))
    command = [sys.executable, "-m", "pytest", "--tb=short", f"--basetemp={tmp_path}/own", *files]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert ran.returncode == 0, ran.stdout[-6000:]


@pytest.mark.parametrize("is_available", [False, True])
def test_a_gpu_that_cannot_be_used_is_never_passed_over(monkeypatch, is_available):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: is_available)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", no_kernel)
    for asked in ("auto", "cuda"):
        with pytest.raises(InputError, match="cu126 build"):
            machine.resolve_device(asked)
    assert machine.resolve_device("cpu").type == "cpu"
    assert "no  GPUs         There is a GPU here" in uwfmil("doctor").out
