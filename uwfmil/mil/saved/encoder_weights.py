"""Finds the weights of an encoder that a model's file does not hold."""

from pathlib import Path

from uwfmil.core.errors import InputError
from uwfmil.encoders.pinning import pin
from uwfmil.encoders.sources.registry import source_of
from uwfmil.encoders.weights import Weights
from uwfmil.mil.saved.model_file import ModelCard


def fetched_weights(card: ModelCard, given: str | None) -> Weights:
    """From the path that was `given`, or else fetched. They must be those that the model was trained with."""
    if not given and source_of(card.encoder).run_folder(card.encoder):
        given = _pretrained_encoder_path(card.encoder)
    weights = pin(card.encoder.model_copy(update={"path": given or ""}))
    if weights.sha256 != card.encoder.sha256:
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
