"""Scores come before the report, its UMAP picture compiles little, and progress tells the truth."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
from in_process import module_without_workers  # noqa: F401
from sklearn.metrics import silhouette_score
from support import CLASSES, SMALL, uwfmil

from uwfmil.core import messages
from uwfmil.core.errors import WorkError
from uwfmil.report.projection import launch
from uwfmil.workflows.sweep.published import PublishedFiles


@pytest.fixture
def compiled_code(monkeypatch, tmp_path):
    """The functions that numba has kept so far, with the time at which it wrote each."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    return lambda: {path.name: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nbc")}


def two_clusters(count):
    classes = np.arange(count) % 2
    return np.random.default_rng(0).normal(size=(count, 32)) + 3 * classes[:, None], classes


def test_a_few_points_compile_nothing(compiled_code):
    vectors, classes = two_clusters(12)
    first, second = launch.project([vectors, vectors])
    assert silhouette_score(first, classes) > 0.5
    assert np.array_equal(first, second)
    assert not compiled_code()


@pytest.mark.slow
def test_what_is_compiled_meanwhile_is_all_that_a_large_set_needs(compiled_code, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("subprocess.Popen.kill", lambda _: None)  # as if the heads had taken long enough
        with launch.compiling_meanwhile(300):
            pass
    kept = compiled_code()
    assert 0 < len(kept) < 15  # importing umap in the usual way compiles over a hundred

    vectors, classes = two_clusters(300)
    (points,) = launch.project([vectors])
    assert silhouette_score(points, classes) > 0.5
    assert compiled_code() == kept

    monkeypatch.setattr(launch.subprocess, "Popen", None)
    with launch.compiling_meanwhile(300):  # which would fail if it started to compile again
        pass


def test_a_failure_names_its_cause_even_with_no_folder_to_write_in(monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", os.devnull)
    with pytest.raises(WorkError, match=r"umap-learn failed with .*n_neighbors"):
        launch.project([np.zeros((1, 4))])


def test_scores_are_printed_once_and_before_the_report(cohort, encoder, monkeypatch, without_rendering):
    printed_before = []
    write_report = PublishedFiles.write_report

    def watched(self, results):
        assert Path("out/results.csv").exists()
        printed_before.append(sys.stdout.getvalue())
        return write_report(self, results)

    monkeypatch.setattr(PublishedFiles, "write_report", watched)
    study = ("--data", cohort, *CLASSES, *SMALL, "--encoder", encoder, "--seeds=1", "--folds=2")
    ran = uwfmil("sweep", *study, "--out=out")
    assert printed_before == [ran.out] and ran.out.count("QWK") == 1
    assert ": scores." in ran.err and "time to the event" not in ran.err
    (methods,) = Path("out/tables").glob("*-methods.txt")
    assert "The encoder computed in 32-bit floating point (fp32)." in methods.read_text()

    monkeypatch.setattr(PublishedFiles, "write_report", lambda *_: sys.exit(sys.stdout.getvalue()))
    with pytest.raises(SystemExit, match="QWK"):
        uwfmil("report", "out")


@pytest.mark.parametrize(
    ("seconds", "done", "expected"),
    [
        (30, 100, ""),
        (30, 850, "850/1,000 25 a second, about 6 s left"),
        (60, 130, "130/1,000 30 a minute, about 29 min left"),
        (1800, 110, "110/1,000 20 an hour, about 44 h left"),
    ],
)
def test_a_long_step_shows_its_rate_and_the_time_left(monkeypatch, capsys, seconds, done, expected):
    clock = [0]
    monkeypatch.setattr(messages.time, "monotonic", lambda: clock[0])
    with messages.progress("Reading", 1000, start=100) as show:
        clock[0] = seconds
        show(done, "")
    assert capsys.readouterr().err.strip() == f"Reading {expected or '100/1,000'}"
