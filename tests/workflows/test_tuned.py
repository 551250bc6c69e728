"""`--recipe tuned`, from a table to the report and through `train` and `predict`."""

from pathlib import Path

import numpy as np
import pytest
from in_process import module_without_workers  # noqa: F401
from PIL import Image
from pixel_files import CNN, generated, tuned_method
from support import CLASSES, noise, predictions, status, uwfmil

from uwfmil import load_model
from uwfmil.cohort.synthetic import GRADES
from uwfmil.core.spreadsheet import read_csv, write_csv
from uwfmil.method import TUNED_CANVAS
from uwfmil.mil.saved.model_file import read_card
from uwfmil.workflows.sweep.definition import resolve_study

TUNED = (
    "--recipe=tuned",
    "--set=images.size=64",
    "--set=head.epochs=2",
    "--set=report.resamples=100",
    "--device=cpu",
)


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    weights, _ = generated(CNN, tmp_path_factory.mktemp("network"))
    return weights


def named(network):
    return "--encoder", network.name, "--weights", f"{network.name}={network.path}"


@pytest.mark.parametrize(
    ("given", "canvas", "tile"),
    [
        ({}, TUNED_CANVAS, TUNED_CANVAS),
        ({"images.size": 128}, 128, 128),
        ({"images.size": 1024, "head.pooling": "global"}, 1024, 1024),
        ({"images.size": 640, "tiles.size": 320}, 640, 320),
        ({"images.size": "native"}, "native", TUNED_CANVAS),
    ],
)
def test_the_network_sees_the_whole_canvas_unless_tiles_are_given(given, canvas, tile):
    (arm,) = resolve_study(None, {"source": "x.csv"}, {"sweep.recipe": "tuned", "head.epochs": 40, **given}).arms
    method = arm.method
    assert (method.images.size, method.tiles.size, method.encoder_use.size) == (canvas, tile, tile)
    assert method.head.epochs == method.head.patience == 40


def test_a_variant_takes_the_recipe_and_the_last_blocks_can_stand_in_for_the_whole():
    given = {"variants.t.recipe": "tuned", "images.size": 256}
    paper, tuned = (arm.method for arm in resolve_study(None, {"source": "x.csv"}, given).arms)
    assert (paper.tiles.size, tuned.tiles.size, tuned.images.colour) == (224, 256, "rgb")
    last = tuned_method(images={"size": 420}, finetune={"blocks": 2})
    assert (last.tunes_whole_encoder, last.tiles.size, last.finetune.learning_rate) == (False, 224, 5e-5)


def test_a_sweep_encodes_nothing_and_its_models_predict_as_it_tested(cohort, network, without_rendering):
    command = "sweep", "--data", cohort, *CLASSES, *named(network), *TUNED, "--folds=2", "--seeds=1"
    uwfmil(*command)
    assert "encode" not in str(status("runs/sweep")["stages"]) and not list(Path("runs/sweep/cache").glob("features/*"))
    report = Path("runs/sweep/report.html").read_text()
    for phrase in ("resized to 64 × 64 px, kept in colour", "each used whole", "for timm:test_resnet", "three flips"):
        assert phrase in report
    assert "encoder frozen" not in report

    run = read_csv(Path("runs/sweep/results.csv"))[0]
    tested = {row["image"]: float(row["p_none"]) for row in predictions("runs/sweep") if row["fold"] == run["fold"]}
    again = load_model(Path("runs/sweep", run["model"]), weights=network.path, device="cpu").predict(cohort)
    assert again.set_index("image").p_none[list(tested)].tolist() == pytest.approx(list(tested.values()), abs=1e-5)
    assert np.ptp(list(tested.values())) > 1e-3


def test_every_kind_of_target_and_tiles(own_cohort, network):
    rows = [{**row, "size": (n := GRADES.index(row["label"])), "a": n // 2, "b": n % 2} for row in read_csv(own_cohort)]
    write_csv(own_cohort, list(rows[0]), rows)
    Path("s.toml").write_text(
        f'[datasets.d]\nsource = "{own_cohort}"\nfolds = 2\nvalidation = 0.4\n[datasets.d.targets]\n'
        'label.task = "multiclass"\na = {}\nsize.task = "regression"\nsigns.columns = ["a", "b"]\n'
    )
    tiles = "--set=tiles.size=32", "--set=tiles.overlap=0", "--set=head.pooling=attention", "--set=head.epochs=1"
    uwfmil("sweep", "s.toml", *named(network), *TUNED, *tiles, "--seeds=1", "--no-report")
    results = read_csv(Path("runs/sweep/results.csv"))
    assert len(results) == 8 and all(row["auroc"] or row["mae"] for row in results)


@pytest.mark.parametrize(
    ("flags", "column"),
    [
        (("--unit=eye", *CLASSES), "p_none"),
        (("--unit=patient", "--task=survival", "--label-column=died", "--time-column=years"), "risk"),
    ],
)
def test_eyes_and_patients_are_predicted_as_they_were_tested(own_cohort, network, flags, column):
    images = [row["image"] for row in read_csv(own_cohort)]
    rows = []
    for number, image in enumerate(images):  # six patients have two images of each eye, and eight have one image
        eye = number // 2
        patient = number if number >= 24 else eye // 2
        outcome = {"label": GRADES[patient % 4], "died": int(patient % 5 > 0), "years": 1 + patient}
        rows.append({"image": image, "patient": f"p{patient}", "eye": "LR"[eye % 2], **outcome})
    write_csv(own_cohort, list(rows[0]), rows)
    Path("s.toml").write_text(f'[datasets.d]\nsource = "{own_cohort}"\nfolds = 2\nvalidation = 0.45\n')
    uwfmil("sweep", "s.toml", *flags, *named(network), *TUNED, "--no-group-repeats", "--seeds=1", "--no-report")
    assert len(predictions("runs/sweep")) == {"p_none": 20, "risk": 14}[column]

    run = read_csv(Path("runs/sweep/results.csv"))[0]
    tested = {row["image"]: float(row[column]) for row in predictions("runs/sweep") if row["fold"] == run["fold"]}
    again = load_model(Path("runs/sweep", run["model"]), weights=network.path, device="cpu").predict(own_cohort)
    assert again.set_index("image")[column][list(tested)].tolist() == pytest.approx(list(tested.values()), abs=1e-5)
    assert np.ptp(list(tested.values())) > 1e-4


def test_train_gives_one_model_with_heatmaps_that_knows_an_unfamiliar_image(cohort, network):
    uwfmil("train", "--data", cohort, *CLASSES, *named(network), *TUNED, "--folds=2", "--out=m.safetensors")
    card = read_card(Path("m.safetensors"))
    assert len(card.members) == 2 and "The whole encoder" in card.description

    Image.fromarray(noise(200, 200, 3)).save("noise.png")
    images = [*sorted(cohort.parent.glob("images/*"))[:3], "noise.png"]
    uwfmil(
        "predict", "m.safetensors", *images, "--weights", network.path, "--out=p.csv", "--heatmaps=maps", "--device=cpu"
    )
    flags = {Path(row["image"]).name: row["unfamiliar"] for row in read_csv(Path("p.csv"))}
    assert flags.pop("noise.png") not in flags.values()
    assert len(list(Path("maps").rglob("*.png"))) + len(list(Path("maps").rglob("*.jpg"))) == 4
