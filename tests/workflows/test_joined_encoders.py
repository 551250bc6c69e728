"""--encoder A+B, from a sweep's cache to a model that has left it."""

import shutil

import numpy as np
import pytest
import timm
from in_process import module_without_workers  # noqa: F401
from safetensors.torch import save_file
from support import CLASSES, predictions, stamps, uwfmil

from uwfmil.core.arrays import read_arrays
from uwfmil.core.spreadsheet import read_csv
from uwfmil.mil.saved.model_file import read_card

CNN = "timm:test_resnet.r160_in1k"
QUICK = (*CLASSES, "--set=images.size=224", "--set=report.resamples=100", "--folds=2", "--device=cpu")


@pytest.fixture(scope="module")
def cnn(tmp_path_factory):
    path = tmp_path_factory.mktemp("cnn") / "weights.safetensors"
    save_file(timm.create_model(CNN.removeprefix("timm:")).state_dict(), path)
    return path


def bag_vectors(row, sweep):
    key = row["model"].removesuffix(".safetensors")[-10:]
    (file,) = (sweep / "state" / "outputs").glob(f"{key}*")
    return read_arrays(file)[0]["vectors"]


def test_it_reads_both_caches_and_its_models_predict_as_the_sweep_did(cohort, encoder, cnn, tmp_path):
    out = tmp_path / "out"
    joined = f"{encoder}+{CNN}"
    sweep = ("sweep", "--data", cohort, *QUICK, "--recipe=strong", "--seeds=1", "--no-report", "--out", out)
    alone = ("--encoder", encoder, "--encoder", CNN, "--weights", f"{CNN}={cnn}")
    uwfmil(*sweep, *alone)
    cached = stamps(out / "cache", "*.pack")
    uwfmil(*sweep, *alone, "--encoder", joined)
    assert stamps(out / "cache", "*.pack") == cached

    runs = {row["encoder"]: row for row in read_csv(out / "results.csv") if row["fold"] == "0"}
    # Each bag vector is the tiles' mean and then their maximum.
    means = {name: np.split(bag_vectors(row, out), 2, axis=1)[0] for name, row in runs.items()}
    np.testing.assert_array_equal(means[joined], np.hstack([means[str(encoder)], means[CNN]]))

    tested = [row for row in predictions(out) if row["encoder"] == joined and row["fold"] == "0"]
    for cache in ([], ["--cache", out / "cache"]):
        uwfmil("predict", out / runs[joined]["model"], cohort, "--out=new.csv", "--device=cpu", *cache)
        again = {row["image"]: row for row in read_csv(tmp_path / "new.csv")}
        for row in tested:
            for column in filter(lambda name: name.startswith("p_"), row):
                assert float(again[row["image"]][column]) == pytest.approx(float(row[column]), abs=1e-4)


def test_a_trained_model_carries_the_encoder_that_cannot_be_fetched(cohort, encoder, cnn, tmp_path):
    own = shutil.copytree(encoder, tmp_path / "own")
    flags = ("--encoder", f"{CNN} + own", "--weights", f"{CNN}={cnn}")
    uwfmil("train", "--data", cohort, *QUICK, *flags, "--out=model.safetensors")
    shutil.rmtree(own)
    shutil.rmtree(tmp_path / "model.training")
    card = read_card(tmp_path / "model.safetensors")
    assert [member.name for member in card.encoder.joined] == [CNN, "own"]
    assert str(tmp_path.parent) not in card.model_dump_json()

    predict = ("predict", "model.safetensors", cohort, "--out=new.csv", "--device=cpu", "--weights")
    assert "joins 2 encoders" in uwfmil(*predict, cnn, expect=2).err
    uwfmil(*predict, f"{cnn}:")
    assert all(row["predicted"] for row in read_csv(tmp_path / "new.csv"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--encoder=resnet50+"], "does not join different encoders"),
        (["--encoder=resnet50+resnet50"], "does not join different encoders"),
        (["--encoder=resnet50+nothing"], "nothing is not an encoder"),
        (["--encoder=resnet50+vit-b-dinov3", "--set=finetune.blocks=1"], "cannot be tuned"),
    ],
)
def test_what_cannot_be_joined_is_refused(flags, message):
    assert message in uwfmil("sweep", "--data=labels.csv", *flags, expect=2).err
