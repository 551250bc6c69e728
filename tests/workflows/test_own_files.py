"""No command replaces or deletes a file that it did not write, and different names never share a file."""

import shutil
from pathlib import Path

import pytest
import torch
from in_process import module_without_workers  # noqa: F401
from support import CLASSES, ROOT, SMALL, predictions, stamps, uwfmil, write_encoder

from uwfmil.core.errors import InputError
from uwfmil.core.keys import distinct_file_names
from uwfmil.core.ownership import RECORDS, OwnFiles
from uwfmil.core.spreadsheet import read_csv
from uwfmil.mil.saved.model_file import read_card
from uwfmil.report.tables.csv_files import TABLE_FILES
from uwfmil.workflows.sweep.published import PublishedFiles

QUICK = (*CLASSES, *SMALL, "--seeds=1", "--folds=2", "--recipe=strong", "--no-report")
MINE = "my own\n"


def write_mine(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(MINE)


def are_mine(*paths):
    return all(Path(path).read_text() == MINE for path in paths)


def publish(**files):
    with OwnFiles(Path("out")).writing() as drafts:
        for name, text in files.items():
            (drafts / name).write_text(text)


def test_own_files_are_replaced_after_a_copy_too_and_their_records_do_not_pile_up():
    publish(a="1", b="1")
    publish(a="2")
    Path("out").rename("first")
    shutil.copytree("first", "out", copy_function=shutil.copy)
    publish(a="3", b="3")
    assert [Path("out", name).read_text() for name in "ab"] == ["3", "3"]
    assert len(list(Path("out", RECORDS).iterdir())) == 1


@pytest.mark.parametrize("kind", ["file", "folder", "link", "broken link", "edited"])
def test_anything_else_under_the_name_stops_the_whole_publication(kind):
    publish(a="1", **({"b": "1"} if kind == "edited" else {}))
    write_mine("elsewhere")
    if kind == "folder":
        Path("out/b").mkdir()
    elif "link" in kind:
        Path("out/b").symlink_to(Path("elsewhere" if kind == "link" else "nowhere").absolute())
    else:
        write_mine("out/b")
    before = Path("out/b").lstat()
    with pytest.raises(InputError, match="would be replaced"):
        publish(a="2", b="2")
    assert Path("out/a").read_text() == "1"
    assert Path("out/b").lstat().st_ctime_ns == before.st_ctime_ns


def test_names_that_clean_alike_stay_apart_and_the_others_stay_plain():
    tail = "/vit_base_patch16_uwf_pretraining_lr1e-4/checkpoints/checkpoint-399.safetensors"
    alike = [f"seed1{tail}", f"seed2{tail}", "a/b", "a b", "a_b", "DME", "dme", "?", "!", "x", "x."]
    names = distinct_file_names([*alike, "runs/pretrain", "RETFound_mae_meh"])
    assert len({name.casefold() for name in names.values()}) == len(alike) + 2
    assert (names["runs/pretrain"], names["RETFound_mae_meh"]) == ("runs_pretrain", "RETFound_mae_meh")


@pytest.mark.parametrize("name", [*TABLE_FILES, "report.html", "figures", "models", "state", "state/current.json"])
def test_a_sweep_is_refused_before_any_work(cohort, encoder, name):
    write_mine(f"out/{name}")
    before = stamps("out", "*")
    refusal = uwfmil("sweep", "--data", cohort, *CLASSES, "--encoder", encoder, "--out=out", expect=2).err
    assert "another --out" in refusal
    assert stamps("out", "*") == before


@pytest.fixture(scope="module")
def finished(cohort, encoder, tmp_path_factory):
    out = tmp_path_factory.mktemp("own") / "out"
    uwfmil("sweep", "--data", cohort, "--encoder", encoder, *QUICK, "--out", out)
    return out


@pytest.fixture
def sweep_again(finished, cohort, encoder):
    shutil.copytree(finished, "out")
    return ("sweep", "--data", cohort, "--encoder", encoder, *QUICK, "--out=out")


def test_a_file_put_in_between_two_runs_is_refused_by_sweep_and_report(sweep_again):
    write_mine("out/splits.csv")
    models = stamps("out/models")
    assert "splits.csv has been changed" in uwfmil(*sweep_again, "--seeds=2", expect=2).err
    assert "splits.csv has been changed" in uwfmil("report", "out", expect=2).err
    assert are_mine("out/splits.csv") and stamps("out/models") == models


def test_an_outdated_report_goes_and_the_files_beside_it_stay(sweep_again, without_rendering):
    mine = ["out/tables/labels-notes.csv", "out/figures/labels-sketch.png"]
    write_mine(mine[0])  # in a folder that was there first
    uwfmil("report", "out")
    write_mine(mine[1])
    assert len(list(Path("out/figures").glob("*.png"))) > 3
    uwfmil(*sweep_again, "--seeds=2")
    left = [str(path) for name in ("tables", "figures", "attention") for path in Path("out", name).glob("[!.]*")]
    assert left == mine and are_mine(*mine)
    assert not Path("out/report.html").exists()


def test_a_release_s_report_is_ours_and_a_file_beside_it_is_not():
    shutil.copytree(ROOT / "tests/released/c35ff6e/sweep", "out")
    released = ["tables/clinic-results.tex", "tables/weights.md", "figures/clinic-roc.pdf", "tables/.uwfmil-output"]
    write_mine(*(f"out/{name}" for name in released), "out/figures/poster.pdf")
    Path("out/report.html").write_text('<h2 id="record">Weights, settings and versions</h2>')
    Path("out/tables/.uwfmil-output").write_text("")
    published = PublishedFiles(Path("out"))
    published.require_replaceable(with_report=True)
    published.remove_report()
    assert not Path("out/report.html").exists() and not Path("out/tables").exists()
    assert list(Path("out/figures").iterdir()) == [Path("out/figures/poster.pdf")]
    # One of these could have been the user's, named as ours are.
    (set_aside,) = Path("out/earlier").iterdir()
    assert are_mine(*(set_aside / name for name in released[:3]))


def test_the_records_hold_no_file_name_and_are_as_open_to_others_as_their_folder():
    Path("out").mkdir()
    Path("out").chmod(0o1777)
    publish(patient17="1")
    (record,) = Path("out", RECORDS).iterdir()
    assert "patient17" not in record.read_text()
    assert Path("out", RECORDS).stat().st_mode == Path("out").stat().st_mode


@pytest.mark.parametrize("name", ["bags.csv", "synthetic-015-R.pt"])
def test_export_spares_others_files_and_replaces_its_own(finished, name):
    export = ("export", finished, "--format=pt", "--out=bags", "--device=cpu")
    write_mine(f"bags/{name}")
    uwfmil(*export, expect=2)
    assert list(Path("bags").iterdir()) == [Path("bags", name)] and are_mine(f"bags/{name}")
    Path("bags", name).unlink()
    uwfmil(*export)
    uwfmil(*export)
    shutil.rmtree(Path("bags", RECORDS))  # as a release left it
    uwfmil(*export)
    assert len(list(Path("bags").glob("*.pt"))) == 32


def test_pruning_removes_only_packs(sweep_again):
    (store,) = Path("out/cache/features").iterdir()
    mine = [
        store / "notes.txt",
        store / "holiday.pack",
        "out/cache/users/list.json",
        f"out/cache/features/{'0' * 24}/a",
    ]
    write_mine(*mine)
    shutil.rmtree("out/state")
    for record in Path("out/cache/users").glob("?" * 24 + ".json"):
        record.unlink()
    uwfmil("cache", "out/cache", "--prune")
    assert are_mine(*mine)
    assert list(Path("out/cache").rglob("*.pack")) == [store / "holiday.pack"]


def test_encoders_and_variants_whose_names_clean_alike_get_their_own_folders(cohort):
    names = [f"seed{seed}/{'x' * 60}" for seed in (1, 2)]
    flags = [f"--encoder={write_encoder(Path(name), seed)}" for seed, name in enumerate(names)]
    flags += ["--set=variants.Wide.head.position=1", "--set=variants.wide.head.position=2"]
    uwfmil("sweep", "--data", cohort, *QUICK, *flags, "--out=out")
    folders = {str(Path(run["model"]).parent).casefold() for run in read_csv(Path("out/results.csv"))}
    assert len(folders) == 2 * 3

    uwfmil("export", "out", "--format=pt", "--out=bags", "--device=cpu")
    one, other = (torch.load(path)["features"] for path in Path("bags").rglob("synthetic-000-L.pt"))
    assert not torch.allclose(one, other)

    # The releases kept them all in one folder, and they are found there.
    expected = predictions("out")
    for model in list(Path("out/models/labels").rglob("*.safetensors")):
        shared = Path(*(part.partition("~")[0] for part in model.parts))
        shared.parent.mkdir(parents=True, exist_ok=True)
        model.rename(shared)
    models = stamps("out/models")
    uwfmil("sweep", "--data", cohort, *QUICK, *flags, "--out=out")
    assert stamps("out/models") == models and predictions("out") == expected


def test_a_kept_model_names_its_label_column_once_that_is_renamed(own_cohort, encoder):
    command = ("sweep", "--data", own_cohort, "--encoder", encoder, *QUICK, "--out=out")
    uwfmil(*command)
    outputs = stamps("out/state/outputs")
    own_cohort.write_text(own_cohort.read_text().replace("label", "grade", 1))
    uwfmil(*command, "--label-column=grade")
    assert [read_card(path).labels.columns for path in Path("out/models").rglob("seed*")] == [["grade"]] * 2
    assert stamps("out/state/outputs") == outputs
