"""Which models' files predict together, and what is then claimed of them. The models are an earlier release's."""

import shutil
from pathlib import Path

import pytest
from support import ROOT, InputError

from uwfmil import load_model
from uwfmil.mil.saved.label_source import LabelSource
from uwfmil.mil.saved.model_file import read_card, save_recalibrated
from uwfmil.workflows.predict.choose import choose_models

RELEASE = ROOT / "tests" / "released" / "c35ff6e"
MODEL = RELEASE / "model.safetensors"
IMAGES = sorted(RELEASE.glob("data/images/*"))[:2]
LABELS = LabelSource(columns=["grade"], map={"1": "mild", "2": "moderate"})


def folder_of(*changes):
    Path("models").mkdir()
    for number, own in enumerate(changes):
        card = read_card(MODEL).model_copy(update={"labels": LABELS} | own)
        save_recalibrated(Path(f"models/{number}.safetensors"), card, MODEL, [])
    return Path("models")


@pytest.mark.parametrize(
    "change", [{"map": {"1": "none", "2": "moderate"}}, {"unit": "eye"}, {"columns": ["dme"]}, {"time_column": "years"}]
)
def test_models_of_different_questions_are_not_averaged(change):
    folder = folder_of({}, {"labels": LABELS.model_copy(update=change)})
    with pytest.raises(InputError, match="differ in encoder, settings or target"):
        choose_models(folder, {})


def test_the_order_of_a_map_and_the_spelling_of_a_grade_do_not_part_models():
    reordered = LABELS.model_copy(update={"map": dict(reversed(LABELS.map.items()))})
    folder = folder_of({"referable": "moderate"}, {"referable": "Moderate", "labels": reordered})
    assert len(choose_models(folder, {}).files) == 2


def test_an_ensemble_is_not_held_to_one_of_its_models_cards():
    folder = folder_of({}, {})
    alone = choose_models(folder / "0.safetensors", {}).card
    assert alone.promise and alone.description
    together = choose_models(folder, {}).card
    assert (together.promise, together.description) == (None, "")


def test_a_sweeps_models_predict_after_its_plan_has_been_purged():
    shutil.copytree(RELEASE, ".", dirs_exist_ok=True)
    before = load_model("sweep", device="cpu").predict(IMAGES)
    for plan in Path("sweep/state/plans").iterdir():
        plan.unlink()
    assert load_model("sweep", device="cpu").predict(IMAGES).equals(before)


@pytest.mark.slow
def test_onnx_takes_the_referable_grade_as_the_user_spelt_it():
    folder = folder_of({"referable": "MODERATE"})
    assert load_model(folder, device="cpu").bundle("model.onnx") < 1e-3
