"""Packs, and a cache that is shared, looked at and pruned."""

import errno
import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from in_process import without_workers
from support import CLASSES, SMALL, predictions, status, uwfmil

from uwfmil.core.files import DamagedFile
from uwfmil.features.store import ArrayStore

QUICK = (*CLASSES, *SMALL, "--seeds=1", "--folds=2", "--no-report", "--workers=1", "--recipe=strong")
KEYS = [letter * 64 for letter in "abc"]


def write_store(folder, offset=0):
    shutil.rmtree(folder, ignore_errors=True)
    with ArrayStore(Path(folder)).writing() as keep:
        for number, key in enumerate(KEYS):
            keep(key, {"mean": np.full((2, 5), offset + number + 1, np.float32), "places": np.arange(2)}, {"n": number})
    return next(Path(folder).iterdir())


def readable(folder):
    """Whatever can be read must be right."""
    store = ArrayStore(Path(folder))
    found = [number for number, key in enumerate(KEYS) if store.verified_file(key)]
    for number in found:
        arrays, about = store.read(KEYS[number])
        assert (about, arrays["mean"].tolist(), arrays["places"].tolist()) == (
            {"n": number},
            [[number + 1] * 5] * 2,
            [0, 1],
        )
    return found


@given(st.floats(0, 1, exclude_max=True), st.integers(1, 255))
def test_no_damage_gives_a_wrong_array_and_a_cut_loses_only_what_follows(share, flip):
    content = bytearray((pack := write_store("store")).read_bytes())
    position = int(share * len(content))
    pack.write_bytes(content[:position])
    ends = [content.index(b"uwr1" + key[:32].encode()) for key in KEYS[1:]] + [content.rindex(b'{"aaaa')]
    assert readable("store") == [number for number, end in enumerate(ends) if end <= position]
    content[position] ^= flip
    pack.write_bytes(content)
    assert len(readable("store")) >= 2


def test_a_pack_from_another_store_fails_and_what_is_made_again_is_found():
    shutil.copy(write_store("other", offset=10), write_store("store"))
    assert readable("store") == []
    with pytest.raises(DamagedFile):
        ArrayStore(Path("store")).read(KEYS[0], ("mean",))
    with ArrayStore(Path("store")).writing() as keep:
        keep(KEYS[0], {"mean": np.ones((2, 5), np.float32), "places": np.arange(2)}, {"n": 0})
    assert readable("store") == [0]


@without_workers()
def test_what_no_study_uses_is_listed_and_then_pruned(cohort, encoder):
    sweep = "sweep", "--data", cohort, "--encoder", encoder, *QUICK, "--cache=cache"
    uwfmil(*sweep, "--out=kept")
    uwfmil(*sweep, "--out=gone", "--set=tiles.overlap=0.2")
    assert sum(path.is_file() for path in Path("cache").rglob("*")) < 10
    assert "nothing to prune" in uwfmil("cache", "cache", "--prune").err
    shutil.rmtree("gone")
    lines = uwfmil("cache", "cache").out.splitlines()[2:]
    assert sorted(("kept" in line, "nothing" in line) for line in lines) == [
        (False, True),
        (True, False),
        (True, False),
    ]
    before = set(Path("cache/features").absolute().iterdir())
    ran = uwfmil("cache", "cache", "--prune")
    (removed,) = before - set(Path("cache/features").absolute().iterdir())
    assert ran.err.index(str(removed)) < ran.err.index("Removed")
    assert "2 runs; 3 of" in uwfmil(*sweep, "--out=kept", "--set=head.position=0.5").err
    assert "is not a cache" in uwfmil("cache", cohort.parent, "--prune", expect=2).err


@without_workers()
def test_a_groups_cache_stays_the_groups_under_a_private_umask(cohort, encoder):
    Path("cache").mkdir()
    Path("cache").chmod(0o770)
    umask = os.umask(0o077)
    try:
        uwfmil("sweep", "--data", cohort, "--encoder", encoder, *QUICK, "--cache=cache")
    finally:
        os.umask(umask)
    rights = {(path.is_dir(), path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)) for path in Path("cache").rglob("*")}
    assert rights == {(True, 0o70), (False, 0o60)}
    assert not Path("runs/sweep/splits.csv").stat().st_mode & stat.S_IRWXG


def test_a_full_quota_is_named_with_its_folder_and_hard_links_are_not_needed(cohort, encoder, monkeypatch):
    def refuse(code):
        def fail(*_):
            raise OSError(code, os.strerror(code))

        return fail

    monkeypatch.setattr(os, "link", refuse(errno.EPERM))
    command = "sweep", "--data", cohort, "--encoder", encoder, *QUICK, "--cache=cache"
    with monkeypatch.context() as patch:
        patch.setattr("uwfmil.features.packs.make_shared", refuse(errno.EDQUOT))
        assert f"quota exceeded in {Path('cache/prepared').absolute()}" in uwfmil(*command, expect=1).err
    assert status("runs/sweep")["failures"][0]["cause"] == "disk full"
    uwfmil(*command)
    assert len(predictions("runs/sweep")) == 32


def test_a_pack_that_is_all_zeros_can_still_be_marked():
    (pack := write_store("store")).write_bytes(bytes(pack.stat().st_size))
    os.utime(pack, (0, 0))
    ArrayStore(Path("store")).mark_changed(KEYS)
    assert readable("store") == [] and pack.stat().st_mtime > 0
