"""Tuning a whole encoder on the pretend device. Like pretended.py, it is run apart."""

from pathlib import Path

import numpy as np
import pytest
import torch
from pixel_files import CNN, VIT, generated, state_of, whole_trainer
from pretend_cuda import aten, pretend_cuda
from pretended import fresh_accelerator, in_this_process  # noqa: F401
from support import CLASSES, status, uwfmil

from uwfmil import load_model
from uwfmil.core.errors import Interrupted
from uwfmil.core.spreadsheet import read_csv
from uwfmil.core.stop import Stop
from uwfmil.encoders.whole import WholeNetwork
from uwfmil.mil.saved.model_file import read_card

pytestmark = pytest.mark.usefixtures("fresh_accelerator")


def two_steps(trainer):
    rows, labels = trainer.problem.train
    return trainer.train_window(rows[:32], labels[:32], np.random.default_rng(0))


@pytest.mark.parametrize("architecture", [CNN, VIT])
def test_it_augments_on_the_device_never_waits_and_takes_the_cpus_steps(architecture):
    weights, _ = generated(architecture)
    expected = two_steps(whole_trainer(weights, finetune={"warmup": 0})).item()
    with pretend_cuda() as seen:
        ours = whole_trainer(weights, device="cuda", precision="bf16", finetune={"warmup": 0})
        types = set()
        stem = next(module for module in ours.model.modules() if isinstance(module, torch.nn.Conv2d))
        stem.register_forward_hook(lambda _, __, output: types.add(output.dtype))
        seen.syncs.clear()
        seen.kernels.clear()
        loss = two_steps(ours)
        assert not seen.syncs
        assert seen.kernels[aten.grid_sampler_2d.default] == 2
        assert types == {torch.bfloat16}
        assert {parameter.dtype for parameter in ours.parameters} == {torch.float32}
        assert loss.item() == pytest.approx(expected, rel=0.01)


def test_in_fp16_it_scales_its_loss_and_resumes_with_that_scale_and_its_smaller_batches(monkeypatch, capsys):
    forward = WholeNetwork.forward

    def small(self, tiles):
        if len(tiles) > 8:
            raise torch.OutOfMemoryError
        return forward(self, tiles)

    def trainer(stop=None):
        return whole_trainer(weights, stop, "cuda", "fp16", head={"epochs": 1})

    weights, _ = generated(CNN)
    stop = Stop()
    stop.request()
    with pretend_cuda():
        first = trainer(stop)
        first.loss_scaler.load_state_dict(first.loss_scaler.state_dict() | {"scale": 2.0**24})  # which overflows
        with monkeypatch.context() as patch, pytest.raises(Interrupted):
            patch.setattr(WholeNetwork, "forward", small)
            first.fit()
        scale = first.loss_scaler.get_scale()
        resumed = trainer()
        resumed.restore()
        assert resumed.loss_scaler.get_scale() == scale < 2**24
        assert resumed.backoff.max_tiles == 8
        torch.testing.assert_close(state_of(resumed), state_of(first), atol=0, rtol=0)
        assert np.isfinite(resumed.fit().held_out.outputs).all()
    assert "fine-tuning now takes 8 tiles" in capsys.readouterr().err


@pytest.mark.usefixtures("in_this_process")
def test_a_model_from_a_gpu_predicts_alike_on_a_cpu(cohort):
    weights, _ = generated(CNN)
    encoder = "--encoder", weights.name, "--weights", f"{weights.name}={weights.path}"
    small = "--folds=2", "--set=images.size=32", "--set=head.epochs=2", "--set=report.resamples=100"
    images = sorted(cohort.parent.glob("images/*"))[:4]
    with pretend_cuda():
        uwfmil(
            "train",
            "--data",
            cohort,
            *CLASSES,
            *encoder,
            "--recipe=tuned",
            *small,
            "--device=cuda",
            "--out=m.safetensors",
        )
        uwfmil("predict", "m.safetensors", *images, "--weights", weights.path, "--device=cuda", "--out=p.csv")
    assert read_card(Path("m.safetensors")).precision == "bf16"
    assert set(status("m.training")["gpu_hours"]) == {"head"}
    expected = load_model("m.safetensors", weights=weights.path, device="cpu").predict(images).p_none.tolist()
    assert [float(row["p_none"]) for row in read_csv(Path("p.csv"))] == pytest.approx(expected, abs=0.05)
