"""The CUDA branches, on the pretend device. It changes torch for good, so test_pretend_gpu.py runs these apart."""

import itertools
import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from accelerate.state import AcceleratorState
from bag_files import parameters, trainer, tuning_trainer, write_bags
from pretend_cuda import Graph, pretend_cuda
from pretexts import metrics, shaken, timm_start, tiny_pretext
from support import CLASSES, SMALL, noise, pinned, predictions, status, uwfmil, write_encoder

from uwfmil import load_model
from uwfmil.cluster import local
from uwfmil.cluster.attempt import attempt
from uwfmil.cohort.synthetic import GRADES
from uwfmil.core.errors import WorkError
from uwfmil.core.spreadsheet import read_csv, write_csv
from uwfmil.core.stop import Stop
from uwfmil.encoders.encoder import Encoder
from uwfmil.encoders.tail import Tail
from uwfmil.features.encode import BATCH, encode_bags
from uwfmil.imaging.settings import Tiles
from uwfmil.imaging.tiles import cut
from uwfmil.mil.fast_head import replay
from uwfmil.mil.saved.model_file import read_card
from uwfmil.pretrain.loop.cuda_graph import GraphedSums
from uwfmil.pretrain.loop.step import Stepper, make_optimiser
from uwfmil.pretrain.loop.trainer import Pretrainer
from uwfmil.pretrain.methods.registry import PRETEXTS
from uwfmil.pretrain.ranks import Ranks, take_own_gpu
from uwfmil.pretrain.schedule import Schedule
from uwfmil.pretrain.settings import Pretraining
from uwfmil.shards.index import read_index
from uwfmil.workflows.trial import paths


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
    ours = trainer(files, problem, device="cuda", pooling=pooling, **changes)
    ours.train_window(problem.train.rows[:64], problem.train.labels[:64], np.random.default_rng(0))
    return ours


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
        return replayed(self, inputs._replace(weights=static.weights))  # the class weights, which change little

    real, replayed = replay.capture, replay.Replayer._replay
    monkeypatch.setattr(replay, "capture", capture)
    monkeypatch.setattr(replay.Replayer, "_replay", stale)
    files, problem = write_bags("graded", ragged=True)
    cpu = trainer(files, problem)
    cpu.train_window(problem.train.rows[:64], problem.train.labels[:64], np.random.default_rng(0))
    with pretend_cuda():
        ours = first_window()
        found = parameters(ours)
    assert not ours.replayer.trusted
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


def test_fine_tuning_halves_its_tiles_and_takes_the_same_steps(encoder, monkeypatch, capsys):
    (tiles, layout), whole = cut(noise(1, 812, 812), Tiles()), Tail.forward

    def small(self, tokens):
        if len(tokens) > 3:
            raise torch.OutOfMemoryError
        return whole(self, tokens)

    def tuned():
        frozen = Encoder(pinned(str(encoder)), torch.device("cuda"), "fp32", "paper", blocks=1)
        bag = frozen(torch.from_numpy(np.stack(tiles)))["tokens"].cpu(), layout.positions
        ours = tuning_trainer(frozen, [bag, bag], 1e-5)
        ours.train_window(*ours.problem.train, np.random.default_rng(0))
        gradient = torch.cat([parameter.grad.flatten().cpu() for parameter in ours.model.tail.blocks.parameters()])
        return gradient, next(ours.model.head_inputs(ours.bags.read([0]))).x.cpu()

    with pretend_cuda():
        expected = tuned()
        monkeypatch.setattr(Tail, "forward", small)
        found = tuned()
    assert expected[0].norm() > 0.01 and "fine-tuning now takes 3 tiles" in capsys.readouterr().err
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


def test_auto_encodes_in_fp32_where_bf16_gives_other_features(cohort, encoder, in_this_process, monkeypatch):
    monkeypatch.setattr(
        "uwfmil.encoders.encoder.fold_and_cast", lambda network, *_: shaken(network.module.cpu(), 0.2).cuda()
    )
    data = "--data", cohort, *CLASSES, "--encoder", encoder, *SMALL, "--set=images.size=224", "--folds=2", "--seeds=1"
    with pretend_cuda():
        uwfmil("sweep", *data, "--recipe=strong", "--no-report", "--device=cuda")
    assert {read_card(path).precision for path in Path("runs/sweep/models").rglob("seed*.safetensors")} == {"fp32"}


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
    assert set(status("gpu")["gpu_hours"]) == {"encode", "head"} and "gpu_hours" not in status("cpu")


