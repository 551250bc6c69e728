"""Joins the parts into one graph, from an image to its answers."""

from collections.abc import Sequence

from onnxscript import OpBuilder, ir

from uwfmil.commands.bundle.answers import ANSWERS, combined_outputs, is_referred
from uwfmil.commands.bundle.canvas import canvas_of
from uwfmil.commands.bundle.covariates import CovariateInput, add_inputs, covariate_inputs
from uwfmil.commands.bundle.networks import head_outputs
from uwfmil.commands.bundle.ops import (
    BOOL,
    DOUBLE,
    FLOAT,
    INT64,
    UINT8,
    Value,
    add_output,
    finished,
    new_graph,
    subgraph,
)
from uwfmil.commands.bundle.tiles import GraphBag, bag_of
from uwfmil.core.errors import InputError
from uwfmil.method import Method
from uwfmil.mil.saved.ensemble import Ensemble
from uwfmil.mil.saved.model_file import ModelCard

IMAGE = "image"
MORE_IMAGES = "more_images"  # the rest of an eye's or a patient's


def require_expressible(card: ModelCard) -> None:
    images = card.method.images
    if images.keeps_a_part and images.size == "native":
        raise InputError(
            'ONNX cannot find the field at images.size = "native", which images.keep_within and images.keep_beyond '
            "need; train at a set size, or use `uwfmil predict`."
        )
    if type(card.target.stored_rule(card.decision)) not in ANSWERS:
        raise InputError(f"The decision rule of a {card.task} model has no ONNX form; use `uwfmil predict`.")


def covariates_of(cards: Sequence[ModelCard]) -> list[CovariateInput]:
    return covariate_inputs([coding for card in cards for coding in card.codings])


def build_model(ensemble: Ensemble) -> ir.Model:
    op = new_graph()
    bag = add_images(op, ensemble.card.method, ensemble.card.unit)
    add_answers(op, ensemble.cards, head_outputs(op, bag, ensemble))
    return finished(op)


def add_images(op: OpBuilder, method: Method, unit: str) -> GraphBag:
    """Adds the inputs that are images, and gives the tiles of them all."""

    def bag_of_image(op: OpBuilder, image: Value) -> GraphBag:
        return bag_of(op, canvas_of(op, image, method.images), method.tiles)

    image = op.builder.input(IMAGE, UINT8, ["height", "width", 3])
    if unit == "image":
        return bag_of_image(op, image)

    others = op.builder.input(MORE_IMAGES, type=ir.SequenceType(ir.TensorType(UINT8)), shape=[None, None, 3])
    outputs = [ir.val("own_tiles", UINT8), ir.val("own_positions", INT64)]
    body = subgraph(op, "image", bag_of_image, [ir.val("one_image", UINT8, [None, None, 3])], outputs)
    tiles, positions = op.SequenceMap(op.SequenceInsert(others, image, 0), body=body, _outputs=2)
    return GraphBag(op.ConcatFromSequence(tiles, axis=0), op.ConcatFromSequence(positions, axis=0))


def add_answers(op: OpBuilder, cards: Sequence[ModelCard], heads: Value) -> None:
    """Adds the inputs that are covariates, and every output. `heads` is [heads, outputs], of each model in turn."""
    card = cards[0]
    target = card.target
    covariates = add_inputs(op, covariates_of(cards))

    # From here on it is in fp64, as `predict` is: a rule's slopes can be steep.
    heads = op.Cast(heads, to=DOUBLE)
    outputs = []
    first = 0
    for own in cards:
        rows = [op.Gather(heads, first + number) for number in range(len(own.members))]
        outputs.append(combined_outputs(op, own, rows, covariates))
        first += len(rows)

    rules = [target.stored_rule(own.decision) for own in cards]
    answer = ANSWERS[type(rules[0])](op, rules, outputs)
    add_output(op, "probabilities", answer.probabilities, FLOAT)
    add_output(op, "predicted", answer.predicted, INT64 if target.has_classes else FLOAT)
    if card.referable:
        add_output(op, "referable", is_referred(op, card, answer), BOOL)
    add_output(op, "scores", op.Concat(*(op.Unsqueeze(own, [0]) for own in outputs), axis=0), FLOAT)
