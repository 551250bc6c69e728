"""Tries an encoder, before anything is queued, at all that a study wants of it."""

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
from uwfmil.encoders.sources.base import CHANGE_THE_SETTING, no_cls, not_a_vit
from uwfmil.encoders.sources.registry import identity_of, source_of
from uwfmil.encoders.weights import TILE, Weights


class Use(NamedTuple):
    """One way in which a study runs an encoder."""

    encoding: Encoding = Encoding()
    blocks: int = 0  # that are fine-tuned
    channels: int = 1

    @property
    def needs_tokens(self) -> bool:
        return self.blocks > 0 or self.encoding.pooling == "cls"

    @property
    def suits_any_encoder(self) -> bool:
        if self.needs_tokens:
            return False
        return self.encoding.depths == 1 and self.encoding.normalise == "paper" and self.channels == 1


def checked_weights(weights: Weights, uses: Iterable[Use], cache: Path | None) -> Weights:
    """Refuses a use that the pinned weights cannot serve, and returns them with their pooling settled.

    Each check loads the encoder, so with `cache` its answer is kept.
    """
    if source_of(weights).needs_loading_to_check(weights):
        survey = _cached(cache, weights, "survey", partial(_survey, weights))
        if survey["note"]:
            say(f"{weights.name}: {survey['note']}")
        if survey["has_own_pooling"] and not weights.pooling:
            weights = weights.model_copy(update={"pooling": "own"})

    distinct_uses = list(dict.fromkeys(uses))
    for use in distinct_uses:
        if not use.suits_any_encoder:
            _cached(cache, weights, use, partial(_try_use, weights, use))
    if weights.normalisation and {use.encoding.normalise for use in distinct_uses} == {"paper"}:
        say(f'{weights.name} gets the paper\'s normalisation; encode.normalise = "encoder" uses its own mean and std.')
    return weights


def _cached(cache: Path | None, weights: Weights, question: object, check: Callable[[], Json]) -> Json:
    if cache is None:
        return check()
    key = key_of(REVISIONS["encode"], identity_of(weights), weights.pooling, question)
    record = cache / "weights" / f"{key}.json"
    answer = read_json_if_there(record)
    if not answer:
        answer = check()
        write_shared_json(record, answer)
    return answer


def _survey(weights: Weights) -> Json:
    """Whether it loads, how it pools, and what the user should know of how it was read."""
    import torch

    from uwfmil.encoders.encoder import Encoder

    encoder = Encoder(weights, torch.device("cpu"), "fp32", "paper")
    network = encoder.network
    if encoder.pooling == "cls" and not network.has_cls:
        raise no_cls(weights.name)
    note = network.note
    if network.size != TILE:
        note += f" runs only at {network.size} px, so tiles are resized to that (see tiles.size)."
    return {"note": note.strip(), "has_own_pooling": encoder.has_own_pooling()}


def _try_use(weights: Weights, use: Use) -> Json:
    import torch

    from uwfmil.encoders.encoder import Encoder

    encoder = Encoder(weights, torch.device("cpu"), "fp32", use.encoding.normalise, use.blocks, use.encoding.depths)
    network = encoder.network
    if use.channels > network.channels:
        raise InputError(f"{weights.name} takes one channel, and cannot use colour; {CHANGE_THE_SETTING}.")
    if use.encoding.pooling == "cls" and not network.has_cls:
        raise no_cls(weights.name) if network.blocks else not_a_vit(weights.name)
    encoder(torch.zeros(1, use.channels, TILE, TILE, dtype=torch.uint8))
    return {"works": True}