@pytest.mark.parametrize("setting", ["finetune.blocks=1", "sweep.recipe=strong", "sweep.recipe=best"])
def test_train_and_predict(cohort, encoder, in_this_process, setting):
    data = "--data", cohort, *CLASSES, "--encoder", encoder, *SMALL, "--folds=2", "--set=head.epochs=1"
    images = sorted(cohort.parent.glob("images/*"))[:4]
    with pretend_cuda():
        uwfmil("train", *data, f"--set={setting}", "--device=cuda", "--out=m.safetensors")
        uwfmil("predict", "m.safetensors", *images, "--device=cuda", "--out=p.csv", "--heatmaps=maps")
    expected = load_model("m.safetensors", device="cpu").predict(images).p_none.tolist()
    assert [float(row["p_none"]) for row in read_csv(Path("p.csv"))] == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("method", PRETEXTS)
def test_pretraining_as_on_the_cpu(shards, encoder, method, monkeypatch):
    how = {"model": "tiny", "init": str(encoder), "method": method, "epochs": 2, "crops": 1, "batch_size": 16}
    how = Pretraining(**how, workers=0, local_views=2, prototypes=64, precision="bf16", keep_teacher=True)
    start = pinned(str(encoder))
    teacher = pinned(str(write_encoder(Path("teacher"), seed=1))) if method == "distil" else None

    def trained(device):
        AcceleratorState._reset_state(reset_partial_state=True)
        ranks = Ranks(how, device, 1, Path(device))
        Pretrainer(Path(device), read_index(shards), how, start, ranks, Stop(), teacher=teacher).run()
        return metrics(device)[-1]["val_loss"]

    def full(*_):
        raise torch.OutOfMemoryError

    expected = trained("cpu")
    with pretend_cuda():
        assert trained("cuda") == pytest.approx(expected, rel=0.05)
        shutil.rmtree("cuda")
        monkeypatch.setattr(Stepper, "step", full)
        with pytest.raises(WorkError, match="micro_batch=8"):
            trained("cuda")
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def fresh_accelerator():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def stepper_for(pretext, device="cuda"):
    AcceleratorState._reset_state(reset_partial_state=True)
    ranks = Ranks(pretext.settings, device, 1, Path())
    return Stepper(pretext.to(ranks.device), make_optimiser(pretext), Schedule(pretext.settings, 1000), ranks)


def steps_of(stepper):
    """Three passes a step, the last of them short. Returns the losses, and Adam's running mean of the gradients."""
    pretext, device = stepper.pretext, stepper.ranks.device
    passes = [[pretext.random_batch(crops, 10 * step + crops, device) for crops in (4, 3, 1)] for step in range(2)]
    losses = [stepper.step(each, 8, number).item() for number, each in enumerate(passes)]
    return losses, torch.cat([stepper.optimiser.state[each]["exp_avg"].flatten().cpu() for each in stepper.trained])


SHORT = {"batch_size": 4, "crops": 1, "precision": "fp32", "frozen_share": 0, "warmup_epochs": 0, "learning_rate": 1e-4}


@pytest.mark.parametrize("start", [None, "vit_small_patch16_dinov3.lvd1689m"])
@pytest.mark.parametrize("method", ["mae", "dino"])
def test_a_graph_takes_the_cpus_steps_and_never_waits(method, start, monkeypatch, fresh_accelerator):
    start = start and timm_start(start, monkeypatch)
    losses, means = steps_of(stepper_for(tiny_pretext(start, method=method, **SHORT), "cpu"))
    pretext = tiny_pretext(start, method=method, **SHORT)
    with pretend_cuda() as seen:
        stepper = stepper_for(pretext)
        before, batch = seen.replays, pretext.random_batch(4, 0, stepper.ranks.device)
        found = steps_of(stepper)
        assert stepper.graphed and seen.replays - before == 12
        seen.syncs.clear()
        stepper.step([batch], 4, 2)
        assert not seen.syncs
    assert found[0] == pytest.approx(losses, rel=1e-4)
    assert (found[1] - means).norm() < 2e-3 * means.norm()


