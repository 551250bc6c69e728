"""`predict --cache` and `--slurm`. Whatever is found, lost or queued, the files must be those of a plain run."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from in_process import module_without_workers  # noqa: F401
from support import CLASSES, status, uwfmil, write_cohort

from uwfmil.core.spreadsheet import read_csv, write_csv
from uwfmil.mil.saved.networks import Networks

pytestmark = pytest.mark.xdist_group("slurm")
FEW_RESAMPLES = "--set=report.resamples=100"
QUICK = (*CLASSES, "--set=images.size=224", FEW_RESAMPLES, "--folds=2", "--device=cpu", "--referable=moderate")


@pytest.fixture(scope="module")
def model(cohort, encoder, tmp_path_factory):
    out = tmp_path_factory.mktemp("cached") / "model.safetensors"
    uwfmil("train", "--data", cohort, "--encoder", encoder, *QUICK, "--recipe=strong", "--out", out)
    return out


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """24 images, of which one is missing and one is damaged."""
    table = write_cohort(tmp_path_factory.mktemp("site"), 12, seed=1, size=(280, 224))
    rows = read_csv(table)
    (table.parent / rows[3]["image"]).unlink()
    (table.parent / rows[8]["image"]).write_text("no image")
    return table


@pytest.fixture
def encoded(monkeypatch):
    """Grows by one for each image that goes through an encoder."""
    canvases = []
    encode = Networks.encode

    def counting(self, images):
        return encode(self, (canvases.append(canvas) or canvas for canvas in images))

    monkeypatch.setattr(Networks, "encode", counting)
    return canvases


def predicted(model, images, *flags, expect=1):
    """All that a user gets."""
    ran = uwfmil("predict", model, images, "--out=p.csv", FEW_RESAMPLES, *flags, expect=expect)
    return Path("p.csv").read_text(), Path("p-scores.csv").read_text(), ran.out


def test_a_sweeps_features_serve_predict_and_predicts_serve_a_sweep(model, cohort, site, encoder, encoded):
    plain = predicted(model, cohort, expect=0)
    assert len(encoded) == 32
    assert predicted(model, cohort, f"--cache={model.with_suffix('.training')}/cache", expect=0) == plain
    assert len(encoded) == 32

    predicted(model, cohort, "--cache=cache", expect=0)
    packs = sorted(Path("cache/features").glob("*/*"))
    flags = (*QUICK, "--recipe=strong", "--cache=cache")
    uwfmil("train", "--data", cohort, "--encoder", encoder, *flags, "--out=again.safetensors")
    assert sorted(Path("cache/features").glob("*/*")) == packs
    assert Path("again.safetensors").read_bytes() == model.read_bytes()


def test_a_second_run_does_not_even_import_torch(model, site):
    plain = predicted(model, site)
    assert predicted(model, site, "--cache=cache") == plain
    script = "import sys; from uwfmil.cli.main import main; main(); assert 'torch' not in sys.modules"
    arguments = ["predict", model, site, "--out=p.csv", FEW_RESAMPLES, "--cache=cache"]
    ran = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True)
    assert (Path("p.csv").read_text(), Path("p-scores.csv").read_text(), ran.stdout) == plain
    assert "The cache held 24 of 24 images" in ran.stderr

    assert "outputs, from predict" in uwfmil("cache", "cache").out
    assert "choose another --cache" in uwfmil("predict", model, site, "--out=x.csv", "--cache=p.csv", expect=2).err


def test_it_resumes_after_a_kill_and_notices_a_changed_image(model, site, encoded):
    site = shutil.copytree(site.parent, "site") / Path(site.name)
    plain = predicted(model, site, "--cache=cache")
    for pack in Path("cache").rglob("*.pack"):
        os.truncate(pack, pack.stat().st_size // 2)  # as a kill leaves it: half a record, and no index
    encoded.clear()
    assert predicted(model, site, "--cache=cache") == plain
    assert 8 <= len(encoded) <= 13

    first, second = (site.parent / row["image"] for row in read_csv(site)[:2])
    shutil.copy(second, first)
    assert predicted(model, site, "--cache=cache") == predicted(model, site) != plain


def test_a_tuned_models_outputs_are_kept_and_outlast_a_recalibration(model, cohort, site, encoder, encoded):
    flags = (*QUICK, "--recipe=tuned", "--set=head.epochs=1", "--set=images.size=64", "--unit=patient")
    uwfmil("train", "--data", cohort, "--encoder", encoder, *flags, "--out=tuned.safetensors")
    predicted(model, site, "--cache=cache")  # another model's outputs must not be taken for its own
    assert predicted("tuned.safetensors", site, "--cache=cache") == predicted("tuned.safetensors", site)

    rows = [row | {"image": str(site.parent / row["image"])} for row in read_csv(site)]
    write_csv(Path("sample.csv"), list(rows[0]), rows[:2] + rows[4:])
    encoded.clear()
    uwfmil("recalibrate", "tuned.safetensors", "sample.csv", "--out=local.safetensors", "--cache=cache", FEW_RESAMPLES)
    cached = predicted("local.safetensors", site, "--cache=cache")
    assert not encoded
    assert cached == predicted("local.safetensors", site)


def test_predict_gives_the_same_files_as_an_array_on_slurm(cluster, model, site, monkeypatch):
    monkeypatch.setattr("uwfmil.cluster.status.MAX_POLL_SECONDS", 0.3)
    monkeypatch.setattr("uwfmil.cluster.status.MIN_POLL_SECONDS", 0.3)
    monkeypatch.setattr("uwfmil.workflows.predict.plan.MIN_CHUNK", 12)
    Path("cluster.toml").write_text('device = "cpu"')
    site = os.path.relpath(site)
    plain = predicted(model, site)
    Path("p.csv").unlink()
    command = ("predict", model, site, "--out=p.csv", FEW_RESAMPLES)
    assert "--array=0-1" in uwfmil(*command, "--slurm", "--dry-run").out
    assert not Path("p.predicting").exists()

    *files, printed = predicted(model, site, "--slurm", "--wait")
    assert tuple(files) == plain[:2] and printed.endswith(plain[2])  # after the jobs' ids
    assert status("p.predicting")["done"] == 3
    ran = uwfmil(*command, "--slurm", expect=1)
    assert "already done" in ran.err and "The cache held 24 of 24" in ran.err and ran.out == plain[2]

    assert "add --slurm" in uwfmil(*command, "--dry-run", expect=2).err
    assert "without --slurm" in uwfmil(*command, "--slurm", "--heatmaps=maps", expect=2).err
