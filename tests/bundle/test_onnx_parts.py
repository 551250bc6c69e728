"""Each part of the ONNX graph that mirrors Pillow or NumPy code, against that code."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxscript import ir
from PIL import Image
from support import noise, target

from uwfmil.cohort.covariates.cells import Covariate
from uwfmil.cohort.synthetic import draw_eye
from uwfmil.commands.bundle.graph import add_answers, add_images
from uwfmil.commands.bundle.ops import FLOAT, INT64, UINT8, add_output, finished, new_graph
from uwfmil.encoders.weights import Weights
from uwfmil.imaging.canvas import load_canvas
from uwfmil.imaging.reasons import Rejected
from uwfmil.imaging.tiles import cut
from uwfmil.method import Method
from uwfmil.mil.covariates.coding import Coding, terms_of
from uwfmil.mil.covariates.model import CovariateModel
from uwfmil.mil.saved.alignment import combine_outputs, has_softmax
from uwfmil.mil.saved.label_source import LabelSource
from uwfmil.mil.saved.model_file import Member, ModelCard
from uwfmil.stats.metrics import Scored
from uwfmil.targets.registry import TARGETS


def session_of(op):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(ir.to_proto(finished(op)).SerializeToString(), options)


def tiler(method, unit="image"):
    op = new_graph()
    bag = add_images(op, method, unit)
    add_output(op, "tiles", bag.tiles, UINT8)
    add_output(op, "positions", bag.positions, INT64)
    return session_of(op)


def tiles_of_predict(pixels, method):
    Image.fromarray(pixels).save("eye.bmp")
    tiles, layout = cut(load_canvas(Path("eye.bmp"), method.images).pixels, method.tiles)
    return np.stack(tiles), layout.positions


def eye(width, height):
    """With noise, on which any other filter would show. Its frame is uneven, and has a winding inlet and a hole."""
    pixels = np.array(draw_eye(0, size=(width, height)))
    pixels += noise(*pixels.shape) // 8 * (pixels.max(axis=2, keepdims=True) > 0)
    y, x = height // 20, width // 20
    pixels[:, : 3 * x] = 0
    pixels[5 * y : 6 * y, : 9 * x] = pixels[5 * y : 12 * y, 8 * x : 9 * x] = pixels[11 * y : 12 * y, 6 * x : 9 * x] = 0
    pixels[8 * y : 11 * y, 12 * x : 15 * x] = 0
    return pixels


SMALL = {"size": 64}
SETTINGS = [
    ({"size": 1024}, {}),
    ({"size": 200, "fast_decode": False}, SMALL),
    ({"size": 200, "colour": "rgb"}, {**SMALL, "cover": False}),
    ({"size": 200, "colour": "red-green"}, {**SMALL, "overlap": 0.5}),
    ({"size": 64, "colour": "green"}, SMALL),
    ({"size": "native", "colour": "rgb"}, {"size": 128, "max_black": 0.6}),
    ({"size": 200, "keep_aspect": True}, {**SMALL, "max_black": 0}),
    ({"size": 200, "keep_aspect": True, "crop_to_retina": True, "colour": "rgb"}, SMALL),
    ({"size": 256, "keep_within": 0.5}, SMALL),
    ({"size": 256, "keep_within": 0.9, "keep_beyond": 0.4, "keep_aspect": True, "colour": "rgb"}, SMALL),
]


@pytest.mark.parametrize(("images", "tiles"), SETTINGS, ids=str)
def test_an_image_of_any_shape_gives_the_tiles_of_predict(images, tiles):
    method = Method(images=images, tiles=tiles)
    session = tiler(method)
    for size in ((200, 200), (731, 523), (90, 401), (120, 75), (300, 400), (300, 401)):
        pixels = eye(*size)
        found, positions = session.run(None, {"image": pixels})
        expected, expected_positions = tiles_of_predict(pixels, method)
        assert np.array_equal(positions, expected_positions)
        assert found.shape == expected.shape
        difference = np.abs(found.astype(int) - expected)
        assert difference.max() <= 1, size
        assert difference.mean() < 1e-4, size


def test_an_eyes_images_make_one_bag():
    method = Method(images={"size": 150, "keep_aspect": True, "colour": "rgb"}, tiles=SMALL)
    session = tiler(method, "eye")
    images = [eye(200, 150), eye(90, 130), eye(64, 64)]
    for count in (1, 3):
        found = session.run(None, {"image": images[0], "more_images": images[1:count]})
        expected = zip(*(tiles_of_predict(pixels, method) for pixels in images[:count]), strict=True)
        for ours, theirs in zip(found, expected, strict=True):
            assert np.array_equal(ours, np.concatenate(theirs))


@pytest.mark.parametrize("level", [0, 200])
@pytest.mark.parametrize("crop", [False, True])
def test_a_blank_image_is_not_graded(level, crop):
    method = Method(images={"size": 200, "crop_to_retina": crop}, tiles=SMALL)
    blank = np.full((100, 120, 3), level, np.uint8)
    with pytest.raises(Rejected):
        tiles_of_predict(blank, method)
    session = tiler(method)
    with pytest.raises(Exception, match="The image is black or one flat colour"):
        session.run(None, {"image": blank})


CODINGS = [
    Coding(covariate=Covariate(name="age", kind="number"), centre=60, spread=10, marks_missing=True),
    Coding(covariate=Covariate(name="stage", kind="number"), centre=2, spread=1, levels=["1", "3"]),
    Coding(covariate=Covariate(name="image", kind="category"), levels=["f", "m"], marks_missing=True),
    Coding(covariate=Covariate(name="rare", kind="category")),
]
PATIENTS = [
    {"age": [71.5], "stage": [3.0], "image": ["f"], "rare": ["(other)"]},
    {"age": [], "stage": [2.0], "image": [], "rare": []},
    {"age": [999.0], "stage": [], "image": ["(other)"], "rare": []},
    {"age": [-3.0], "stage": [1.0], "image": ["m"], "rare": []},
]


def covariate_inputs(values):
    inputs = {}
    for coding in CODINGS:
        name = coding.covariate.name
        if coding.covariate.kind == "number":
            inputs[f"covariate:{name}"] = np.array((values[name] or [np.nan])[0], np.float32)
        else:
            inputs[f"covariate:{name}"] = np.array((values[name] or [""])[0])
    return inputs


def fitted_card(rng, task, classes, objective, *, heads, is_joint, horizon=None, **fields):
    """With a rule that was really fitted, to generated outputs. Also gives the number of each head's outputs."""
    card = ModelCard(
        method=Method(head={"objective": objective, "pooling": "mean-max"}),
        classes=target(task, classes).classes,
        task=task,
        decision={},
        encoder=Weights(name="none", library="timm"),
        precision="fp32",
        labels=LabelSource(horizon=horizon),
        **fields,
    )
    head_width = card.loss.outputs
    if is_joint:
        placeholder = Member(covariates=CovariateModel(codings=CODINGS, weight=[], bias=[]))
        card = card.model_copy(update={"members": [placeholder]})
    width = card.loss.outputs

    members = []
    for _ in range(heads):
        member = {}
        if heads > 1:
            member = {"scale": rng.uniform(0.5, 2, width), "shift": rng.normal(0, 0.3, width)}
        if is_joint:
            weight = rng.normal(0, 0.1, (width, terms_of(CODINGS, PATIENTS).matrix.shape[1]))
            parts = {"weight": weight.tolist(), "bias": rng.normal(0, 0.1, width), "image_weight": rng.random(width)}
            member["covariates"] = CovariateModel(codings=CODINGS, **parts)
        members.append(Member(**member))

    outputs = rng.normal(size=(80, width))
    signal = outputs + rng.normal(size=outputs.shape)
    labels = {
        "multilabel": (signal > 0).astype(int),
        "regression": signal[:, 0],
        "survival": np.c_[np.exp(-signal[:, 0]), rng.random(80) < 0.7],
    }.get(task, signal[:, -1].argsort().argsort() * classes // 80)
    kind = card.target.fitted_to(labels)
    rule = kind.decide(outputs, labels, card.loss, calibrate=False)
    if heads > 1:
        rule = kind.recalibrated(rule, outputs, labels)
    return card.model_copy(update={"members": members, "decision": asdict(rule)}), head_width


def answer_of_predict(cards, heads, values):
    kind = cards[0].target
    outputs = []
    for card, own in zip(cards, np.split(heads[:, None], len(cards)), strict=True):
        if card.codings:
            pairs = zip(card.members, own, strict=True)
            own = [member.covariates.joint_outputs([values], each, card.loss) for member, each in pairs]
        outputs.append(combine_outputs(card.members, own, has_softmax(card.loss)))
    rules = [kind.stored_rule(card.decision) for card in cards]
    probabilities = np.mean([rule.probabilities(own)[0] for rule, own in zip(rules, outputs, strict=True)], axis=0)
    return {
        "probabilities": probabilities,
        "predicted": np.array(kind.ensemble_label(rules, outputs)),
        "scores": np.concatenate(outputs),
    }


KINDS = [
    ("binary", 2, "classes", {}),
    ("binary", 2, "ridge", {}),
    ("graded", 4, "classes", {"referable": "2"}),
    ("graded", 4, "ordinal", {"referable": "1", "referral_threshold": 0.7}),
    ("multiclass", 3, "classes", {}),
    ("multilabel", 3, "classes", {}),
    ("multilabel", 3, "ridge", {}),
    ("regression", 0, "classes", {}),
    ("survival", 0, "classes", {}),
    ("survival", 0, "classes", {"horizon": 1.0}),
]


def test_every_kind_of_target_is_tried():
    assert {task for task, *_ in KINDS} == TARGETS.keys()


@pytest.mark.parametrize(("models", "heads", "is_joint"), [(1, 1, False), (1, 3, False), (1, 2, True), (3, 1, False)])
@pytest.mark.parametrize(("task", "classes", "objective", "fields"), KINDS, ids=str)
def test_the_heads_outputs_give_the_answers_of_predict(task, classes, objective, fields, models, heads, is_joint):
    rng = np.random.default_rng(0)
    made = [fitted_card(rng, task, classes, objective, heads=heads, is_joint=is_joint, **fields) for _ in range(models)]
    cards, (width, *_) = zip(*made, strict=True)
    op = new_graph()
    add_answers(op, cards, op.builder.input("heads", FLOAT, [models * heads, width]))
    session = session_of(op)
    onnx.checker.check_model(ir.to_proto(finished(op)), full_check=True)

    for values in PATIENTS * 5:
        outputs = rng.normal(0, 2, (models * heads, width)).astype(np.float32)
        inputs = {"heads": outputs} | (covariate_inputs(values) if is_joint else {})
        found = dict(zip([output.name for output in session.get_outputs()], session.run(None, inputs), strict=True))
        expected = answer_of_predict(cards, outputs, values)
        if cards[0].referable:
            label = expected["predicted"][None]
            (answers,) = cards[0].answers(Scored(label, label, expected["probabilities"][None])).values()
            expected["referable"] = answers.predicted[0]
        assert found.keys() == expected.keys()
        for name, value in expected.items():
            assert found[name].shape == value.shape
            np.testing.assert_allclose(found[name], value, rtol=1e-5, atol=1e-6, err_msg=name)


def test_a_category_in_another_spelling_is_an_error():
    card, width = fitted_card(np.random.default_rng(0), "binary", 2, "classes", heads=1, is_joint=True)
    op = new_graph()
    add_answers(op, [card], op.builder.input("heads", FLOAT, [1, width]))
    session = session_of(op)
    inputs = covariate_inputs(PATIENTS[0] | {"image": ["Female"]})
    with pytest.raises(Exception, match="image is none of the categories"):
        session.run(None, inputs | {"heads": np.zeros((1, width), np.float32)})
