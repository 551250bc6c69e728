"""Running `shard` again: what it keeps, what it replaces, and whose files it never touches."""

import os
import shutil
import tarfile
from pathlib import Path

import pytest
from PIL import Image
from support import noise, uwfmil

from uwfmil.cluster.step import Needs
from uwfmil.core.spreadsheet import read_csv
from uwfmil.shards.index import read_index
from uwfmil.workflows.shard.steps import pack as pack_stage

COMMAND = ("shard", "images", "--exclude", "labelled", "--set=size=224", "--set=shard_size=6", "--workers=1")
IMAGES = 24  # of which the last is in the labelled cohort too


@pytest.fixture(autouse=True)
def packed(monkeypatch):
    """The names of the tars that get packed. That is done in this process, since workers are not what is tested."""
    names = []
    pack_shard = pack_stage.pack_shard

    def counting(path, *arguments):
        names.append(f"{path.stem}.tar")
        return pack_shard(path, *arguments)

    monkeypatch.setattr(pack_stage.PackStep, "default_needs", Needs("thread"))
    monkeypatch.setattr(pack_stage, "pack_shard", counting)
    return names


def draw(path, seed):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(noise(24, 24, seed=seed)).resize((64, 64)).save(path)
    os.utime(path, (1_700_000_000, 1_700_000_000))


def write_images():
    for number in range(IMAGES):
        draw(f"images/{number:02}.tif", number)
    draw("labelled/a.tif", IMAGES - 1)
    draw("labelled/b.tif", 99)


@pytest.fixture
def good_set(packed):
    write_images()
    uwfmil(*COMMAND)
    packed.clear()
    return published()


def published(folder="shards"):
    paths = [*Path(folder).glob("*"), *Path(folder).glob("private/*")]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths if path.is_file()}


def stored_images():
    return {row["image"] for row in read_csv(Path("shards/private/sources.csv"))}


DAMAGE = {"empty": lambda path: os.truncate(path, 0), "cut": lambda path: os.truncate(path, 900), "gone": Path.unlink}


@pytest.mark.parametrize(("damage", "count"), [("empty", 24), ("empty", 1), ("cut", 2), ("gone", 1), ("gone", 12)])
def test_a_failed_sync_changes_nothing_and_a_good_one_packs_nothing(good_set, packed, damage, count):
    for path in sorted(Path("images").iterdir())[:count]:
        DAMAGE[damage](path)
    assert "The shards that were there are kept" in uwfmil(*COMMAND, expect=1).err
    assert published() == good_set
    assert len(read_csv(Path("shards/private/state/refused.csv"))) == count

    write_images()
    packed.clear()
    uwfmil(*COMMAND)
    assert published() == good_set
    assert packed == []
    assert not list(Path("shards").rglob("*.draft"))


def test_overwrite_goes_on_without_a_few_lost_images_but_not_without_many(good_set, packed):
    os.truncate("images/00.tif", 0)
    assert "would lose 1 image" in uwfmil(*COMMAND, expect=1).err
    uwfmil(*COMMAND, "--overwrite")
    assert stored_images() == {f"{number:02}.tif" for number in range(1, IMAGES - 1)}
    assert len(packed) == 1
    assert "22 images match" in uwfmil("shard", "--verify").out

    before = published()
    for number in range(1, 5):  # empty files have the same bytes, and are not thereby harmless duplicates
        os.truncate(f"images/{number:02}.tif", 0)
    assert "5 of 24 images cannot be used" in uwfmil(*COMMAND, "--overwrite", expect=1).err
    assert published() == before


def test_a_damaged_excluded_cohort_does_not_let_its_images_in(good_set):
    os.truncate("labelled/a.tif", 0)
    assert "would gain 1 image" in uwfmil(*COMMAND, expect=1).err
    assert published() == good_set


def test_new_renamed_and_edited_images_need_no_flag(good_set):
    draw("images/new.tif", 50)
    draw("images/01.tif", 51)
    Path("images/02.tif").rename("images/renamed.tif")
    uwfmil(*COMMAND)
    assert len(stored_images()) == IMAGES
    assert {"new.tif", "01.tif", "renamed.tif"} <= stored_images()
    assert "24 images match" in uwfmil("shard", "--verify").out


