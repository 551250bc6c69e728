"""A joint model's covariates: an input for each, and their part in a head's outputs, as in `mil/covariates/`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from onnxscript import OpBuilder, ir

from uwfmil.commands.bundle.ops import BOOL, DOUBLE, FLOAT, Value, constant, length_of, required
from uwfmil.core.arrays import Array
from uwfmil.core.iterables import grouped
from uwfmil.mil.covariates.coding import KNOTS, LIMIT, Coding
from uwfmil.mil.covariates.model import CovariateModel
from uwfmil.mil.saved.alignment import has_softmax
from uwfmil.targets.losses import Loss

MISSING = ""
OTHER = "(other)"  # a category that has no term, since it was rare or absent in training


class CovariateInput(NamedTuple):
    """What a caller must give for one covariate."""

    name: str  # the column's
    unit: str
    categories: list[str]  # empty for a number

    @property
    def input_name(self) -> str:
        """With a prefix, since a column can have any name, even `image`."""
        return f"covariate:{self.name}"


def covariate_inputs(codings: Sequence[Coding]) -> list[CovariateInput]:
    """`codings` are those of all the heads, each of which knows the categories of its own patients."""
    inputs = []
    for name, own in grouped((coding.covariate.name, coding) for coding in codings).items():
        categories = []
        if own[0].covariate.kind == "category":
            levels = sorted({level for coding in own for level in coding.levels})
            categories = [*levels, OTHER, MISSING]
        inputs.append(CovariateInput(name, own[0].covariate.unit, categories))
    return inputs


def add_inputs(op: OpBuilder, inputs: Sequence[CovariateInput]) -> dict[str, Value]:
    """Each is a scalar: text, or a number that is NaN where it is missing. They are returned by their columns."""
    values = {}
    for covariate in inputs:
        if not covariate.categories:
            values[covariate.name] = op.Cast(op.builder.input(covariate.input_name, FLOAT, []), to=DOUBLE)
            continue
        # Another spelling must not pass for a category that has no term.
        text = op.builder.input(covariate.input_name, ir.DataType.STRING, [])
        is_listed = op.Cast(op.ReduceMax(_is_each(op, text, covariate.categories), keepdims=0), to=BOOL)
        message = f"{covariate.name} is none of the categories that the metadata lists"
        values[covariate.name] = required(op, text, is_listed, message)
    return values


def joint_outputs(op: OpBuilder, model: CovariateModel, values: dict[str, Value], head: Value, loss: Loss) -> Value:
    """[outputs], from a head's own."""
    outputs = op.Add(op.Mul(_image_scores(op, head, loss), constant(op, model.image_weight)), constant(op, model.bias))
    terms = [term for coding in model.codings for term in _terms(op, coding, values[coding.covariate.name])]
    if not terms:
        return outputs
    weighted = op.Mul(constant(op, model.weight), op.Concat(*terms, axis=0))
    return op.Add(outputs, op.ReduceSum(weighted, [1], keepdims=0))


def _image_scores(op: OpBuilder, head: Value, loss: Loss) -> Value:
    count = length_of(head)
    if count > loss.outputs:  # a logit for each grade, which becomes the expected grade
        return op.ReduceSum(op.Mul(op.Softmax(head), constant(op, np.arange(count))))
    if has_softmax(loss):
        return op.Sub(head, op.ReduceMean(head))
    return head


def _terms(op: OpBuilder, coding: Coding, value: Value) -> list[Value]:
    """In the order of `Coding.terms`."""
    if coding.covariate.kind == "category":
        levels = coding.levels + [MISSING] * coding.marks_missing
        return [_is_each(op, value, levels)] if levels else []

    number = op.Unsqueeze(value, [0])
    is_missing = op.IsNaN(number)
    straight = []
    bends = []
    if coding.spread:
        centre = constant(op, coding.centre)
        standard = op.Div(op.Sub(op.Where(is_missing, centre, number), centre), constant(op, coding.spread))
        standard = op.Clip(standard, constant(op, -LIMIT), constant(op, LIMIT))
        straight.append(standard)
        bends.append(op.Abs(op.Sub(standard, constant(op, KNOTS))))
    if coding.marks_missing:
        straight.append(op.Cast(is_missing, to=DOUBLE))
    if coding.levels:  # a number's few codes
        codes: Array = np.array(coding.levels, float)
        bends.append(op.Cast(op.Equal(number, constant(op, codes)), to=DOUBLE))
    return straight + bends


def _is_each(op: OpBuilder, text: Value, categories: list[str]) -> Value:
    """[categories]: 1 for that which the text is, and 0 for the others."""
    return op.Cast(op.Equal(text, op.Constant(value_strings=categories)), to=DOUBLE)
