"""Pretraining on real ranks."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import children, noise, spawn, status, uwfmil, wait_for

from uwfmil.core.arrays import read_arrays
from uwfmil.core.errors import Interrupted, WorkError
from uwfmil.core.stop import Stop
from uwfmil.pretrain.ranks import Ranks
from uwfmil.pretrain.settings import Pretraining
from uwfmil.pretrain.train import Pretrainer
from uwfmil.shards.index import read_index

pytestmark = pytest.mark.xdist_group("pretrain")

RECIPE = (
    "--model=tiny",
    "--epochs=3",
    "--batch-size=20",
    "--device=cpu",
    "--set=learning_rate=1e-3",
    "--set=warmup_epochs=1",
)


def history(folder):
    lines = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    return [[line[name] for name in ("epoch", "train_loss", "val_loss")] for line in lines]


def progress(folder="out"):
    path = Path(folder, "checkpoint.safetensors")
    found = read_arrays(path, (), "checkpoint")[1]["progress"] if path.exists() else {"epoch": 0, "step": 0}
    return found["epoch"], found["step"]


@pytest.fixture(scope="module")
def unbroken(shards, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken") / "run"
    ran = uwfmil("pretrain", "--shards", shards, *RECIPE, "--processes=2", "--out", out, "--tracker", "tensorboard")
    assert "test loss 0." in ran.out
    return out


def test_a_run_leaves_what_people_look_at(unbroken, shards):
    losses = history(unbroken)
    assert losses[-1][2] < losses[0][2]
    assert all((unbroken / name).stat().st_size > 5000 for name in ("loss.png", "reconstructions.png"))
    assert list(unbroken.rglob("events.out.tfevents*"))
    assert "Epoch 3 of at most 3" in uwfmil("status", unbroken).out
    command = ("pretrain", "--shards", shards, *RECIPE, "--out", unbroken)
    assert "already done" in uwfmil(*command).err
    assert "batch_size, which was 20" in uwfmil(*command, "--batch-size=8", expect=2).err


def frozen_while_saving(rank):
    if any(Path("out").glob(".*.part")):
        os.kill(rank, signal.SIGSTOP)
        wait_for(lambda: ") T" in Path(f"/proc/{rank}/stat").read_text(), "the rank to stop")
        if any(Path("out").glob(".*.part")):
            return True
        os.kill(rank, signal.SIGCONT)
    return False


def test_killed_twice_once_during_a_save_it_ends_bit_identical(unbroken, shards):
    command = ("pretrain", "--shards", shards, *RECIPE, "--processes=2", "--out", "out", "--set=checkpoint_seconds=0")
    process = spawn(*command)
    wait_for(lambda: progress() >= (0, 3), "the third step")
    os.kill(children(process)[1], signal.SIGKILL)
    assert process.wait() == 1  # which it could not, were the other rank left waiting
    assert status("out")["failures"][0]["cause"] in ("killed", "exception")

    process = spawn(*command)
    wait_for(lambda: progress() >= (1, 2), "the second epoch")
    first = children(process)[0]
    while not frozen_while_saving(first):
        assert process.poll() is None
    os.kill(first, signal.SIGKILL)
    assert process.wait() == 1
    assert list(Path("out").glob(".*.part"))

    uwfmil(*command)
    assert history("out") == history(unbroken)
    assert Path("out/encoder.safetensors").read_bytes() == (unbroken / "encoder.safetensors").read_bytes()
    assert not list(Path("out").glob(".*.part"))


def test_one_rank_with_accumulation_agrees_with_two_and_can_hand_over(unbroken, shards):
    command = ("pretrain", "--shards", shards, *RECIPE, "--out", "out", "--set=micro_batch=7")
    process = spawn(*command)
    wait_for(lambda: progress() >= (1, 0), "the first epoch")
    process.terminate()
    assert process.wait() == 130
    assert progress() > (1, 0)  # saved on the signal, in the middle of the epoch
    process = spawn(*command, "--processes=2")
    assert "It was on 1 rank in fp32, and is now on 2" in process.communicate()[1]
    np.testing.assert_allclose(history("out"), history(unbroken), rtol=1e-4)


def test_it_stops_early_with_black_images_and_more_ranks_than_crops():
    Path("images").mkdir()
    for number in range(10):
        pixels = noise(224, 224, seed=number) | 32
        pixels[30:] *= number >= 2
        Image.fromarray(pixels).save(f"images/{number}.png")
    uwfmil("shard", "images", "--set=size=224", "--workers=1")
    still = ("--set=learning_rate=1e-30", "--set=patience=2", "--set=crops=1", "--set=precision=bf16")
    ran = uwfmil("pretrain", "--model=tiny", "--batch-size=1", "--processes=2", *still)
    assert "Best of 3 epochs: epoch 1" in ran.out


def test_a_loss_that_is_not_finite_leaves_the_last_good_checkpoint(shards, cohort):
    wild = ("--set=learning_rate=1e9", "--set=checkpoint_seconds=0")
    assert "not finite" in uwfmil("pretrain", "--shards", shards, *RECIPE, *wild, "--out", "out", expect=1).err
    assert all(
        np.isfinite(array).all()
        for array in read_arrays(Path("out/checkpoint.safetensors"), kind="checkpoint")[0].values()
    )
    assert not Path("out/encoder.safetensors").exists()
    assert "stopped before it ended" in uwfmil("sweep", "--data", cohort, "--folds=2", "--encoder", "out", expect=2).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gpus", "99"], "--gpus 99 was asked for"),
        (["--gpus", "2", "--device=cpu"], "one or the other"),
        (["--nodes", "2"], "needs --slurm"),
        (["--shards", "nowhere"], "uwfmil shard"),
        (["--set=epoch=1"], "did you mean epochs"),
        (["--init", "resnet18"], "takes a timm ViT"),
    ],
)
def test_bad_input(shards, arguments, message):
    assert message in uwfmil("pretrain", "--shards", shards, *arguments, expect=2).err
    assert not Path("runs").exists()


def test_a_stop_during_validation_is_saved_and_changes_nothing(shards):
    how = Pretraining(model="tiny", epochs=1, batch_size=104, workers=0)

    def trainer(folder, stop):
        return Pretrainer(Path(folder), read_index(shards), how, None, Ranks(how, "cpu", 1, Path(folder)), stop)

    stopped = trainer("out", stop := Stop())
    stopped._train_epoch()
    stop.ask()
    with pytest.raises(Interrupted):
        stopped._end_epoch()
    assert progress() == (0, stopped.schedule.steps)
    assert trainer("out", Stop()).run() == trainer("whole", Stop()).run()


def test_a_compiled_model_is_checked_against_the_plain_one(shards, monkeypatch):
    how = Pretraining(model="tiny", batch_size=104, workers=0, compile=True)

    def train(error):
        monkeypatch.setattr("torch.compile", lambda model: lambda *inputs: model(*inputs) * error)
        Pretrainer(Path("out"), read_index(shards), how, None, Ranks(how, "cpu", 1, Path("out")), Stop())._train_epoch()

    train(1)
    with pytest.raises(WorkError, match="compile=false"):
        train(1.1)


def test_fused_attention_is_compared_with_the_plain_kind_at_the_start(shards, monkeypatch, capsys):
    how = Pretraining(model="tiny", workers=0)

    def said():
        Pretrainer(Path("out"), read_index(shards), how, None, Ranks(how, "cpu", 1, Path("out")), Stop())
        return capsys.readouterr().err

    assert "to plain fp32" not in said()
    monkeypatch.setattr("torch.nn.functional.scaled_dot_product_attention", lambda query, key, value, **_: -value)
    assert "to plain fp32" in said()
