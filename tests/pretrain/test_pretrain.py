"""Pretraining on real ranks."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import webdataset
from PIL import Image
from pretexts import (
    assert_same_run,
    in_this_process,  # noqa: F401
    metrics,
    progress,
    tiny,
    trainer_for,
)
from support import CLASSES, ROOT, children, noise, spawn, status, uwfmil, wait_for

from uwfmil.core.arrays import read_arrays
from uwfmil.core.errors import Interrupted, WorkError
from uwfmil.core.files import write_json
from uwfmil.core.stop import Stop
from uwfmil.imaging.settings import Images
from uwfmil.pretrain.loop.monitor import start_tracker
from uwfmil.pretrain.loop.trainer import Pretrainer
from uwfmil.pretrain.ranks import Ranks
from uwfmil.pretrain.settings import Pretraining
from uwfmil.shards.foreign import index_foreign

pytestmark = pytest.mark.xdist_group("pretrain")

RECIPE = (
    "--model=tiny",
    "--epochs=3",
    "--batch-size=10",
    "--set=crops=4",
    "--device=cpu",
    "--set=learning_rate=1e-3",
    "--set=warmup_epochs=1",
)


DINO = ("--method=dino", "--batch-size=18", "--set=crops=3", "--set=prototypes=64", "--set=local_views=2")


def losses(folder):
    return [[line["train_loss"], line["val_loss"]] for line in metrics(folder) if line["epoch"]]


@pytest.fixture(scope="module")
def unbroken(shards, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken") / "run"
    ran = uwfmil("pretrain", "--shards", shards, *RECIPE, "--processes=2", "--out", out, "--tracker", "tensorboard")
    assert "test loss 0." in ran.out
    return out


@pytest.fixture(scope="module", params=["mae", "dino"])
def whole(request, shards, encoder, cohort, tmp_path_factory):
    """A command, and what it leaves on two ranks when nothing stops it. DINO adapts a start, with a probe."""
    command = ("pretrain", "--shards", shards, *RECIPE)
    if request.param == "mae":
        return command, request.getfixturevalue("unbroken")
    command += (*DINO, "--init", encoder, "--set=teacher_momentum=0.5", "--probe", cohort, *CLASSES)
    command += ("--set=probe_images=16",)
    uwfmil(*command, "--processes=2", "--out", out := tmp_path_factory.mktemp("whole") / "run")
    assert (out / "views.png").stat().st_size > 5000
    return command, out


def test_a_run_leaves_what_people_look_at(unbroken, shards):
    assert losses(unbroken)[-1][1] < losses(unbroken)[0][1]
    assert all((unbroken / name).stat().st_size > 5000 for name in ("loss.png", "reconstructions.png"))
    assert list(unbroken.rglob("events.out.tfevents*"))
    assert "Epoch 3 of at most 3" in uwfmil("status", unbroken).out
    command = ("pretrain", "--shards", shards, *RECIPE, "--out", unbroken)
    assert "already done" in uwfmil(*command).err
    assert "batch_size, which was 10" in uwfmil(*command, "--batch-size=8", expect=2).err


def frozen_while_saving(rank):
    if any(Path("out").glob(".*.part")):
        os.kill(rank, signal.SIGSTOP)
        wait_for(lambda: ") T" in Path(f"/proc/{rank}/stat").read_text(), "the rank to stop")
        if any(Path("out").glob(".*.part")):
            return True
        os.kill(rank, signal.SIGCONT)
    return False


@pytest.mark.slow
def test_killed_twice_once_during_a_save_it_ends_bit_identical(whole):
    command, unbroken = (*whole[0], "--processes=2", "--out", "out", "--set=checkpoint_seconds=0"), whole[1]
    process = spawn(*command)
    wait_for(lambda: progress() >= (0, 2), "the second step")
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
    assert_same_run("out", unbroken)
    assert not list(Path("out").glob(".*.part"))


@pytest.mark.slow
def test_one_rank_with_accumulation_agrees_with_two_and_can_hand_over(whole):
    command, unbroken = (*whole[0], "--out", "out", "--set=micro_batch=7"), whole[1]
    process = spawn(*command)
    wait_for(lambda: progress() >= (1, 0), "the first epoch")
    process.terminate()
    assert process.wait() == 130
    assert progress() > (1, 0)  # saved on the signal, in the middle of the epoch
    process = spawn(*command, "--processes=2")
    assert "It was on 1 rank in fp32, and is now on 2" in process.communicate()[1]
    np.testing.assert_allclose(losses("out"), losses(unbroken), rtol=1e-4)


@pytest.mark.slow
def test_three_ranks_resume_bit_for_bit_too(shards):
    """Unlike two, whose sum is the same in either order."""
    command = ("pretrain", "--shards", shards, *RECIPE, *DINO, "--epochs=1", "--batch-size=6", "--set=crops=1")
    command += ("--processes=3", "--set=checkpoint_seconds=0")
    uwfmil(*command, "--out", "whole")
    process = spawn(*command, "--out", "out")
    wait_for(lambda: progress() >= (0, 1), "the first step")
    process.terminate()
    assert process.wait() == 130 and progress() < (0, 4)
    uwfmil(*command, "--out", "out")
    ours, theirs = (read_arrays(Path(run, "checkpoint.safetensors"), kind="checkpoint")[0] for run in ("out", "whole"))
    assert all(ours[name].tobytes() == theirs[name].tobytes() for name in theirs)


@pytest.mark.slow
def test_it_stops_early_with_black_images_and_more_ranks_than_crops():
    Path("images").mkdir()
    for number in range(10):
        pixels = noise(224, 224, seed=number) | 32
        pixels[30:] *= number >= 2
        Image.fromarray(pixels).save(f"images/{number}.png")
    uwfmil("shard", "images", "--set=size=224", "--workers=1")
    still = ("--set=learning_rate=1e-30", "--set=patience=1", "--set=crops=1", "--set=precision=bf16")
    still += ("--epochs=4", "--set=warmup_epochs=0")
    ran = uwfmil("pretrain", "--model=tiny", "--batch-size=1", "--processes=2", *still)
    assert "Best of 3 epochs: epoch 1" in ran.out


@pytest.mark.usefixtures("in_this_process")
def test_a_loss_that_is_not_finite_leaves_the_last_good_checkpoint(shards, cohort):
    wild = ("--set=learning_rate=1e9", "--set=checkpoint_seconds=0")
    said = uwfmil("pretrain", "--shards", shards, *RECIPE, *wild, "--out", "out", expect=1).err
    assert "not finite" in said
    assert "lower learning_rate" in said and "precision=fp32" not in said  # it ran in fp32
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
        (["--init", "resnet18"], "takes a ViT"),
        (["--method", "distil"], "needs a ViT to train"),
        (["--method", "dinov2"], "did you mean dino"),
        (["--set=batch_size=0"], "batch_size cannot be 0"),
        (["--set=colour=rgb"], "has its own colour"),
        (["--classes", "a,b"], "name that with --probe"),
        (["--probe", "x.csv", "--set=probe.clases=a"], "did you mean classes"),
    ],
)
def test_bad_input(shards, arguments, message):
    assert message in uwfmil("pretrain", "--shards", shards, *arguments, expect=2).err
    assert not Path("runs").exists()


def test_a_stop_during_validation_is_saved_and_changes_nothing(shards):
    settings = Pretraining(model="tiny", epochs=1, batch_size=24, crops=2, workers=0)

    def trainer(folder, stop):
        return trainer_for(shards, settings, folder, stop=stop)

    stopped = trainer("out", stop := Stop())
    stopped.train_epoch()
    stop.request()
    with pytest.raises(Interrupted):
        stopped.end_epoch()
    assert progress() == (0, stopped.schedule.steps)
    assert trainer("out", Stop()).run() == trainer("whole", Stop()).run()


def test_a_compiled_model_is_checked_against_the_plain_one(shards, monkeypatch):
    settings = Pretraining(model="tiny", batch_size=12, crops=1, workers=0, compile=True)

    def train(error):
        monkeypatch.setattr("torch.compile", lambda model: lambda *given: {"loss": model(*given)["loss"] * error})
        monkeypatch.setattr("uwfmil.pretrain.loop.compiling.compile_fault", lambda _: "")
        trainer_for(shards, settings).train_epoch()

    train(1)
    with pytest.raises(WorkError, match="compile=false"):
        train(1.1)


def test_with_no_compiler_nothing_is_queued_unless_the_job_may_have_one(shards, monkeypatch):
    def pretrain(*flags):
        command = "pretrain", "--shards", shards, *RECIPE, "--epochs=1", "--set=compile=true", *flags
        process = spawn(*command)  # torch looks for its compiler once, when it is imported
        return process.communicate()[1], process.returncode

    monkeypatch.setenv("CXX", "no-such-compiler")
    said, code = pretrain()
    assert code == 2 and "no-such-compiler" in said and "compile=false" in said
    assert not list(Path("runs/pretrain").glob("state/jobs/*"))
    monkeypatch.setattr("uwfmil.workflows.pretrain.plan.compile_fault", lambda _: "")  # as on another node
    uwfmil("pretrain", "--shards", shards, *RECIPE, "--epochs=1", "--set=compile=true")
    assert len(metrics("runs/pretrain")) == 1


def on_ranks(count, *script):
    launch = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}", "--master-addr=127.0.0.1"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with_helpers = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    command = [*launch, f"--master-port={port}", *script]
    return subprocess.run(command, env=with_helpers, capture_output=True, text=True, check=False)


@pytest.mark.slow
def test_ranks_that_would_share_a_gpu_are_stopped():
    Path("ranks.py").write_text(
        "import os, pathlib; from uwfmil.pretrain.ranks import Ranks, Pretraining\n"
        "ranks = Ranks(Pretraining(), 'cpu', 2, pathlib.Path())\n"
        "ranks.require_own_gpu(os.environ['RANK']); print('apart', flush=True); ranks.require_own_gpu('one')"
    )
    ran = on_ranks(2, "ranks.py")
    assert ran.stdout.count("apart") == 2 and "2 ranks have 1 GPU between them" in ran.stderr


@pytest.mark.slow
def test_real_ranks_take_the_same_steps_through_a_graphs_buffers():
    ran = on_ranks(3, Path(__file__).with_name("graphed_ranks.py"), "3")
    gaps = [float(line.split()[1]) for line in ran.stdout.splitlines() if line.startswith("apart")]
    assert len(gaps) == 12 and max(gaps) < 1e-3, ran.stdout + ran.stderr[-3000:]


def test_fused_attention_is_compared_with_the_plain_kind_at_the_start(shards, monkeypatch, capsys):
    settings = Pretraining(model="tiny", workers=0)

    def said():
        trainer_for(shards, settings)
        return capsys.readouterr().err

    assert "to plain fp32" not in said()
    monkeypatch.setattr("torch.nn.functional.scaled_dot_product_attention", lambda query, key, value, **_: -value)
    assert "so the run does without it" in said()
    assert not trainer_for(shards, settings).pretext.encoder.blocks[0].attn.fused_attn


def test_a_resumed_run_continues_its_tracker_run(shards, monkeypatch):
    from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

    settings = tiny(epochs=2, crops=1, tracker="tensorboard")
    first = trainer_for(shards, settings)
    first.train_epoch(), first.end_epoch()
    runs = set(Path("out/uwfmil").glob("*/"))
    trainer_for(shards, settings).run()
    assert set(Path("out/uwfmil").glob("*/")) == runs
    events = EventMultiplexer().AddRunsFromDirectory("out/uwfmil").Reload()
    assert [event.step for event in events.Scalars(".", "val_loss")] == [1, 2]

    write_json(Path("out/run.json"), {"id": "abc"})
    start_tracker(accelerator := mock.Mock(), tiny(tracker="wandb"), Path("out"))
    assert accelerator.init_trackers.call_args.args[2] == {"wandb": {"id": "abc", "resume": "allow"}}


def test_unreadable_images_in_foreign_shards_are_counted_and_too_many_stop_the_run(capsys):
    def train(broken):
        with webdataset.TarWriter(f"{broken}.tar") as tar:
            for number in range(20):
                tar.write({"__key__": str(number), "png": b"broken" if number < broken else noise(32, 32, seed=number)})
        index, settings = (
            index_foreign([Path(f"{broken}.tar").absolute()], Images(size=224), Path()),
            tiny(epochs=1, crops=1),
        )
        Pretrainer(Path(str(broken)), index, settings, None, Ranks(settings, "cpu", 1, Path()), Stop()).run()

    train(1)
    assert "1 of 18 training images are damaged" in capsys.readouterr().err
    with pytest.raises(WorkError, match="3 of 18"):
        train(3)


@pytest.mark.parametrize("name", ["run.json", "metrics.jsonl", "loss.png", "epochs/epoch-001.safetensors", "epochs"])
def test_no_file_of_somebody_else_is_replaced(shards, name):
    path = Path("out", name)
    path.parent.mkdir(parents=True)
    path.write_text('{"mine": 1}')
    assert name in uwfmil("pretrain", "--shards", shards, *RECIPE, "--out", "out", expect=2).err
    assert [found for found in Path("out").rglob("*") if found.is_file()] == [path]
    assert path.read_text() == '{"mine": 1}'


def test_a_copied_run_on_copied_shards_is_not_trained_again(unbroken, shards):
    shutil.copytree(unbroken, "run", copy_function=shutil.copy)  # with new times
    shutil.copytree(shards, "shards", copy_function=shutil.copy)
    assert "already done" in uwfmil("pretrain", *RECIPE, "--out", "run").err


def test_a_setting_that_the_run_does_not_read_is_pointed_out(shards):
    ran = uwfmil("pretrain", "--shards", shards, "--set=prototypes=9", "--set=lora_rank=2", "--dry-run")
    assert "does not read prototypes, lora_rank" in ran.err


@pytest.mark.slow
def test_planning_imports_no_torch(shards, cohort):
    arguments = ["pretrain", "--method=dino", f"--shards={shards}/*.tar", f"--probe={cohort}", *CLASSES, "--dry-run"]
    script = f"import sys, uwfmil.cli.main as m; m.run({arguments}); assert 'torch' not in sys.modules"
    assert (
        "1 to do" in subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    )
