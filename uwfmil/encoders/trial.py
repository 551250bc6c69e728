"""Tries an encoder, before anything is queued, at all that a study wants of it."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from uwfmil.core.errors import InputError, first_line
from uwfmil.core.files import Json, read_json_if_there, write_shared_json
from uwfmil.core.keys import key_of
from uwfmil.core.messages import say
from uwfmil.core.version import REVISIONS
from uwfmil.encoders.settings import Use
from uwfmil.encoders.sources.base import CHANGE_THE_SETTING, no_cls, not_a_vit
from uwfmil.encoders.sources.registry import identity_of, source_of
from uwfmil.encoders.weights import TILE, Weights


def checked_weights(weights: Weights, uses: Iterable[Use], cache: Path | None) -> Weights:
    """Refuses a use that the pinned weights cannot serve, and returns them with their pooling settled.

    Each check loads the encoder, so with `cache` its answer is kept.
    """
    needs_survey = source_of(weights).needs_loading_to_check(weights)
    if needs_survey:
        survey = _cached(cache, weights, "survey", partial(_survey, weights))
        if survey["note"]:
            say(f"{weights.name}: {survey['note']}")
        if survey["has_own_pooling"] and not weights.pooling:
            weights = weights.model_copy(update={"pooling": "own"})

    distinct_uses = list(dict.fromkeys(uses))
    is_well_known = not needs_survey and not weights.normalisation
    for use in distinct_uses:
        if use.needs_a_trial(is_well_known):
            size = _cached(cache, weights, use, partial(_try_use, weights, use)).get("tuned_size", use.size)
            if size != use.size:
                say(f"{weights.name} cannot take {use.size} px, so it is tuned at {size} px.")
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

    from uwfmil.encoders.loading import load_encoder
    from uwfmil.encoders.whole import PixelEncoder

    encoder = load_encoder(weights, torch.device("cpu"), "fp32", use)
    network = encoder.untuned if isinstance(encoder, PixelEncoder) else encoder.network
    if use.channels > network.channels and not use.encoding.multiscale:  # which then shows it grey
        raise InputError(f"{weights.name} takes one channel, and cannot use colour; {CHANGE_THE_SETTING}.")
    if use.encoding.pooling == "cls" and not network.has_cls:
        raise no_cls(weights.name) if network.blocks else not_a_vit(weights.name)
    encoder(torch.zeros(1, use.channels, TILE, TILE, dtype=torch.uint8))
    if not isinstance(encoder, PixelEncoder):
        return {"works": True}
    try:
        network.run(network.module, torch.zeros(1, network.channels, network.size, network.size))
    except (AssertionError, RuntimeError, ValueError) as error:
        raise InputError(
            f"{weights.name} does not run at {use.size} px ({first_line(error)}); "
            "set images.size, or tiles.size, to a multiple of 32."
        ) from None
    return {"works": True, "tuned_size": network.size}
