"""Eyes, patients, graders, covariates and survival, under the recipes best and tuned: here, and the same on Slurm."""

from pathlib import Path

import pandas as pd
import pytest
from in_process import without_workers
from pixel_files import CNN, generated
from support import predictions, uwfmil, write_cohort
from test_slurm_sweep import SLURM, short_pauses  # noqa: F401

from uwfmil.cohort.synthetic import GRADES
from uwfmil.core.spreadsheet import read_csv, write_csv

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm")]

PATIENTS = 20
DAMAGED = 2  # the row of an image that cannot be decoded. Its eye has another view
# Each stage's tasks share one start of Python. Sums depend on how many threads share them, so every job has one core.
PROFILE = 'device = "cpu"\n' + "".join(f"[stages.{stage}]\npack = 8\ncpus = 1\n" for stage in ("head", "covariates"))
SMALL = (
    *("--set=images.size=64", "--set=tiles.size=64", "--set=head.epochs=2"),
    *("--set=report.resamples=100", "--device=cpu"),
)
STUDY = """
[datasets.eyes]
source = "labels.csv"
unit = "eye"
graders = ["resident"]
folds = 2
group_repeats = false

[datasets.patients]
source = "labels.csv"
unit = "patient"
task = "survival"
label_column = "died"
time_column = "months"
covariates = ["age"]
folds = 2
validation = 0.4
group_repeats = false

[sweep]
recipe = "best"
seeds = [0]

[variants.tuned]
recipe = "tuned"
datasets = ["patients"]
"""
TRAIN_FLAGS = {
    "best": ("--unit=eye", "--grader=resident"),
    "tuned": ("--unit=patient", "--task=survival", "--label-column=died", "--time-column=months", "--covariate=age"),
}


@pytest.fixture(scope="module", autouse=True)
def one_core():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UWFMIL_CORES", "1")
        yield


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Two views of each eye. The last patient has one eye, and the resident has not read the first."""
    path = write_cohort(tmp_path_factory.mktemp("kinds"), 2 * PATIENTS, size=(128, 128))
    drawn = read_csv(path)
    rows = []
    for number, row in enumerate(drawn):
        view, eye_number = divmod(number, 2 * PATIENTS)
        patient = eye_number // 2
        grade = GRADES.index(drawn[eye_number]["label"])
        outcome = {"died": int(patient % 5 > 0), "months": 40 - 9 * (patient % 4) + patient % 7}
        known = {"age": 50 + 7 * patient % 23, "resident": min(grade, 2) if patient else ""}
        rows.append(row | {"label": grade, "patient": f"p{patient}", "view": view} | outcome | known)
    del rows[-1], rows[2 * PATIENTS - 1]
    write_csv(path, list(rows[0]), rows)
    (path.parent / rows[DAMAGED]["image"]).write_text("no image")
    path.with_name("study.toml").write_text(STUDY)
    return path


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    weights, _ = generated(CNN, tmp_path_factory.mktemp("network"))
    return weights


@pytest.fixture(scope="module")
def options(network):
    return "--encoder", network.name, f"--weights={network.name}={network.path}", *SMALL


@pytest.fixture(scope="module")
def swept(table, options):
    with without_workers():
        uwfmil("sweep", table.with_name("study.toml"), *options, "--no-report", "--out", table.with_name("out"))
    return table.with_name("out")


def check_report(out):
    page = Path(out, "report.html").read_text()
    for phrase in ("77 images of 39 eyes", "77 images of 20 patients", "Beside a grader", "The paired gain is"):
        assert phrase in page
    assert "Drawing it raised" not in page
    assert {"eyes-roc.png", "patients-kaplan-meier.png"} <= {path.name for path in Path(out, "figures").iterdir()}


def test_each_eye_and_each_patient_gets_one_prediction(swept, table):
    tested = pd.read_csv(swept / "predictions.csv")
    listed = pd.read_csv(table)
    eyes = tested.query("dataset == 'eyes'")
    assert sorted(zip(eyes.patient, eyes.eye, eyes.label, strict=True)) == sorted(
        set(zip(listed.patient, listed.eye, listed.label, strict=True))
    )
    assert set(eyes.groupby("patient").fold.nunique()) == {1}

    variants = tested.query("dataset == 'patients'").groupby("variant").size().to_dict()
    assert variants == dict.fromkeys(["best", "tuned", "covariates", "best+covariates", "tuned+covariates"], PATIENTS)
    assert {row["image"] for row in read_csv(swept / "rejected.csv")} == {listed.image[DAMAGED]}

    compared = pd.read_csv(swept / "grader-comparisons.csv").query("metric == 'accuracy'")
    read = listed.dropna(subset="resident").query("view == 0")
    assert compared.cases.tolist() == [37]
    assert compared.grader_value.tolist() == pytest.approx([(read.resident == read.label).mean()])


def test_export_gives_each_eyes_tiles_with_their_images(swept):
    uwfmil("export", swept, "--dataset=eyes", "--format=pt", "--out=bags", "--device=cpu")
    (bags,) = Path("bags").rglob("bags.csv")
    assert sorted(row["image"].count(" + ") for row in read_csv(bags)) == [0] + [1] * 38


def test_a_sweep_on_slurm_gives_the_same_tables_and_the_report(cluster, swept, table, options):
    Path("cluster.toml").write_text(PROFILE)
    uwfmil("sweep", table.with_name("study.toml"), *options, "--cache=cache", "--out=out", *SLURM)
    assert predictions("out") == predictions(swept)
    for name in ("clinical.csv", "comparisons.csv", "grader-comparisons.csv"):
        assert read_csv(Path("out", name)) == read_csv(swept / name)
    check_report("out")


@pytest.mark.parametrize(("recipe", "examples"), [("best", 39), ("tuned", PATIENTS)])
def test_train_and_predict_on_slurm_give_the_same_answers(cluster, table, network, options, recipe, examples):
    Path("cluster.toml").write_text(PROFILE)
    split = "--folds=2", "--no-group-repeats", "--set=datasets.labels.validation=0.4"
    train = "train", "--data", table, *options, f"--recipe={recipe}", *TRAIN_FLAGS[recipe], *split
    predict = table, "--weights", network.path, "--device=cpu", "--set=report.resamples=100"
    with without_workers():
        uwfmil(*train, "--out=here.safetensors")
    uwfmil("predict", "here.safetensors", *predict, "--out=here.csv", expect=1)  # for the damaged image

    uwfmil(*train, "--cache=cache", "--out=there.safetensors", *SLURM)
    uwfmil("predict", "there.safetensors", *predict, "--out=there.csv", *SLURM, expect=1)
    predicted = read_csv(Path("there.csv"))
    assert len(predicted) == examples and all(row["predicted"] for row in predicted)
    assert predicted == read_csv(Path("here.csv"))
