"""Finds the weights of an encoder that a model's file does not hold."""

import os
from collections.abc import Collection
from pathlib import Path

from uwfmil.core.errors import InputError
from uwfmil.encoders.pinning import pin
from uwfmil.encoders.sources.registry import source_of
from uwfmil.encoders.weights import Weights
from uwfmil.mil.saved.model_file import ModelCard, by_array_name


def fetched_weights(card: ModelCard, given: str | None, stored: Collection[str]) -> dict[str, Weights]:
    """Each of the encoder's members that is not among the `stored` arrays, by the name that its array would have.

    For joined encoders, `given` has a path for each with a colon between, and any of them can be empty.
    """
    members = by_array_name(card.encoder)
    paths = [given or ""] * len(members)
    if given and card.encoder.joined:
        paths = given.split(os.pathsep)
    if len(paths) != len(members):
        example = os.pathsep.join(["PATH"] * len(members))
        raise InputError(f"This model joins {len(members)} encoders, {card.encoder.name}; give --weights {example}.")
    return {
        name: _fetched(member, path)
        for (name, member), path in zip(members.items(), paths, strict=True)
        if name not in stored
    }


def _fetched(wanted: Weights, given: str) -> Weights:
    """From the path that was `given`, or else fetched. They must be those that the model was trained with."""
    if not given and source_of(wanted).run_folder(wanted):
        given = _pretrained_encoder_path(wanted)
    weights = pin(wanted.model_copy(update={"path": given}))
    if weights.sha256 != wanted.sha256:
        raise InputError(
            f"These weights of {weights.name} are not those that the model was trained with; "
            "name the right copy with --weights."
        )
    return weights


def _pretrained_encoder_path(weights: Weights) -> str:
    """An encoder from `uwfmil pretrain` is named after its folder, which may still be here."""
    found = source_of(weights).recognise(weights.name, Path.cwd())
    if not found:
        raise InputError(
            f"This model was copied out of its sweep without its encoder, {weights.name}; make one file of the two "
            "with `uwfmil bundle` where its sweep is, or name the encoder's file with --weights."
        )
    return found.path
