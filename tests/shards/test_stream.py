"""The order of an epoch, the reader, and shards that another tool wrote."""

import bz2
import gzip
import io
import lzma
import multiprocessing
import os
import pickle
import shutil
import subprocess
import tarfile
from collections import Counter
from functools import partial
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pretexts import (
    CPU,
    in_this_process,  # noqa: F401
    metrics,
    tiny_pretext,
)
from support import InputError, pinned, stamps, uwfmil

from uwfmil.cohort.synthetic import draw_eye
from uwfmil.core.errors import WorkError
from uwfmil.encoders.sources.registry import load_network
from uwfmil.imaging.canvas import load_canvas
from uwfmil.imaging.settings import Images
from uwfmil.migrations.pretraining import first_format_order
from uwfmil.pretrain.feed.batches import Feed
from uwfmil.pretrain.feed.loaders import run_in_loaders
from uwfmil.pretrain.schedule import cut_into_spans
from uwfmil.shards import stream
from uwfmil.shards.codec import foreign_canvas
from uwfmil.shards.foreign import find_tars, index_foreign
from uwfmil.shards.index import read_index
from uwfmil.shards.order import BUFFER, Order, shuffled_order, stored_order
from uwfmil.shards.split_names import tar_splits
from uwfmil.shards.stream import stream_images

CANVAS = Images(size=224)


@given(st.lists(st.integers(0, 400), min_size=1, max_size=12).filter(sum), st.integers(0, 9))
def test_every_order_has_each_image_once(counts, epoch):
    for order in (stored_order(counts), shuffled_order(counts, 0, epoch), Order(*first_format_order(counts, 0, epoch))):
        assert sorted(order.images) == list(range(sum(counts)))


