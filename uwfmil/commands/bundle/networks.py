"""The encoder and the heads. torch exports the very code that `predict` runs, so a new kind needs nothing here."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from onnxscript import OpBuilder, ir
from torch import Tensor, nn

from uwfmil.commands.bundle.ops import FLOAT, OPSET, UINT8, Value, for_each
from uwfmil.commands.bundle.tiles import GraphBag
from uwfmil.core.errors import InputError, first_line
from uwfmil.mil.saved.ensemble import Ensemble

EXAMPLE_TILES = 3  # in the bag that the heads are traced with. torch would take a length of 1 to be fixed


def head_outputs(op: OpBuilder, bag: GraphBag, ensemble: Ensemble) -> Value:
    """[heads, outputs], for the heads of each model in turn."""
    encoder, heads = _export_networks(ensemble)

    def encode(op: OpBuilder, tile: Value) -> Value:
        return _call(op, encoder, op.Unsqueeze(tile, [0]))

    # One tile at a time. Every network can be exported for one fixed shape, and memory does not grow with the bag.
    features = for_each(op, "encode", bag.tiles, UINT8, encode, FLOAT, rank=2)
    outputs = _call(op, heads, features, bag.positions)
    outputs.shape = heads.outputs[0].shape
    return outputs


def _export_networks(ensemble: Ensemble) -> tuple[ir.Graph, ir.Graph]:
    method = ensemble.card.method
    heads = ensemble.networks.heads

    def encode(tile: Tensor) -> Tensor:
        """[1, channels, size, size] bytes to [heads, width]."""
        frozen = tile if method.tunes_whole_encoder else ensemble.networks.encoder(tile)[heads[0].bag_kind]
        return torch.cat([frozen if head.model.tail is None else head.model.tail(frozen) for head in heads])

    def pool(features: Tensor, positions: Tensor) -> Tensor:
        """[tiles, heads, width] and [tiles, 2] to [heads, outputs]."""
        mask = torch.ones(1, features.shape[0], dtype=torch.bool)
        outputs = []
        for number, loaded in enumerate(heads):
            head = loaded.model.head
            outputs.append(head(head.embed(features[None, :, number], positions[None]), mask).outputs)
        return torch.cat(outputs)

    tile = torch.zeros(1, method.images.channels, method.tiles.size, method.tiles.size, dtype=torch.uint8)
    with torch.no_grad():
        features = encode(tile).repeat(EXAMPLE_TILES, 1, 1)
    positions = torch.zeros(EXAMPLE_TILES, 2, dtype=torch.int64)
    any_length = {0: torch.export.Dim("tiles")}
    return (
        _export(encode, (tile,), None, "encoder"),
        _export(pool, (features, positions), ((any_length, any_length),), "head"),
    )


class _Traced(nn.Module):
    """A function, in the form that the exporter takes. The weights that it uses become constants."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


def _export(function: Callable[..., Tensor], inputs: tuple[Tensor, ...], shapes: Any, name: str) -> ir.Graph:
    try:
        with torch.no_grad(), _quietly():
            program = torch.onnx.export(
                _Traced(function), inputs, dynamo=True, dynamic_shapes=shapes, opset_version=OPSET, verbose=False
            )
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(error.__cause__ or error)
        raise InputError(f"torch cannot put this model's {name} into ONNX ({cause}); use `uwfmil predict`.") from error
    assert program is not None
    graph = program.model.graph
    graph.name = name
    return graph


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter's notes are of its own workings. Whether its graph is right is checked afterwards."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def _call(op: OpBuilder, graph: ir.Graph, *inputs: Value) -> Value:
    """Copies an exported graph into this one."""
    weights = list(graph.initializers.values())
    graph.initializers.clear()
    graph.inputs.extend(weights)
    copies = [op.initializer(weight.const_value, weight.name) for weight in weights if weight.const_value is not None]
    return op.call_inline(ir.Function("", str(graph.name), graph=graph, attributes=[]), *inputs, *copies)
