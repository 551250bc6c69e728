"""Asks an encoder itself, before anything is queued, whether it can do what a study wants of it."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from uwfmil.core.errors import InputError
from uwfmil.core.files import Json, read_json_if_there, write_shared_json
from uwfmil.core.keys import key_of
from uwfmil.core.messages import say
from uwfmil.core.version import REVISIONS
from uwfmil.encoders.settings import Encoding
from uwfmil.encoders.sources.base import LIMIT, no_cls, not_a_vit
from uwfmil.encoders.sources.registry import identity_of, source_of
from uwfmil.encoders.weights import TILE, Weights


class Use(NamedTuple):
    how: Encoding = Encoding()
    blocks: int = 0
    channels: int = 1

    @property
    def needs_tokens(self) -> bool:
        return bool(self.blocks) or self.how.pooling == "cls"

    @property
    def is_plain(self) -> bool:
        """Whether every encoder that loads can do it."""
        return not self.needs_tokens and (self.how.depths, self.how.normalise, self.channels) == (1, "paper", 1)


def checked_weights(weights: Weights, uses: Iterable[Use], cache: Path | None) -> Weights:
    """The pinned weights with their pooling settled. With `cache`, each question is asked once."""
    if source_of(weights).must_be_asked(weights):
        found = _remembered(cache, weights, "survey", lambda: _survey(weights))
        if found["note"]:
            say(f"{weights.name}: {found['note']}")
        if found["has_own_pooling"] and not weights.pooling:
            weights = weights.model_copy(update={"pooling": "own"})
    for use in dict.fromkeys(use for use in uses if not use.is_plain):
        _remembered(cache, weights, use, partial(_rehearse, weights, use))
    return weights


def _remembered(cache: Path | None, weights: Weights, question: object, ask: Callable[[], Json]) -> Json:
    if cache is None:
        return ask()
    record = cache / "weights" / f"{key_of(REVISIONS['encode'], identity_of(weights), weights.pooling, question)}.json"
    if not (known := read_json_if_there(record)):
        write_shared_json(record, known := ask())
    return known


def _survey(weights: Weights) -> Json:
    import torch

    from uwfmil.encoders.encoder import Encoder

    encoder = Encoder(weights, torch.device("cpu"), "fp32", "paper")
    if encoder.pooling == "cls" and not encoder.network.has_cls:
        raise no_cls(weights.name)
    size = encoder.network.size
    resized = f"runs only at {size} px, so tiles are resized to that (see tiles.size)." if size != TILE else ""
    return {"note": f"{encoder.network.note} {resized}".strip(), "has_own_pooling": encoder.has_own_pooling()}


def _rehearse(weights: Weights, use: Use) -> Json:
    import torch

    from uwfmil.encoders.encoder import Encoder

    encoder = Encoder(weights, torch.device("cpu"), "fp32", use.how.normalise, use.blocks, use.how.depths)
    if use.channels > encoder.network.channels:
        raise InputError(f"{weights.name} takes one channel, and cannot use colour; {LIMIT}.")
    if use.how.pooling == "cls" and not encoder.network.has_cls:
        raise no_cls(weights.name) if encoder.network.blocks else not_a_vit(weights.name)
    encoder(torch.zeros(1, use.channels, TILE, TILE, dtype=torch.uint8))
    return {"works": True}