def test_a_lane_goes_front_to_back_through_its_buffer_and_epochs_differ():
    orders = [shuffled_order([500] * 40, 0, epoch) for epoch in (1, 2, 1)]
    assert orders[0].images.tolist() == orders[2].images.tolist() != orders[1].images.tolist()
    images, lanes = orders[0]
    assert len(set(images[:96] // 500)) == 40  # one batch draws on every shard
    for lane in (images[lanes == number] for number in range(96)):
        assert (np.diff(lane) < 0).mean() > 0.3
        for shard in set(lane // 500):
            own = lane[lane // 500 == shard]
            assert np.abs(own - np.sort(own)).max() < BUFFER


def test_the_reader_opens_a_shard_once_for_each_lane_and_gives_what_stock_webdataset_does(shards, monkeypatch):
    index, opened, open_tar = read_index(shards), Counter(), stream.open_tar
    paths = [str(shards / shard.name) for shard in index.in_split("train")]
    expected = [sample["png"] for sample in webdataset.WebDataset(paths, shardshuffle=False)]
    monkeypatch.setattr(stream, "open_tar", lambda path: opened.update([path]) or open_tar(path))
    images, lanes = shuffled_order([shard.count for shard in index.in_split("train")], 0, 1)
    assert list(stream_images(index, "train", Order(images, lanes))) == [expected[image] for image in images]
    assert len(paths) <= opened.total() < len(paths) + len(set(lanes))
    resumed = Order(images[7::3], lanes[7::3])
    assert list(stream_images(index, "train", resumed)) == [expected[image] for image in resumed.images]


@pytest.mark.parametrize("method", ["mae", "dino"])
def test_a_batch_depends_on_neither_ranks_loaders_nor_where_the_epoch_resumed(shards, method):
    index, pretext, spans = read_index(shards), tiny_pretext(method=method, crops=3), cut_into_spans(0, 40, 10)
    whole = list(Feed(index, "train", pretext).batches(1, spans, 0, CPU))[1:]
    parts = [list(Feed(index, "train", pretext, rank, 3).batches(1, spans[1:], rank, CPU)) for rank in range(3)]
    for batch, *shares in zip(whole, *parts, strict=True):
        assert sorted(torch.cat([share.slots for share in shares]).tolist()) == list(range(10))
        for share in shares:
            assert share.slots.tolist() == sorted(share.slots.tolist())
            assert all(torch.equal(views, batch.views[name][share.slots]) for name, views in share.views.items())
    assert next(Feed(index, "train", pretext, 1, 2).batches(1, [(0, 3)], 1, CPU)).weight.tolist() == [0]


def test_a_loader_is_sent_no_weights():
    pretext = tiny_pretext(method="dino")
    assert len(pickle.dumps(pretext.without_weights())) < 10_000 < len(pickle.dumps(pretext))


def test_damage_that_appears_during_a_run_is_named(shards):
    index = read_index(Path(shutil.copytree(shards, "s")))
    with Path("s/val-000000.tar").open("r+b") as file:
        file.seek(1000)
        file.write(b"damage")
    with pytest.raises(WorkError, match=r"^Damaged shards: val-000000\.tar"):
        list(Feed(index, "val", tiny_pretext()).batches(0, [(0, 8)], 1, CPU))


def test_any_error_in_a_loader_reaches_the_rank_with_its_cause():
    with pytest.raises(WorkError, match=r"^A loader failed with ValueError: could not convert string to float: 'a'$"):
        list(run_in_loaders([partial(float, "a")], pin_memory=False, fork=True))


def test_a_loader_outlives_slurms_signals_and_ends_on_its_ranks(shards):
    others = multiprocessing.active_children()
    batches = Feed(read_index(shards), "train", tiny_pretext()).batches(1, cut_into_spans(0, 192, 8), 1, CPU)
    next(batches)
    (loader,) = set(multiprocessing.active_children()).difference(others)
    server = int(Path(f"/proc/{loader.pid}/stat").read_text().rpartition(")")[2].split()[1])
    assert server != os.getpid()  # a fork of a rank could wait for ever on a lock of CUDA's or NCCL's
    subprocess.run(["sh", "-c", f"kill -USR2 {loader.pid} {server}; kill -TERM {loader.pid} {server}"], check=True)
    assert sum(batch.size for batch in islice(batches, 20)) == 160  # more than it had made ahead
    loader.terminate()  # as Python does when it exits, before it waits without a limit
    loader.join(60)
    assert loader.exitcode == 0


def encoded(image, kind):
    image.save(buffer := io.BytesIO(), kind, **({"lossless": True} if kind == "WEBP" else {}))
    return buffer.getvalue()


def write_tar(path, members):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if str(path).endswith("gz") else "w") as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))


def foreign(source):
    return index_foreign(find_tars(Path(source)), CANVAS, Path("kept"))


@pytest.mark.parametrize("tar", ["a #1?/0.tar", "0.tar.gz"])
def test_any_usual_image_in_a_foreign_tar_is_the_canvas_of_its_file(tar):
    eye = draw_eye(0, size=(300, 240))
    eye.save("eye.png")
    deep = Image.fromarray(np.asarray(eye.convert("L")).astype(np.uint16) * 257)
    kinds = {
        "a.PNG": "PNG",
        "b.image.webp": "WEBP",
        "1.2.840.tif": "TIFF",
        "1.2.841.bmp": "BMP",
        "é/" * 80 + "c.ppm": "PPM",
    }
    images = {name: encoded(eye, kind) for name, kind in kinds.items()} | {"d.png": encoded(deep, "PNG")}
    others = {"a.json": b"{}", "a.mask.png": b"no", "._b.png": b"no", "e.cls": b"1"}
    write_tar(tar, dict(sorted((images | others).items())))
    index, expected = foreign(tar), load_canvas(Path("eye.png"), CANVAS).pixels
    found = [
        content
        for split in ("train", "val")
        for content in stream_images(index, split, stored_order([index.count(split)]))
    ]
    assert found == [images[name] for name in sorted(images)]
    assert all(np.array_equal(foreign_canvas(content, CANVAS), expected) for content in found)


def test_foreign_shards_by_folder_or_pattern_with_their_own_split_or_ours():
    for number in range(4):
        write_tar(f"theirs/{number:03}.tar", {f"{number}-{image}.jpg": b"x" for image in range(5)})
    assert [(shard.split, shard.count) for shard in foreign("theirs").shards[-2:]] == [("train", 3), ("val", 2)]
    assert foreign("theirs").key == foreign("theirs/{000..003}.tar").key == foreign("theirs/*.tar").key
    assert foreign("theirs/{001..002}.tar").count("train") == 9
    with pytest.raises(InputError, match=r"no theirs/004\.tar"):
        foreign("theirs/{000..004}.tar")
    Path("theirs/002.tar").rename("theirs/eyes-validation-0.tar")
    Path("theirs/003.tar").rename("theirs/test_0.tar")
    assert [foreign("theirs").count(split) for split in ("train", "val", "test")] == [10, 5, 5]
    Path("theirs/001.tar").write_bytes(Path("theirs/001.tar").read_bytes()[:2048])  # between two members
    with pytest.raises(InputError, match=r"001\.tar is cut short"):
        foreign("theirs")


@pytest.mark.parametrize(
    ("split", "names"),
    [
        ("test", "testing-000 Test_0 x-test-00 TEST1 testset-0 EyesTestA holdout-0 Held-Out_1 eval-0 pretrain-test-0"),
        ("test", "test/000 Testing/site1/000 test_images/000 test/train-000 eyes_holdout/000"),
        ("val", "val0 valid-0 x.Validation.0 dev-0 devset val2017/000 train/val-000"),
        ("train", "latest-000 contest_0 Latest/000 interval-0 device-0 retrieval medieval trainval-0 test_run-train-0"),
    ],
)
def test_a_tars_split_however_it_is_spelt(split, names):
    for name in names.split():
        tars = [Path("/dev/test-run/000.tar"), Path(f"/dev/test-run/{name}.tar")]
        assert tar_splits(tars) == ["train", split], name


def streamed(index, split):
    return list(stream_images(index, split, stored_order([shard.count for shard in index.in_split(split)])))


def test_held_out_folders_inside_a_tar_and_a_folder_of_test_tars_alone():
    folders = ["train"] * 4 + ["test", "Train", "valid", "latest"]
    write_tar("all/0.tar", {f"{name}/{number}.jpg": name.encode() for number, name in enumerate(folders)})
    assert streamed(foreign("all"), "train") == [b"train"] * 4 + [b"Train", b"latest"]
    assert (streamed(foreign("all"), "val"), streamed(foreign("all"), "test")) == ([b"valid"], [b"test"])
    write_tar("rooted/0.tar", {f"home/dev/{number}.jpg": b"x" for number in range(10)})
    assert foreign("rooted").count("train") == 9
    write_tar("test/0.tar", {"0.jpg": b"x"})
    assert "has no train images" in uwfmil("pretrain", "--shards", "test", expect=2).err


@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_tars_joined_with_cat_are_counted_and_streamed_whole(compress):
    """The parts repeat each other's names and sizes, so only an image's offset tells it apart."""
    parts = []
    for part in range(3):
        write_tar("part.tar", {f"{image}.jpg": f"{10 * part + image:02}".encode() * 400 for image in range(10)})
        parts.append(Path("part.tar").read_bytes())
    Path("all.tar").write_bytes(b"".join(map(compress, parts)))
    index = foreign("all.tar")
    assert [index.count(split) for split in ("train", "val")] == [27, 3]
    for images in (np.arange(27), np.array([3, 15, 26]), shuffled_order([27], 0, 1).images):
        found = stream_images(index, "train", Order(images, np.zeros_like(images)))
        assert [int(content[:2]) for content in found] == images.tolist()

    for damaged in (parts[1][:1536], parts[1][:100], parts[1][:1536] + b"?" + parts[1][1537:]):
        Path("all.tar").write_bytes(compress(parts[0]) + compress(damaged))
        with pytest.raises(InputError, match="is cut short"):
            foreign("all.tar")


def test_a_run_does_not_resume_on_tars_whose_split_or_images_have_changed():
    def write(folder, content):
        write_tar(f"theirs/{folder}/{folder[-1]}.tar", {f"{number}.jpg": content for number in range(5)})

    for folder in ("a0", "a1", "val2"):
        write(folder, b"one")
    command = ("pretrain", "--shards", "theirs", "--out", "run", "--device=cpu")
    with mock.patch("uwfmil.cluster.local.run_ranks"):
        uwfmil(*command, expect=1)
    Path("run/epoch.safetensors").touch()  # as if it had trained
    shutil.copytree("theirs", "copy", copy_function=shutil.copy)
    uwfmil(*command, "--shards", "copy", "--dry-run")

    Path("copy/a1").rename("copy/b-test")
    assert "in another way (10 train, 5 val, 0 test)" in uwfmil(*command, "--shards", "copy", expect=2).err
    write("a1", b"two")
    assert "have changed since" in uwfmil(*command, expect=2).err


def test_our_own_tars_with_no_index_do_not_pass_for_foreign_ones(shards):
    Path(shutil.copytree(shards, "s"), "index.json").unlink()
    assert "There is no s/index.json" in uwfmil("pretrain", "--shards", "s", expect=2).err


@pytest.mark.slow
@pytest.mark.usefixtures("in_this_process")
def test_pretraining_in_colour_on_what_webdatasets_own_writer_wrote():
    Path("theirs").mkdir()
    with webdataset.ShardWriter("theirs/%03d.tar", maxcount=7, verbose=0) as writer:
        for number in range(20):
            content = b"broken" if number == 3 else encoded(draw_eye(number, size=(300, 240)), "JPEG")
            writer.write({"__key__": f"eye{number}", "jpeg": content, "json": {"number": number}})
    Path("theirs/index.json").write_text('{"theirs": 1}')
    before, small = stamps("theirs", "*"), ("--model=tiny", "--epochs=1", "--batch-size=6", "--set=crops=1")
    command = ("pretrain", *small, "--set=size=256", "--set=colour=rgb", "--device=cpu", "--out", "run")
    ran = uwfmil(*command, "--shards", "theirs/{000..002}.tar")
    assert "18 train, 2 val, 0 test" in ran.err
    assert "--set=images.size=256 --set=images.colour=rgb" in ran.err
    assert metrics("run")[0]["val_loss"] > 0
    assert "already done" in uwfmil(*command, "--shards", "theirs").err
    assert stamps("theirs", "*") == before
    assert "other settings (shards)" in uwfmil(*command, "--shards", "theirs/{000..001}.tar", expect=2).err
    assert load_network(pinned("run")).channels == 3
