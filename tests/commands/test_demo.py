"""`demo` and `doctor` leave a user's own files as they are."""

from pathlib import Path

import pytest
from support import stamps, uwfmil

from uwfmil.commands import demo
from uwfmil.core.files import remove_partial_files


@pytest.fixture(autouse=True)
def few_images(monkeypatch):
    monkeypatch.setattr(demo, "PATIENTS", 1)
    monkeypatch.setattr(demo, "UNLABELLED_PATIENTS", 1)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "name", ["demo.toml", "labelled/labels.csv", "unlabelled/labels.csv", "labelled/images/synthetic-000-L.jpg"]
)
def test_the_demo_refuses_a_folder_with_a_user_s_file_in_its_way(name):
    theirs = Path("mine", name)
    theirs.parent.mkdir(parents=True)
    theirs.write_text("my own")
    assert str(theirs) in uwfmil("demo", "--out", "mine", expect=2).err
    assert contents("mine") == {theirs: b"my own"}


def test_a_second_demo_rewrites_nothing_and_spares_an_edited_study():
    commands = demo.prepare_demo(Path("out"))
    assert Path(commands[0][1]) == Path("out/unlabelled/labels.csv")
    before = stamps("out", "*.jpg") | stamps("out", "*.csv")
    assert len(before) == 6
    assert demo.prepare_demo(Path("out")) == commands
    assert stamps("out", "*.jpg") | stamps("out", "*.csv") == before

    Path("out/demo.toml").write_text("# edited")
    assert "has been changed" in uwfmil("demo", "--out", "out", expect=2).err
    assert Path("out/demo.toml").read_text() == "# edited"


def test_the_demo_runs_its_commands_in_turn_until_one_fails(monkeypatch):
    commands = [["init"], ["status", "nowhere"], ["--version"]]
    monkeypatch.setattr(demo, "prepare_demo", lambda out: commands)
    ran = uwfmil("demo", expect=2)
    assert Path("uwfmil.toml").exists()
    assert (ran.err.count("$ uwfmil"), ran.out) == (2, "")


def test_doctor_writes_nothing():
    Path("cluster.toml").write_text('partition = "gpu"')
    before = contents(".")
    assert "ok  Profile      cluster.toml is valid" in uwfmil("doctor").out
    assert contents(".") == before


def test_only_our_own_drafts_are_cleared_away():
    for name in (".0123456789ab.part", ".notes.part"):
        Path(name).write_text("half")
    remove_partial_files(Path())
    assert list(contents(".")) == [Path(".notes.part")]
