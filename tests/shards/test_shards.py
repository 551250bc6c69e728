"""What `shard` writes, what it leaves out, and how it mends a damaged set."""

import io
import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import webdataset
from PIL import Image
from support import stamps, uwfmil

from uwfmil.cluster.step import Needs
from uwfmil.cohort.synthetic import draw_eye
from uwfmil.core.spreadsheet import read_csv
from uwfmil.core.stop import Stop
from uwfmil.imaging.canvas import load_canvas
from uwfmil.imaging.repeats import SIGNATURE
from uwfmil.imaging.settings import Images
from uwfmil.shards.codec import decompress
from uwfmil.shards.index import Index, read_index
from uwfmil.shards.layout import SourceFile, lay_out
from uwfmil.shards.order import stored_order
from uwfmil.shards.pack import pack_shard
from uwfmil.shards.settings import Sharding
from uwfmil.shards.stream import stream_images
from uwfmil.workflows.shard.steps.pack import PackStep

SMALL = ("--set=size=224", "--workers=1")


@pytest.fixture(autouse=True)
def packing_in_this_process(monkeypatch):
    """A worker takes seconds to start. The `shards` fixture is packed by real ones."""
    monkeypatch.setattr(PackStep, "default_needs", Needs("thread"))


def test_stock_webdataset_reads_every_image_losslessly_with_no_names(shards, cohort):
    sources = {row["key"]: row for row in read_csv(shards / "private" / "sources.csv")}
    samples = list(webdataset.WebDataset(sorted(map(str, shards.glob("*.tar"))), shardshuffle=False))
    assert sorted(sample["__key__"] for sample in samples) == sorted(sources)
    assert len(samples) == 32
    expected = load_canvas(cohort.parent / sources[samples[0]["__key__"]]["image"], Images(size=320)).pixels[0]
    assert (np.asarray(Image.open(io.BytesIO(samples[0]["png"]))) == expected).all()
    assert not any(b"synthetic" in path.read_bytes() for path in shards.iterdir() if path.is_file())
    assert len({(row["patient"], row["shard"].partition("-")[0]) for row in sources.values()}) == 16


@pytest.mark.parametrize(("colour", "format", "most"), [("rgb", "png", 0), ("red-green", "jpeg", 2)])
def test_colour_shards(cohort, colour, format, most):
    source, settings = next(cohort.parent.glob("images/*")), Sharding(size=224, colour=colour, format=format)
    packed = pack_shard(Path("train-000000.tar"), [str(source)], settings, np.zeros((0, SIGNATURE)), Stop())
    index = Index(Path(), [packed.shard], settings.model_dump())
    found = decompress(next(stream_images(index, "train", stored_order([1]))))
    expected = load_canvas(source, Images(size=224, colour=colour)).pixels
    assert found.shape == (index.canvas.channels, 224, 224) == expected.shape
    assert np.abs(found.astype(int) - expected).mean() <= most


@pytest.mark.parametrize(("count", "expected"), [(3, [1, 1, 1]), (30, [24, 3, 3]), (5000, [4000, 500, 500])])
def test_the_split_is_8_1_1_and_shuffled(count, expected):
    shards = lay_out([SourceFile(f"{n:05}", "", "", "") for n in range(count)], Sharding())
    assert [
        sum(len(rows) for name, rows in shards.items() if name.startswith(s)) for s in ("train", "val", "test")
    ] == expected
    if count == 5000:
        assert sum(name.startswith("train") for name in shards) == 64
        assert np.ptp(shards["train-000000.tar"]) > 4000


def test_bad_files_copies_and_labelled_cohorts_stay_out(cohort):
    shutil.copytree(cohort.parent / "images", "all")
    Path("all/cut.jpg").write_bytes(Path("all/synthetic-000-L.jpg").read_bytes()[:3000])
    Image.new("L", (300, 300)).save("all/black.png")
    shutil.copy("all/synthetic-009-L.jpg", "all/synthetic-009-L.copy.jpg")
    Path("labelled").mkdir()
    shutil.copy("all/synthetic-001-L.jpg", "labelled/renamed.jpg")
    Image.open("all/synthetic-002-R.jpg").resize((350, 280)).save("labelled/resized.png")
    draw_eye(777, size=(420, 336)).save("labelled/synthetic-003-later.jpg")
    uwfmil(
        "shard", "all", *SMALL, "--format", "jpeg", "--exclude", "labelled", "--patient-pattern", r"\d{3}|^cut|^black"
    )
    reasons = {row["image"]: row["reason"] for row in read_csv(Path("shards/private/left-out.csv"))}
    assert {name.removeprefix("synthetic-"): reason.partition(":")[0] for name, reason in reasons.items()} == {
        "cut.jpg": "unreadable",
        "black.png": "blank",
        "009-L.jpg": "duplicate",
        **dict.fromkeys(("001-L.jpg", "001-R.jpg", "002-R.jpg", "003-L.jpg", "003-R.jpg"), "excluded"),
    }
    assert "--exclude" in uwfmil("shard", "all", *SMALL, "--format", "jpeg", expect=2).err
    with tarfile.open("shards/train-000000.tar") as tar:
        assert tar.getnames()[0] == "train-000000-000000.jpg"


