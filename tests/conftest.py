import os
import shutil

# Tests run side by side, and a thread that spins while it waits takes the other's core. Read when torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# So that the precision `auto` is fp32 on every CPU, as the tolerances of many tests assume.
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX512_CORE_VNNI")
# Hundreds of workers and ranks are started, and each would compile the package afresh.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

import pytest
import support
from hypothesis import HealthCheck, settings
from slurm_support import Cluster

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Where everything is provided, a skip means that a test has quietly stopped running."""
    report = yield
    if report.skipped and os.environ.get("UWFMIL_NO_SKIP"):
        report.outcome = "failed"
    return report


SLOW_FIXTURES = {"cluster", "plain_cluster", "hub", "real_data", "shards", "swept", "cohort"}


def pytest_collection_modifyitems(items):
    """Whatever needs a cohort on disk goes on to start workers."""
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("UWFMIL_CACHE", raising=False)


@pytest.fixture
def without_umap(monkeypatch):
    """It takes a process of its own, and some seconds."""
    monkeypatch.setattr("uwfmil.report.drawing.plots.FEWEST_UMAP_POINTS", 10**6)


@pytest.fixture
def without_rendering(monkeypatch, without_umap):
    """For a test that needs a report and looks at none of its figures. Rendering them is most of a report's time."""
    files = dict.fromkeys(["png", "pdf"], b"a figure")
    monkeypatch.setattr("uwfmil.report.page.figures.FigureWriter._render", lambda *_: files)
    monkeypatch.setattr("uwfmil.workflows.sweep.report_maps.MAX_MINUTES", 0)


@pytest.fixture(scope="session")
def real_data():
    folder = support.ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the real images and tables in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def hub():
    """Pins a real model, where it can be downloaded."""

    def fetch(name):
        try:
            return support.pinned(name)
        except support.InputError as error:
            pytest.skip(str(error))

    return fetch


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return support.write_encoder(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def cohort(tmp_path_factory):
    """32 images of 16 patients in four grades. Tests that change it use `own_cohort`."""
    return support.write_cohort(tmp_path_factory.mktemp("cohort"), 16, size=(420, 336))


@pytest.fixture
def own_cohort(cohort, tmp_path):
    return shutil.copytree(cohort.parent, tmp_path / "data") / cohort.name


@pytest.fixture(scope="session")
def shards(cohort, tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed") / "shards"
    support.uwfmil("shard", cohort, "--out", folder, "--set=size=320", "--set=shard_size=5")
    return folder


def _cluster(variable, monkeypatch):
    if not os.environ.get(variable):
        pytest.skip(f"needs a Slurm test cluster in ${variable}; see docs/development.md")
    cluster = Cluster(os.environ[variable], monkeypatch)
    yield cluster
    cluster.clear()


@pytest.fixture
def cluster(monkeypatch):
    yield from _cluster("UWFMIL_TEST_CLUSTER", monkeypatch)


@pytest.fixture
def plain_cluster(monkeypatch):
    """With no accounting, and so no sacct."""
    yield from _cluster("UWFMIL_TEST_PLAIN_CLUSTER", monkeypatch)
