"""`uwfmil bundle --out model.onnx`, as a user runs it. An export takes seconds, so each model tries many things."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
import transformers
from onnxscript import ir
from PIL import Image
from safetensors.torch import save_file
from support import ROOT, InputError, pinned, uwfmil

from uwfmil import WorkError, load_model
from uwfmil.commands.bundle.check import Case, largest_difference
from uwfmil.core.arrays import read_arrays, write_arrays
from uwfmil.core.spreadsheet import read_csv
from uwfmil.encoders.loading import load_encoder
from uwfmil.imaging.canvas import draft_for
from uwfmil.imaging.pixels import open_picture
from uwfmil.method import Method
from uwfmil.mil.model import MilModel
from uwfmil.mil.saved.ensemble import Prediction
from uwfmil.mil.saved.label_source import LabelSource
from uwfmil.mil.saved.model_file import ModelCard, read_card, save_model
from uwfmil.stats.decision import ClassRule

RELEASE = ROOT / "tests" / "released" / "c35ff6e"
MODEL = RELEASE / "model.safetensors"
IMAGES = sorted(RELEASE.glob("data/images/*"))[:3]
CPU = torch.device("cpu")


def pixels_of(path):
    return np.asarray(Image.open(path).convert("RGB"))


def docs_lines():
    (lines,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "onnx.md").read_text(), re.DOTALL)
    return lines


def files_here():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_is_like_predict(model, session, **other_inputs):
    table = model.predict(IMAGES)
    for path, (_, row) in zip(IMAGES, table.iterrows(), strict=True):
        found, predicted = session.run(["probabilities", "predicted"], {"image": pixels_of(path), **other_inputs})
        assert found == pytest.approx([row[f"p_{name}"] for name in model.classes], abs=1e-3)
        assert model.classes[predicted] == row["predicted"]


@pytest.fixture(scope="module")
def bundled(tmp_path_factory):
    """Of a model that an earlier release trained."""
    out = tmp_path_factory.mktemp("bundled") / "model.onnx"
    assert "differs from predict by" in uwfmil("bundle", MODEL, "--out", out).err
    return out


@pytest.mark.slow
def test_the_docs_lines_run_without_torch_or_uwfmil_and_give_what_that_release_predicted(bundled):
    expected = read_csv(RELEASE / "predicted-by-model.csv")[0]
    shutil.copy(bundled, "model.onnx")
    shutil.copy(RELEASE / "data" / expected["image"], "eye.jpg")
    forbidden = "import sys; sys.modules.update(dict.fromkeys(['torch', 'uwfmil', 'onnx', 'onnxscript']))\n"
    printed = subprocess.run(
        [sys.executable, "-c", forbidden + docs_lines()], capture_output=True, text=True, check=True
    )

    predicted, _, probabilities = printed.stdout.partition(" ")
    assert predicted == expected["predicted"]
    for name, probability in json.loads(probabilities.replace("'", '"')).items():
        assert probability == pytest.approx(float(expected[f"p_{name}"]), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "extra"), [(0.5, 0), (2, 0), (2, 1), (4, 0), (4, 2)])
def test_the_docs_lines_decode_a_jpeg_as_predict_does(bundled, scale, extra):
    settings = read_card(MODEL).method.images
    side = int(scale * settings.size)
    Image.open(IMAGES[0]).resize((side + 80 + extra, side)).save("eye.jpg")
    shutil.copy(bundled, "model.onnx")
    exec(docs_lines(), names := {})
    expected = open_picture(Path("eye.jpg"), settings, draft_for(settings)).image
    assert np.array_equal(names["image"], expected.convert("RGB"))


@pytest.mark.slow
def test_the_file_describes_itself_and_names_no_path_or_patient(bundled):
    onnx.checker.check_model(bundled, full_check=True)
    session = onnxruntime.InferenceSession(bundled)
    assert [(each.name, each.type, each.shape) for each in session.get_inputs()] == [
        ("image", "tensor(uint8)", ["height", "width", 3])
    ]
    assert [each.name for each in session.get_outputs()] == ["probabilities", "predicted", "referable", "scores"]

    card = read_card(MODEL)
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == card.classes
    assert json.loads(metadata["thresholds"])["referral_threshold"] == card.referral_threshold
    assert metadata["card"] == card.description != ""
    for private in (ROOT, bundled.parent, sys.prefix, "synthetic-", '.py"'):
        assert str(private).encode() not in bundled.read_bytes()


@pytest.mark.slow
def test_only_an_unchanged_file_of_the_same_model_is_replaced(bundled, monkeypatch):
    shutil.copytree(bundled.parent, ".", dirs_exist_ok=True)
    Path("mine.onnx").write_text("mine")
    before = files_here()
    other = next(RELEASE.glob("sweep/models/clinic/mae/strong/*"))
    assert "holds another model" in uwfmil("bundle", other, "--out=model.onnx", expect=2).err
    assert "was not written by this command" in uwfmil("bundle", MODEL, "--out=mine.onnx", expect=2).err

    # The same model gets as far as the check. That fails here, as the graph takes each image transposed.
    def transposing(_ensemble):
        model = onnx.load(bundled)
        for node in model.graph.node:
            if "image" in node.input:
                node.attribute[0].ints[:] = [2, 1, 0]
        return ir.from_proto(model)

    monkeypatch.setattr("uwfmil.commands.bundle.graph.build_model", transposing)
    monkeypatch.setattr("uwfmil.commands.bundle.check.TOLERANCE", 1e-6)  # this tiny encoder barely sees a difference
    assert "differ from those of `predict`" in uwfmil("bundle", MODEL, "--out=model.onnx", expect=1).err
    assert files_here() == before


@pytest.mark.slow
@pytest.mark.parametrize("name", ["probabilities", "scores", "answers"])
def test_the_check_holds_probabilities_scores_and_answers(bundled, name):
    inputs = {"image": pixels_of(IMAGES[0])}
    probabilities, predicted, _, (scores,) = onnxruntime.InferenceSession(bundled).run(None, inputs)
    near = Prediction(probabilities + 0.001, predicted, scores)
    assert largest_difference(bundled, [Case(inputs, near)]) == pytest.approx(0.001, abs=1e-5)
    far = {
        "probabilities": near._replace(probabilities=probabilities + 0.006),
        "scores": near._replace(outputs=scores + 0.05),
        "answers": near._replace(predicted=predicted + 1),
    }[name]
    with pytest.raises(WorkError, match=f"{name} differ"):
        largest_difference(bundled, [Case(inputs, far)])


@pytest.mark.parametrize("damage", ["cut short", "not a number", "missing", "misshapen"])
def test_a_damaged_model_is_refused_and_nothing_is_written(damage):
    arrays, about = read_arrays(MODEL, kind="model")
    name = next(name for name in arrays if name.endswith("classifier.weight"))
    if damage == "missing":
        del arrays[name]
    else:
        arrays[name] = arrays[name][:1] if damage == "misshapen" else arrays[name] * np.nan
    write_arrays(Path("m.safetensors"), arrays, about, "model")
    if damage == "cut short":
        Path("m.safetensors").write_bytes(MODEL.read_bytes()[:-100])
    assert "copy it again" in uwfmil("bundle", "m.safetensors", "--out=m.onnx", expect=2).err
    assert list(Path().iterdir()) == [Path("m.safetensors")]


def test_what_cannot_be_bundled_is_refused_with_its_cause(monkeypatch):
    arrays, about = read_arrays(MODEL, kind="model")
    about["card"]["method"]["images"] |= {"size": "native", "keep_within": 0.5}
    write_arrays(Path("m.safetensors"), arrays, about, "model")
    assert "cannot find the field" in uwfmil("bundle", "m.safetensors", "--out=m.onnx", expect=2).err
    assert "--out NAME.onnx" in uwfmil("bundle", RELEASE / "sweep", "--out=m2.safetensors", expect=2).err
    with pytest.raises(InputError, match="not an ONNX file's name"):
        load_model(MODEL, device="cpu").bundle("m.safetensors")

    monkeypatch.setattr("uwfmil.commands.bundle.write.MAX_BYTES", 1000)
    assert "one ONNX file holds" in uwfmil("bundle", RELEASE / "sweep", "--variant=tuned", "--out=m.onnx", expect=2).err
    monkeypatch.setattr("uwfmil.core.errors.find_spec", lambda module: None)
    assert "uwfmil[onnx]" in uwfmil("bundle", MODEL, "--out=m.onnx", expect=2).err
    assert list(Path().iterdir()) == [Path("m.safetensors")]


def write_random_model(weights, settings, precision="fp32", unit="image"):
    """Untrained, but for a nudge to all that would train: the graph must not pass with the encoder's own weights."""
    card = ModelCard(
        method=Method(**settings),
        classes=["a", "b", "c"],
        task="multiclass",
        decision=asdict(ClassRule()),
        encoder=weights,
        precision=precision,
        labels=LabelSource(unit=unit),
    )
    encoder = load_encoder(weights, CPU, "fp32", card.method.encoder_use)
    tile = torch.zeros(1, card.method.images.channels, 64, 64, dtype=torch.uint8)
    features = encoder(tile)[card.method.frozen_kind(encoder.pooling)]
    model = MilModel.untrained(card.method, card.target, features.shape[-1], encoder, CPU)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.02 * torch.randn_like(parameter))
    save_model(Path("m.safetensors"), card, model.arrays(), [{"sha256": "0", "digest": "0"}])