def test_images_of_one_size_and_time_that_change_names_are_noticed(good_set):
    for old, new in (("00.tif", "x"), ("01.tif", "00.tif"), ("x", "01.tif")):
        Path("images", old).rename(Path("images", new))
    key = read_index(Path("shards")).key
    uwfmil(*COMMAND)
    uwfmil(*COMMAND, "--out", "fresh")
    assert key != read_index(Path("shards")).key == read_index(Path("fresh")).key


def test_a_copied_project_is_not_packed_again(good_set, packed, monkeypatch):
    for name in ("images", "labelled", "shards"):
        shutil.copytree(name, Path("copy", name), copy_function=shutil.copy)  # with new times
    key = read_index(Path("shards")).key
    monkeypatch.chdir("copy")
    uwfmil(*COMMAND)
    assert packed == []
    assert read_index(Path("shards")).key == key
    assert "already done" in uwfmil(*COMMAND).err


def test_a_failure_while_packing_leaves_the_old_set(good_set, monkeypatch):
    draw("images/new.tif", 50)
    pack_shard = pack_stage.pack_shard

    def all_but_the_last(path, *arguments):
        if path.stem == "test-000000":
            raise OSError("the node went down")
        return pack_shard(path, *arguments)

    monkeypatch.setattr(pack_stage, "pack_shard", all_but_the_last)
    uwfmil(*COMMAND, expect=1)
    assert list(Path("shards").rglob("*.draft"))
    assert published() == good_set


def test_an_image_that_goes_bad_after_it_was_hashed_is_not_recorded_as_bad(packed, monkeypatch):
    write_images()
    pack_shard = pack_stage.pack_shard
    with monkeypatch.context() as patch:
        patch.setattr(pack_stage, "pack_shard", lambda *given: os.truncate("images/00.tif", 0) or pack_shard(*given))
        assert "changed while it was being packed" in uwfmil(*COMMAND, expect=1).err
    write_images()
    uwfmil(*COMMAND)
    assert len(stored_images()) == IMAGES - 1


def test_a_kill_among_the_renames_is_made_good_without_the_sources(good_set, monkeypatch):
    draw("images/new.tif", 50)
    uwfmil(*COMMAND, "--out", "fresh")
    replace = Path.replace
    moved = []

    def only_one_tar(path, target):
        if path.suffix == ".draft":
            moved.append(path)
        if len(moved) == 2:
            moved.append("no more failures")
            raise OSError("killed")
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", only_one_tar)
        uwfmil(*COMMAND, expect=1)
    assert "Damaged shards" in uwfmil("pretrain", "--dry-run", expect=2).err

    shutil.rmtree("images")
    uwfmil(*COMMAND, expect=2)
    assert "24 images match" in uwfmil("shard", "--verify").out
    assert read_index(Path("shards")).key == read_index(Path("fresh")).key
    assert "new.tif" in stored_images()


def write_foreign(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if path.endswith(".tar"):
        with tarfile.open(path, "w") as tar:
            tar.add("images/00.tif")
    else:
        Path(path).write_text('{"mine": 1}')


@pytest.mark.parametrize("name", ["train-000000.tar", "index.json", "private/sources.csv"])
def test_overwrite_replaces_no_file_of_another_tool(name):
    write_images()
    write_foreign(f"shards/{name}")
    before = published()
    assert f"{name} was not written by this command" in uwfmil(*COMMAND, "--overwrite", expect=2).err
    assert published() == before
    assert not Path("shards/private/state").exists()


def test_a_smaller_set_removes_our_spare_tars_and_no_others(good_set):
    write_foreign("shards/train-000099.tar")
    uwfmil(*COMMAND, "--set=shard_size=100", "--overwrite")
    names = {path.stem for path in Path("shards").glob("*.tar")}
    assert names == {"train-000000", "train-000099", "val-000000", "test-000000"}


def test_the_contact_sheet_replaces_only_an_earlier_one(own_cohort):
    command = ("check", own_cohort, "--folds=2", "--set=images.size=224", "--classes=none,mild,moderate,severe")
    draw("figure.png", 0)
    before = Path("figure.png").read_bytes()
    assert "--contact-sheet" in uwfmil(*command, "--contact-sheet=figure.png", expect=2).err
    assert Path("figure.png").read_bytes() == before
    for _ in range(2):
        uwfmil(*command, "--contact-sheet=sheet.png")
    assert Image.open("sheet.png").width > 1000
