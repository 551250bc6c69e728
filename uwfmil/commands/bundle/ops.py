"""The few patterns of ONNX operators that every part of the graph uses."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx_ir.passes.common import DeduplicateHashedInitializersPass
from onnxscript import GraphBuilder, OpBuilder, ir

OPSET = 19  # the first in which Equal compares text
IR_VERSION = 9  # that goes with it
FLOAT = ir.DataType.FLOAT
DOUBLE = ir.DataType.DOUBLE
INT64 = ir.DataType.INT64
UINT8 = ir.DataType.UINT8
BOOL = ir.DataType.BOOL

Value = ir.Value


def new_graph() -> OpBuilder:
    """Each call of the builder, such as `op.Add(a, b)`, adds a node and returns its output."""
    return GraphBuilder(ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="uwfmil")).op


def constant(op: OpBuilder, values: ArrayLike, dtype: DTypeLike = np.float64) -> Value:
    return op.Constant(value=ir.tensor(np.asarray(values, dtype)))


def length_of(vector: Value) -> int:
    """It must be known while the graph is built."""
    assert vector.shape is not None
    (length,) = vector.shape.numpy()
    return length


def add_output(op: OpBuilder, name: str, value: Value, dtype: ir.DataType) -> None:
    op.builder.add_output(op.Cast(value, to=dtype), name)


def required(op: OpBuilder, value: Value, condition: Value, message: str) -> Value:
    """`value`, if the scalar `condition` holds. Otherwise the run fails, and its error has `message` in it.

    ONNX has no assertion. But an index that is out of range is an error, which a runtime reports by the node's name.
    """
    index = op.Cast(op.Not(condition), to=INT64)
    return op.Gather(op.Unsqueeze(value, [0]), index, axis=0, _name=message)


def subgraph(op: OpBuilder, name: str, body: Callable[..., Any], inputs: list[Value], outputs: list[Value]) -> ir.Graph:
    """The body of a loop. `name` keeps the names inside it apart from all others."""
    op.builder.push_module(f"{name}_{op.builder.graph.num_nodes()}")
    graph = op.builder.subgraph(body, inputs, outputs, name=name)
    op.builder.pop_module()
    return graph


def for_each(
    op: OpBuilder,
    name: str,
    rows: Value,
    row_type: ir.DataType,
    body: Callable[[OpBuilder, Value], Value],
    result_type: ir.DataType,
    rank: int,
) -> Value:
    """`body` of each row in turn, stacked. `rank` is that of one row's result."""
    result = ir.val(f"{name}_out", result_type, ir.Shape([None] * rank))
    graph = subgraph(op, name, body, [ir.val(f"{name}_in", row_type)], [result])
    return op.Scan(rows, body=graph, num_scan_inputs=1)


def finished(op: OpBuilder) -> ir.Model:
    model = ir.Model(op.builder.graph, ir_version=IR_VERSION, producer_name="uwfmil")
    DeduplicateHashedInitializersPass()(model)  # a network that runs at two sizes has its weights twice
    for node in model.graph.all_nodes():
        # The exporter notes each node's line of source, with paths of this machine.
        node.metadata_props.clear()
        node.doc_string = None
        for output in node.outputs:
            output.metadata_props.clear()
    return model
