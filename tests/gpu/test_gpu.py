"""Run these with `make test-gpu`."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from bag_files import parameters, trainer, write_bags
from pixel_files import CNN, VIT, generated, whole_trainer
from pretexts import metrics
from support import CLASSES, SMALL, cosine, noise, pinned, uwfmil, write_encoder

from uwfmil import load_model, load_results
from uwfmil.encoders.encoder import Encoder

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


@pytest.mark.parametrize("pooling", ["attention", "gated", "transformer", "mean", "max"])
def test_the_graph_is_trusted_and_trains_as_the_cpu_does(pooling):
    files, problem = write_bags("graded", ragged=True)
    cpu, gpu = (trainer(files, problem, device=device, pooling=pooling, epochs=1) for device in ("cpu", "cuda"))
    cpu.fit(), gpu.fit()
    assert gpu.replayer.trusted
    assert gpu.replayer.graphs
    torch.testing.assert_close(parameters(gpu)[-2:], parameters(cpu)[-2:], atol=2e-3, rtol=0)


@pytest.mark.parametrize(("precision", "least"), [("fp32", 0.9999), ("bf16", 0.997)])
def test_features_are_the_cpus(encoder, precision, least):
    tiles, weights = torch.from_numpy(noise(4, 1, 224, 224)), pinned(str(encoder))
    expected = Encoder(weights, torch.device("cpu"), "fp32", "paper")(tiles)["mean"]
    assert (
        cosine(Encoder(weights, torch.device("cuda"), precision, "paper")(tiles)["mean"].cpu(), expected).min() >= least
    )


@pytest.mark.parametrize("setting", ["precision=auto", "precision=fp16", "compile=true"])
def test_pretraining_on_every_gpu(shards, setting):
    recipe = ("--model=tiny", "--epochs=4", "--batch-size=32", "--set=learning_rate=1e-3", "--set=warmup_epochs=1")
    uwfmil("pretrain", "--shards", shards, *recipe, "--gpus", torch.cuda.device_count(), "--set", setting)
    losses = [json.loads(line)["val_loss"] for line in Path("runs/pretrain/metrics.jsonl").read_text().splitlines()]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("setting", ["precision=auto", "precision=fp16", "compile=true"])
@pytest.mark.parametrize("method", ["dino", "distil"])
def test_adapting_on_every_gpu_gives_the_cpus_losses(shards, encoder, cohort, method, setting):
    command = ("pretrain", "--shards", shards, "--model=tiny", "--epochs=2", "--method", method, "--init", encoder)
    command += ("--probe", cohort, *CLASSES)
    if method == "distil":
        command += ("--teacher", write_encoder(Path("teacher"), seed=1))
    uwfmil(*command, "--gpus", torch.cuda.device_count(), "--set", setting, "--out", "gpu")
    uwfmil(*command, "--device=cpu", "--out", "cpu")
    np.testing.assert_allclose(*([line["val_loss"] for line in metrics(run)[1:]] for run in ("gpu", "cpu")), rtol=0.05)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("architecture", [CNN, VIT])
def test_a_whole_encoder_learns_as_on_the_cpu(architecture, precision):
    weights, _ = generated(architecture)
    cpu = whole_trainer(weights, head={"epochs": 4}).fit()
    gpu = whole_trainer(weights, device="cuda", precision=precision, head={"epochs": 4}).fit()
    cpu_losses, gpu_losses = ([epoch["train_loss"] for epoch in each.about["history"]] for each in (cpu, gpu))
    assert gpu_losses[-1] < gpu_losses[0]
    assert gpu_losses == pytest.approx(cpu_losses, abs=0.05)


def test_a_whole_encoder_backs_off_when_the_memory_really_runs_out(capsys):
    ours = whole_trainer(generated("vit_small_patch16_224")[0], device="cuda", images={"size": 512})
    window = np.arange(16), np.arange(16) % 3, np.random.default_rng(0)
    torch.cuda.reset_peak_memory_stats()
    ours.train_window(*window)
    allowed = 0.6 * torch.cuda.max_memory_allocated()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        assert ours.train_window(*window).isfinite()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "fine-tuning now takes" in capsys.readouterr().err


def test_a_sweep_and_its_models(cohort, encoder):
    variants = ("--set=variants.tuned.finetune.blocks=1", "--set=variants.strong.recipe=strong")
    variants += ("--set=variants.whole.recipe=tuned",)
    uwfmil(
        "sweep",
        "--data",
        cohort,
        *CLASSES,
        *SMALL,
        *variants,
        "--encoder",
        encoder,
        "--folds=2",
        "--seeds=1",
        "--device=cuda",
    )
    results = load_results("runs/sweep")
    for _, run in results.runs.query("fold == 0").iterrows():
        theirs = results.predictions.query("variant == @run.variant and fold == 0").set_index("image")
        ours = load_model(results.folder / run.model, device="cuda").predict(cohort).set_index("image")
        np.testing.assert_allclose(ours.p_none[theirs.index], theirs.p_none, atol=1e-3)


def test_doctor_finds_every_fast_path_sound():
    ran = subprocess.run(
        [sys.executable, "-m", "uwfmil", "doctor", "--gpu"], capture_output=True, text=True, check=False
    )
    assert ran.returncode == 0 and ran.stdout.count("times the plain form") == 6, ran.stdout + ran.stderr


@pytest.mark.parametrize("method", ["mae", "dino"])
def test_pretraining_by_graph_on_every_gpu_gives_the_plain_losses(shards, method, capfd):
    command = "pretrain", "--shards", shards, "--model=tiny", "--epochs=2", "--batch-size=64", "--method", method
    command += "--set=micro_batch=8", "--set=learning_rate=1e-3", "--gpus", torch.cuda.device_count()
    uwfmil(*command, "--out=graph")
    assert "without a CUDA graph" not in capfd.readouterr().err
    uwfmil(*command, "--set=cuda_graph=false", "--out=plain")
    np.testing.assert_allclose(
        *([line["train_loss"] for line in metrics(run)] for run in ("graph", "plain")), rtol=0.02
    )
