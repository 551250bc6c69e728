"""Fetches weights and pins them by hash, so that compute nodes need no network and a study never drifts."""

import os
from pathlib import Path

from uwfmil.core.errors import InputError, WorkError
from uwfmil.core.files import read_json_if_there, write_shared_json
from uwfmil.core.keys import hash_file, key_of, stamp_of
from uwfmil.encoders.checkpoints.sniff import require_weights
from uwfmil.encoders.sources.registry import source_of
from uwfmil.encoders.weights import Weights


def pin(wanted: Weights, cache: Path | None = None) -> Weights:
    """The weights with their path and hash. With `cache`, later calls neither download nor hash them again."""
    if wanted.joined:
        return wanted.with_members([pin(member, cache) for member in wanted.joined])
    if cache is None:
        return _pin(wanted, wanted)
    record = cache / "weights" / f"{key_of(wanted)}.json"
    recorded = read_json_if_there(record).get("weights")
    pinned = _pin(wanted, Weights(**recorded) if recorded else wanted)
    if pinned.model_dump() != recorded:
        write_shared_json(record, {"weights": pinned.model_dump()})
    return pinned


def _pin(wanted: Weights, known: Weights) -> Weights:
    if os.access(known.path, os.R_OK):  # a record can be another user's, of a copy that only they can read
        return _with_hash(known)
    if wanted.path:
        raise InputError(f"There are no weights for {wanted.name} at {wanted.path}; check the path.")
    same_revision = wanted.model_copy(update={"revision": known.revision})
    return _with_hash(_download(same_revision))


def verified(weights: Weights) -> Weights:
    """The weights as they are now, which must be as they were pinned. Those of a run in training have no pin."""
    if not Path(weights.path).exists():
        raise WorkError(f"The weights of {weights.name} are not at {weights.path}; run the command again.")
    now = _with_hash(weights)
    if weights.sha256 and now.sha256 != weights.sha256:
        raise WorkError(f"The weights of {weights.name} changed after this task was planned; run the command again.")
    return now


def _with_hash(weights: Weights) -> Weights:
    """The files are read only if their stamps have changed."""
    files = source_of(weights).files(weights)
    stamp = ",".join(stamp_of(file) for file in files)
    if stamp == weights.stamp and weights.checksum:
        return weights

    tensor_files = [file for file in files if file.suffix != ".json"]
    for file in tensor_files:
        require_weights(file)
    hashes = {file: hash_file(file) for file in files}
    sha256 = hashes[files[0]] if len(files) == 1 else key_of(list(hashes.values()))
    checksum = ", ".join(hashes[file] for file in tensor_files)
    return weights.model_copy(update={"stamp": stamp, "sha256": sha256, "checksum": checksum})


def _download(weights: Weights) -> Weights:
    source = source_of(weights)
    try:
        return source.fetch(weights)
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        explanation = _explain_failure(error, source.hub_repository(weights))
        raise InputError(f"The weights of {weights.name} could not be fetched: {explanation}.") from None


def _explain_failure(error: BaseException, repository: str) -> str:
    """The cause of a failed download, and the way out."""
    from huggingface_hub import errors

    causes = [cause for cause in (error, error.__cause__) if cause]
    responses = [getattr(cause, "response", None) for cause in causes]
    statuses = {getattr(response, "status_code", None) for response in responses}
    or_use_a_copy = "or name a copy on disk with --weights ENCODER=PATH"
    at_its_page = f" at https://huggingface.co/{repository}" if repository else ""

    if 403 in statuses or any(isinstance(cause, errors.GatedRepoError) for cause in causes):
        return f"access is refused; accept the model's licence{at_its_page} and run `hf auth login`, {or_use_a_copy}"
    if statuses & {401, 404} or isinstance(error, errors.HFValidationError):
        return f"there is no such model, or it is private; check the name, run `hf auth login`, {or_use_a_copy}"
    if isinstance(error, OSError) and error.errno and error.errno > 0 and error.filename:
        return f"{error.strerror} at {error.filename}; point HF_HOME or TORCH_HOME at a folder with room"

    text = (
        f"the server cannot be reached; run this where there is a network, with HF_HUB_OFFLINE unset, {or_use_a_copy}"
    )
    if repository:
        text += f"; if it is gated, also ask for access{at_its_page} and run `hf auth login`"
    return text