@pytest.mark.parametrize("method", ["mae", "dino"])
def test_a_graph_leaves_the_host_under_a_third_of_the_kernels(method, fresh_accelerator):
    def kernels(cuda_graph):
        stepper = stepper_for(tiny_pretext(method=method, cuda_graph=cuda_graph, **SHORT | {"precision": "bf16"}))
        stepper.step([batch := stepper.pretext.random_batch(4, 0, stepper.ranks.device)], 4, 0)
        seen.kernels.clear()
        stepper.step([batch], 4, 1)
        return seen.kernels.total()

    with pretend_cuda() as seen:
        assert kernels(True) < kernels(False) / 3


@pytest.mark.parametrize("fault", ["stale views", "stale weights", "no backward", "failed"])
def test_a_faulty_pretraining_graph_gives_way_to_the_plain_pass(fault, monkeypatch, capsys, fresh_accelerator):
    record, replay_, replays = torch.cuda.make_graphed_callables, Graph.replay, itertools.count()
    call = GraphedSums.__call__

    def failed(*_, **__):
        raise RuntimeError("operation failed due to a previous error during capture")

    def on_copies(work, arguments, **options):
        copies = {name: each.detach().clone().requires_grad_() for name, each in arguments[0].items()}
        graphed = record(work, (copies, arguments[1]), **options)
        copies_of = lambda trained: {name: copies[name] + 0 * each for name, each in trained.items()}  # noqa: E731
        return lambda trained, inputs: graphed(copies_of(trained), inputs)

    losses, _ = steps_of(stepper_for(tiny_pretext(**SHORT), "cpu"))
    monkeypatch.setattr(
        *{
            "stale views": (GraphedSums, "__call__", lambda self, _, weight: call(self, {}, weight)),
            "stale weights": (torch.cuda, "make_graphed_callables", on_copies),
            "no backward": (Graph, "replay", lambda self: next(replays) == 3 or replay_(self)),
            "failed": (torch.cuda, "make_graphed_callables", failed),
        }[fault]
    )
    pretext = tiny_pretext(**SHORT)
    with pretend_cuda():
        stepper = stepper_for(pretext)
        assert steps_of(stepper)[0] == pytest.approx(losses, rel=1e-4)
    assert not stepper.graphed
    assert ("during capture" if fault == "failed" else "did not reproduce") in capsys.readouterr().err


def test_weights_that_move_from_under_a_graph_stop_the_run(fresh_accelerator):
    pretext = tiny_pretext(**SHORT)
    with pretend_cuda():
        stepper = stepper_for(pretext)
        pretext.mask_token.data = pretext.mask_token.data.clone()
        with pytest.raises(WorkError, match="weights have moved"):
            steps_of(stepper)


def test_a_rank_that_is_shown_only_its_own_gpu_takes_that(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | {"LOCAL_RANK": "3", "LOCAL_WORLD_SIZE": "4"})
    with pretend_cuda(), mock.patch("torch.cuda.set_device") as chosen:
        take_own_gpu()
        assert (os.environ["LOCAL_RANK"], os.environ["NCCL_P2P_DISABLE"]) == ("0", "1")
    chosen.assert_called_once_with(0)


def test_doctor_tries_every_path_and_finds_one_that_is_wrong(monkeypatch, fresh_accelerator):
    monkeypatch.setattr("uwfmil.commands.doctor.gpu_names", lambda: ["0"])
    monkeypatch.setitem(paths.SCALES, "cuda", paths.SCALES["cpu"])
    monkeypatch.setitem(BATCH, "cuda", 8)
    with pretend_cuda():
        lines = uwfmil("doctor", "--gpu").out.splitlines()
        monkeypatch.setattr(paths, "METHODS_FROM_SCRATCH", ())
        monkeypatch.setattr(
            "uwfmil.encoders.encoder.fold_and_cast", lambda network, *_: shaken(network.module.cpu(), 0.2).cuda()
        )
        wrong = uwfmil("doctor", "--gpu", expect=1).out
    assert [line.split()[:2] for line in lines] == [
        ["ok", name]
        for name in ["Machine", "Encoding", "Encoding", "Head", "Fine-tuning", "Pretraining", "Pretraining"]
    ]
    assert "Pretend GPU" in lines[0] and all("/s" in line for line in lines[1:])
    assert wrong.count("no  Encoding") == 2 and "ok  Head" in wrong
