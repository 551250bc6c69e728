"""Runs a sweep's tasks in the test's own process, which saves starting Python and torch."""

from contextlib import contextmanager

import pytest
import torch

from uwfmil.workflows.sweep.steps.covariates import CovariateStep
from uwfmil.workflows.sweep.steps.encode import EncodeStep
from uwfmil.workflows.sweep.steps.head import HeadStep


@contextmanager
def without_workers():
    """Tasks for workers run here, in the plan's order. It is not for tests of workers, signals or failures."""
    threads = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        for step in (EncodeStep, HeadStep, CovariateStep):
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
