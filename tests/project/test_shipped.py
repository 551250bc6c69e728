"""What ships beside the code: the wheel, the study files, and the docs' examples and tables."""

import os
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from support import ROOT, noise, parsed, pinned, uwfmil, write_encoder

import uwfmil as api
from uwfmil.cluster.graph import Needs
from uwfmil.cluster.profile import Profile, Resources, load_profile
from uwfmil.cohort.settings import Dataset, TargetSettings
from uwfmil.encoders.encoder import Encoder
from uwfmil.encoders.settings import Encoding, Finetune, OwnEncoder
from uwfmil.heads.settings import HeadSettings
from uwfmil.imaging.settings import Images, Tiles
from uwfmil.method import RECIPES
from uwfmil.pretrain.settings import Pretraining
from uwfmil.report.settings import Clinical, Report
from uwfmil.shards.settings import Sharding
from uwfmil.workflows.pretrain.plan import load_recipe
from uwfmil.workflows.sweep.definition import resolve_study
from uwfmil.workflows.sweep.settings import Sweep
from uwfmil.workflows.sweep.steps.head import HeadStep

PAGES = [ROOT / "README.md", ROOT / "shards" / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "path", [*sorted(ROOT.glob("launch/*.toml")), *sorted(ROOT.glob("benchmarks/*.toml"))], ids=lambda path: path.name
)
def test_each_study_file_loads(path):
    if path.name.startswith("pretrain"):
        assert (load_recipe(path, {}) == Pretraining()) == (path.stem == "pretrain-paper")
        return
    for run in ("pretrain", "continued"):
        write_encoder(Path("runs", run))
    Path("launch").mkdir()
    Path("launch/s.toml").write_text(path.read_text())
    assert len(resolve_study(Path("launch/s.toml"), {}, {}).arms) > 1


@pytest.mark.slow
def test_the_demo_runs_from_a_wheel_outside_the_checkout():
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        wheel.extractall("site")
    assert {path.name.partition("-")[0] for path in Path("site").iterdir()} == {"uwfmil"}
    # The demo's own steps, on fewer images.
    script = (
        "import uwfmil.commands.demo as d, uwfmil.cli.main as m; assert '/site/' in d.__file__;"
        "d.PATIENTS, d.UNLABELLED_PATIENTS = 16, 3; m.run(['demo']); m.run(['init'])"
    )
    subprocess.run(
        [sys.executable, "-c", script], env={**os.environ, "PYTHONPATH": str(Path("site").absolute())}, check=True
    )
    assert "synthetic images" in Path("runs/demo/sweep/report.html").read_text()
    assert Path("cluster.toml").exists()


def test_init_keeps_what_is_there():
    Path("uwfmil.toml").write_text("mine")
    uwfmil("init")
    assert Path("uwfmil.toml").read_text() == "mine"
    assert "not valid TOML" in uwfmil("doctor").out


def test_the_files_that_init_writes_leave_a_recipe_its_own_epochs_and_resources():
    uwfmil("init")
    (arm,) = resolve_study(Path("uwfmil.toml"), {}, {"sweep.recipe": "tuned"}).arms
    assert arm.method.head.epochs == arm.method.head.patience == RECIPES["tuned"]["head"]["epochs"]
    profile = load_profile(Path("cluster.toml"), [HeadStep])
    resources = profile.resources("head", Needs(minutes=240, cpus=4, memory_gb=24))
    assert (resources.minutes, resources.cpus, resources.memory_gb) == (240, 4, 24)


def test_the_python_examples_run(own_cohort, hub):
    hub("timm:resnet18.a1_in1k")
    os.chdir(own_cohort.parent)
    names = {}
    for example in blocks(ROOT / "docs" / "python.md", "python"):
        exec(example, names)
    assert len(names["graded"]) == 32
    assert names["model"].classes == ["none", "mild", "moderate", "severe"]
    assert all(f"`{name}" in (ROOT / "docs" / "python.md").read_text() for name in api.__all__)


def test_the_encoder_that_pretrain_exports_loads_into_plain_timm_as_documented(shards):
    uwfmil("pretrain", "--shards", shards, "--device=cpu", "--epochs=1", "--set=crops=1", "--set=learning_rate=1e-3")
    exec(blocks(ROOT / "docs" / "pretraining.md", "python")[0], names := {})
    tiles = torch.from_numpy(noise(2, 1, 224, 224))
    expected = names["vit"].eval().forward_features(tiles / 127.5 - 1)[:, 1:].mean(dim=1)
    ours = Encoder(pinned("runs/pretrain"), torch.device("cpu"), "fp32", "paper")
    torch.testing.assert_close(ours(tiles)[ours.pooling], expected, atol=1e-4, rtol=1e-4)
    assert (names["vit"].norm.weight != 1).any()  # trained, and not as timm made it


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_docs_commands_parse_and_their_links_resolve(page):
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        if line.startswith("uwfmil "):
            parsed(*shlex.split(line, comments=True)[1:])
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_every_setting_is_documented():
    sections = (Images, Tiles, Encoding, HeadSettings, Finetune, Dataset, Sweep, Report, Sharding, Pretraining)
    sections += (OwnEncoder, TargetSettings, Clinical)
    text = "".join(page.read_text() for page in PAGES)
    names = {name for model in (*sections, Profile, Resources) for name in model.model_fields}
    assert sorted(name for name in names if not re.search(rf"`([\w.]+\.)?{name}`", text)) == []
