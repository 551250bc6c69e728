"""Short cuts for tests that run a sweep: its tasks in the test's own process, and its report with no rendering."""

from contextlib import contextmanager

import pytest
import torch

from uwfmil.workflows.sweep.steps.encode import EncodeStep
from uwfmil.workflows.sweep.steps.head import HeadStep


@contextmanager
def without_workers():
    """Encode and head tasks run here, in the plan's order. It is not for tests of workers, signals or failures."""
    threads = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        for step in (EncodeStep, HeadStep):
            patch.setattr(step, "default_needs", step.default_needs._replace(runs_in="main"))
        try:
            yield
        finally:
            torch.set_num_threads(threads)


@pytest.fixture(scope="module", autouse=True)
def module_without_workers():
    """Import this into a test file to have `without_workers` in all of its tests and fixtures."""
    with without_workers():
        yield


@pytest.fixture
def without_rendering(monkeypatch, without_umap):
    """For a test that needs a report and looks at none of its figures. Rendering them is most of a report's time."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, file, **__: file.write(b"a figure"))
