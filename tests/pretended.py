"""The CUDA branches, on the pretend device. It changes torch for good, so test_pretend_gpu.py runs these apart."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate.state import AcceleratorState
from bag_files import parameters, trainer, write_bags
from pretend_cuda import pretend_cuda
from pretexts import metrics
from support import CLASSES, SMALL, noise, pinned, predictions, uwfmil

from uwfmil import load_model
from uwfmil.cluster import local
from uwfmil.cluster.attempt import attempt
from uwfmil.cohort.synthetic import GRADES
from uwfmil.core.errors import WorkError
from uwfmil.core.spreadsheet import read_csv, write_csv
from uwfmil.core.stop import Stop
from uwfmil.encoders.encoder import Encoder
from uwfmil.features.encode import BATCH, encode_bags
from uwfmil.imaging.settings import Tiles
from uwfmil.imaging.tiles import cut
from uwfmil.mil import replay
from uwfmil.pretrain.ranks import Ranks
from uwfmil.pretrain.settings import Pretraining
from uwfmil.pretrain.train import Pretrainer
from uwfmil.shards.index import read_index


@pytest.fixture
def in_this_process(monkeypatch):
    """Workers and other threads would not have the pretend device."""

    def run(runner):
        for task in [task for tasks in runner.waiting.values() for task in tasks] + runner.last:
            assert attempt(task, runner.context, log := runner.context.ledger.local_log(task)), log.read_text()

    monkeypatch.setattr(local, "Worker", lambda *_: None)
    monkeypatch.setattr(local._Runner, "run", run)
    monkeypatch.setattr("uwfmil.workflows.launch.gpu_names", lambda: ["0"])
    monkeypatch.setitem(BATCH, "cuda", 8)


def first_window(pooling="attention", **changes):
    files, problem = write_bags("graded", ragged=True)
    learner = trainer(files, problem, device="cuda", pooling=pooling, **changes).learner
    learner.train(problem.train.rows[:64], problem.train.labels[:64], np.random.default_rng(0))
    return learner


@pytest.mark.parametrize("pooling", ["attention", "gated", "transformer", "max"])
def test_a_correct_graph_is_trusted_even_at_a_high_learning_rate(pooling):
    with pretend_cuda():
        replayer = first_window(pooling, learning_rate=0.01).replayer
    assert replayer.trusted and replayer.graphs


@pytest.mark.parametrize("fault", ["stale", "failed"])
def test_a_stale_or_failed_graph_gives_way_to_the_plain_step(fault, monkeypatch):
    def capture(work):
        if fault == "failed":
            raise RuntimeError("operation failed due to a previous error during capture")
        return real(work)

    def stale(self, inputs):
        static, _ = self.graphs[inputs[0].shape]
        return replayed(self, (*inputs[:3], static[3]))  # the class weights, which change little

    real, replayed = replay.capture, replay.Replayer._replay
    monkeypatch.setattr(replay, "capture", capture)
    monkeypatch.setattr(replay.Replayer, "_replay", stale)
    files, problem = write_bags("graded", ragged=True)
    cpu = trainer(files, problem)
    cpu.learner.train(problem.train.rows[:64], problem.train.labels[:64], np.random.default_rng(0))
    with pretend_cuda():
        learner = first_window()
        found = [parameter.detach().cpu() for parameter in learner.head.parameters()]
    assert not learner.replayer.trusted
    torch.testing.assert_close(found[-2:], parameters(cpu)[-2:], atol=1e-3, rtol=0)


def test_encoding_halves_its_batch_until_it_fits(encoder, monkeypatch):
    bag, weights, plain = cut(noise(1, 420, 420), Tiles()), pinned(str(encoder)), Encoder.__call__
    expected = next(encode_bags(Encoder(weights, torch.device("cpu"), "fp32", "paper"), [bag]))[0]

    def small(self, tiles):
        if len(tiles) > 2:
            raise torch.OutOfMemoryError
        return plain(self, tiles)

    monkeypatch.setitem(BATCH, "cuda", 8)
    monkeypatch.setattr(Encoder, "__call__", small)
    with pretend_cuda():
        found = next(encode_bags(Encoder(weights, torch.device("cuda"), "fp32", "paper"), [bag]))[0]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_every_head_and_target_as_on_the_cpu(own_cohort, encoder, in_this_process):
    rows = [{**row, "size": (n := GRADES.index(row["label"])), "a": n // 2, "b": n % 2} for row in read_csv(own_cohort)]
    write_csv(own_cohort, list(rows[0]), rows)
    Path("s.toml").write_text(
        f'[datasets.d]\nsource = "{own_cohort}"\nfolds = 2\nvalidation = 0.4\n'
        f"[datasets.d.targets]\nlabel.classes = {list(GRADES)}\n"
        'a = {}\nsize.task = "regression"\nsigns.columns = ["a", "b"]\n'
        '[variants]\nstrong.recipe = "strong"\nmean.head = { pooling = "mean", standardise = true }\n'
    )
    command = "sweep", "s.toml", "--encoder", encoder, *SMALL, "--seeds=1", "--no-report", "--set=head.epochs=1"
    uwfmil(*command, "--set=encode.precision=fp32", "--out=cpu")
    with pretend_cuda() as seen:
        uwfmil(*command, "--set=encode.precision=fp32", "--out=gpu", "--device=cuda")
    cpu, gpu = (
        [float(row["p_none"] or row["p_1"] or row["p_a"] or row["predicted"]) for row in predictions(out)]
        for out in ("cpu", "gpu")
    )
    assert seen.kernels and gpu == pytest.approx(cpu, abs=0.02)


@pytest.mark.parametrize("setting", ["finetune.blocks=1", "sweep.recipe=strong"])
def test_train_and_predict(cohort, encoder, in_this_process, setting):
    data = "--data", cohort, *CLASSES, "--encoder", encoder, *SMALL, "--folds=2", "--set=head.epochs=1"
    images = sorted(cohort.parent.glob("images/*"))[:4]
    with pretend_cuda():
        uwfmil("train", *data, f"--set={setting}", "--device=cuda", "--out=m.safetensors")
        uwfmil("predict", "m.safetensors", *images, "--device=cuda", "--out=p.csv", "--heatmaps=maps")
    expected = load_model("m.safetensors", device="cpu").predict(images).p_none.tolist()
    assert [float(row["p_none"]) for row in read_csv(Path("p.csv"))] == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("method", ["mae", "dino"])
def test_pretraining_as_on_the_cpu(shards, encoder, method, monkeypatch):
    how = {"model": "tiny", "init": str(encoder), "method": method, "epochs": 1, "crops": 1, "batch_size": 16}
    how = Pretraining(**how, workers=0, local_views=2, prototypes=64, precision="bf16")

    def trained(device):
        AcceleratorState._reset_state(reset_partial_state=True)
        ranks = Ranks(how, device, 1, Path(device))
        Pretrainer(Path(device), read_index(shards), how, pinned(str(encoder)), ranks, Stop()).run()
        return metrics(device)[-1]["val_loss"]

    def full(*_):
        raise torch.OutOfMemoryError

    expected = trained("cpu")
    with pretend_cuda():
        assert trained("cuda") == pytest.approx(expected, rel=0.05)
        shutil.rmtree("cuda")
        monkeypatch.setattr(Pretrainer, "_step", full)
        with pytest.raises(WorkError, match="micro_batch=8"):
            trained("cuda")
    AcceleratorState._reset_state(reset_partial_state=True)