def test_too_many_bad_files_fail_the_run_and_the_limit_is_a_setting(own_cohort):
    for path in sorted(own_cohort.parent.glob("images/*"))[:5]:
        os.truncate(path, 2000)
    assert "5 of 32" in uwfmil("shard", own_cohort, *SMALL, expect=1).err
    assert not Path("shards/index.json").exists()
    packed = stamps("shards", "*.tar")
    uwfmil("shard", own_cohort, *SMALL, "--set=max_rejected=0.2")
    assert stamps("shards", "*.tar") == packed


def test_damage_is_named_and_only_that_shard_is_packed_again(cohort):
    command = ("shard", cohort, *SMALL, "--set=shard_size=9")
    uwfmil(*command)
    assert "32 images match" in uwfmil("shard", "--verify").out
    key, before, victim = read_index(Path("shards")).key, stamps("shards", "*.tar"), Path("shards/train-000001.tar")
    content = victim.read_bytes()
    for damaged in (
        content[: len(content) // 1024 * 512],
        content[:2000] + bytes([content[2000] ^ 1]) + content[2001:],
    ):
        victim.write_bytes(damaged)
        assert victim.name in uwfmil("shard", "--verify", expect=1).err
        assert victim.name in uwfmil("pretrain", expect=2).err
        uwfmil(*command)
        assert victim.read_bytes() == content
    assert read_index(Path("shards")).key == key
    assert [path for path, stamp in stamps("shards", "*.tar").items() if before[path] != stamp] == [victim]

    assert "--overwrite" in uwfmil("shard", cohort, *SMALL, expect=2).err
    assert read_index(Path("shards")).key == key
    uwfmil("shard", cohort, *SMALL, "--overwrite")
    assert len(list(Path("shards").glob("*.tar"))) == 3


def test_shards_whose_origin_is_lost_are_kept_until_overwrite_packs_them_alike(cohort):
    command = ("shard", cohort, *SMALL)
    uwfmil(*command)
    key, before = read_index(Path("shards")).key, stamps("shards", "*.tar")
    Path("shards/private/state/origin.json").unlink()
    assert "no record of the images and flags" in uwfmil(*command, expect=2).err
    assert stamps("shards", "*.tar") == before
    uwfmil(*command, "--overwrite")
    assert read_index(Path("shards")).key == key
    assert "made with other" in uwfmil(*command, "--set=shard_size=9", expect=2).err


def test_overwrite_is_needed_once_where_other_flags_pack_the_same_shards(cohort):
    Path("labelled").mkdir()
    shutil.copy(cohort.parent / "images/synthetic-001-L.jpg", "labelled/one.jpg")
    Path("kept-out.csv").write_text("image\nlabelled/one.jpg\n")
    command = ("shard", cohort, *SMALL, "--exclude")
    uwfmil(*command, "kept-out.csv")
    before = stamps("shards", "*.tar")
    Path("kept-out.csv").rename("renamed.csv")
    assert "made with other" in uwfmil(*command, "renamed.csv", expect=2).err
    uwfmil(*command, "renamed.csv", "--overwrite")
    assert "already done" in uwfmil(*command, "renamed.csv").err
    assert stamps("shards", "*.tar") == before


def test_a_labelled_patients_other_eye_stays_out_where_only_the_files_names_give_the_patient(cohort):
    Path("all").mkdir()
    for path in (cohort.parent / "images").iterdir():
        shutil.copy(path, "all")
    Path("labelled.csv").write_text("image,label\nall/synthetic-000-L.jpg,0\nall/synthetic-001-R.jpg,1\n")
    uwfmil("shard", "all", *SMALL, "--format=jpeg", "--exclude", "labelled.csv")
    left_out = {row["image"] for row in read_csv(Path("shards/private/left-out.csv"))}
    assert left_out == {f"synthetic-00{patient}-{eye}.jpg" for patient in (0, 1) for eye in "LR"}