@pytest.fixture
def cnn():
    torch.manual_seed(0)
    network = timm.create_model("test_resnet.r160_in1k", zero_init_last=False)
    save_file(network.state_dict(), "cnn.safetensors")
    return pinned("timm:test_resnet.r160_in1k", "cnn.safetensors")


@pytest.fixture
def vit():
    torch.manual_seed(0)
    config = transformers.Dinov2Config(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, patch_size=28)
    transformers.Dinov2Model(config).save_pretrained("vit")
    return pinned("vit")


@pytest.mark.slow
def test_a_cnn_and_a_vit_joined_and_read_at_several_scales(cnn, vit):
    settings = {
        "images": {"size": 420, "colour": "rgb"},
        "encode": {"multiscale": True, "normalise": "auto"},
        "head": {"pooling": "mean-max", "objective": "ridge", "position": 0},
    }
    write_random_model(cnn.model_copy(update={"name": "cnn+vit", "library": "joined", "joined": (cnn, vit)}), settings)
    model = load_model("m.safetensors", device="cpu", weights="cnn.safetensors:vit")
    assert model.bundle("m.onnx") < 1e-3
    assert_is_like_predict(model, onnxruntime.InferenceSession("m.onnx"))


@pytest.mark.slow
def test_a_cnn_that_is_tuned_whole_on_eyes_in_bf16(cnn):
    settings = {
        "images": {"size": 100, "colour": "rgb", "keep_aspect": True},
        "tiles": {"size": 64},
        "head": {"pooling": "transformer"},
        "finetune": {"blocks": "all"},
    }
    write_random_model(cnn, settings, "bf16", "eye")
    said = uwfmil("bundle", "m.safetensors", "--out=m.onnx", "--weights=cnn.safetensors").err
    assert "`more_images`" in said
    assert "fp32 where `predict` uses bf16" in said
    session = onnxruntime.InferenceSession("m.onnx")
    first, second = (pixels_of(path) for path in IMAGES[:2])
    alone, together, swapped = (
        session.run(["scores"], {"image": image, "more_images": others})[0]
        for image, others in ((first, []), (first, [second]), (second, [first]))
    )
    assert together == pytest.approx(swapped, abs=1e-5)
    assert together != pytest.approx(alone, abs=1e-5)


@pytest.mark.slow
def test_a_sweeps_ensemble_whose_last_blocks_are_tuned():
    model = load_model(RELEASE / "sweep", variant="tuned", device="cpu")
    assert model.bundle("m.onnx") < 1e-5
    assert_is_like_predict(model, onnxruntime.InferenceSession("m.onnx"))
