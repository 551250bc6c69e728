"""Which images count as changed: by their content, whatever their sizes and times say."""

import json
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from support import pinned, write_encoder

from uwfmil.cohort.cohort import Cohort
from uwfmil.cohort.example import Example, ImageFile
from uwfmil.cohort.settings import Dataset
from uwfmil.core.errors import WorkError
from uwfmil.core.keys import hash_file, size_and_time, stamp_of
from uwfmil.encoders.pinning import pin, verified
from uwfmil.encoders.sources.registry import parse_encoder
from uwfmil.features.prepare import Manifest
from uwfmil.workflows.sweep import stamps as stamps_module
from uwfmil.workflows.sweep.stamps import ImageStamps

STATE = Path("state")
ARCHIVE_TIME = (1_700_000_000, 1_700_000_000)


def write_images(names):
    """All of one size and time, as an archive can leave them."""
    for number, name in enumerate(names):
        path = Path("data", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{number:08}")
        os.utime(path, ARCHIVE_TIME)


def files_in(folder):
    return sorted(str(path.absolute()) for path in Path(folder).rglob("*.jpg"))


def look(folder="data"):
    """What task keys would be made of: each image's first path and content id."""
    examples = [Example((ImageFile(path, path),), 0) for path in files_in(folder)]
    stamps = ImageStamps(STATE)
    traced = stamps.trace({"d": Cohort(Dataset(source=folder), [], "binary", examples)})["d"]
    stamps.save()
    images = [example.image for example in traced.examples]
    return [(image.first_path or image.path, stamps.content_id(image.path)) for image in images]


def prepare(stamp=stamp_of):
    facts = [{"path": path, "stamp": stamp(path), "sha256": hash_file(path)} for path in files_in("data")]
    Manifest(facts, np.zeros((len(facts), 1), np.int8)).write(STATE / "prepared" / "chunk.safetensors")


def changed(before, after):
    return [number for number, (old, new) in enumerate(zip(before, after, strict=True)) if old != new]


@pytest.fixture
def hashed(monkeypatch):
    paths = []
    monkeypatch.setattr(stamps_module, "content_hash", lambda path: paths.append(path) or hash_file(path))
    return paths


@pytest.fixture
def before():
    write_images([f"{number}.jpg" for number in range(4)])
    first = look()
    prepare()
    time.sleep(0.02)  # the clock that gives files their change times ticks every few milliseconds
    return first


def swap(one, other):
    Path(one).rename("spare")
    Path(other).rename(one)
    Path("spare").rename(other)


def test_files_that_swap_names_or_are_rewritten_in_place_have_changed(before):
    swap("data/0.jpg", "data/1.jpg")
    Path("data/3.jpg").write_text("anything")
    os.utime("data/3.jpg", ARCHIVE_TIME)
    assert len({size_and_time(path) for path in files_in("data")}) == 1
    assert changed(before, look()) == [0, 1, 3]


def test_a_touch_a_chmod_and_a_hard_link_cost_one_hash_and_nothing_else(before, hashed):
    for _ in range(3):  # by the last, no manifest has the stamp that was seen before
        os.utime("data/0.jpg")
        assert look() == before
    Path("data/1.jpg").chmod(0o600)
    os.link("data/2.jpg", "link")
    hashed.clear()
    assert look() == look() == before
    assert sorted(path.name for path in hashed) == ["1.jpg", "2.jpg"]


def test_every_image_of_a_large_copy_is_hashed_and_only_the_different_one_has_changed(hashed):
    write_images([f"patient{number // 2:04}/{'LR'[number % 2]}.jpg" for number in range(2100)])
    before = look()
    prepare()
    shutil.copytree("data", "copy")
    Path(files_in("copy")[-1]).write_text("anything")
    os.utime(files_in("copy")[-1], ARCHIVE_TIME)
    assert changed(before, look("copy")) == [2099]
    assert len(hashed) == 2100


def test_a_project_can_move_twice_and_come_back(before):
    for old, new in (("data", "second"), ("second", "third"), ("third", "data")):
        shutil.copytree(old, new, copy_function=shutil.copy)
        shutil.rmtree(old)
        assert look(new) == before


def test_the_releases_stamps_are_not_trusted_and_the_planner_leaves_the_hashing_to_the_tasks(monkeypatch):
    write_images([f"{number}.jpg" for number in range(4)])
    prepare(stamp=size_and_time)
    before = [(path, size_and_time(path)) for path in files_in("data")]
    images = {path: [stamp, stamp] for path, stamp in before}
    (STATE / "stamps.json").write_text(json.dumps({"format": "state", "version": 1, "images": images}))
    swap("data/1.jpg", "data/2.jpg")
    monkeypatch.setattr("uwfmil.workflows.sweep.stamps.content_hash", None)
    assert changed(before, look()) == [0, 1, 2, 3]


def test_a_checkpoint_replaced_by_one_of_its_size_and_time_is_pinned_anew():
    files = [write_encoder(Path(name), seed) / "encoder.safetensors" for seed, name in enumerate("ab")]
    for file in files:
        os.utime(file, ARCHIVE_TIME)
    assert size_and_time(files[0]) == size_and_time(files[1])
    wanted = parse_encoder("a", Path.cwd())
    first = pin(wanted, Path("cache"))
    swap(*files)
    assert pin(wanted, Path("cache")).sha256 == hash_file(files[0]) != first.sha256 == pinned("b").sha256
    with pytest.raises(WorkError, match="changed after this task was planned"):
        verified(first)
