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
    """With `cache`, the first answer is kept, and later calls neither download nor hash."""
    record = cache / "weights" / f"{key_of(wanted)}.json" if cache else None
    known = read_json_if_there(record).get("weights") if record else None
    pinned = Weights(**known) if known else wanted
    if not os.access(pinned.path, os.R_OK):  # the record can be another user's, of a copy that only they can read
        if wanted.path:
            raise InputError(f"There are no weights for {wanted.name} at {wanted.path}; check the path.")
        pinned = _download(wanted.model_copy(update={"revision": pinned.revision}))
    pinned = with_hash(pinned)
    if record and pinned.model_dump() != known:
        write_shared_json(record, {"weights": pinned.model_dump()})
    return pinned


def with_hash(weights: Weights) -> Weights:
    files = source_of(weights).files(weights)
    stamp = ",".join(stamp_of(file) for file in files)
    if stamp == weights.stamp and weights.checksum:
        return weights
    tensors = [file for file in files if file.suffix != ".json"]
    for file in tensors:
        require_weights(file)
    hashes = [hash_file(file) for file in files]
    sha256 = hashes[0] if len(hashes) == 1 else key_of(hashes)
    return weights.model_copy(update={"stamp": stamp, "sha256": sha256, "checksum": ", ".join(hashes[: len(tensors)])})


def verified(weights: Weights) -> Weights:
    """The weights as they are now, which must be as they were pinned. Those of a run in training have no pin."""
    if not Path(weights.path).exists():
        raise WorkError(f"The weights of {weights.name} are not at {weights.path}; run the command again.")
    now = with_hash(weights)
    if weights.sha256 and now.sha256 != weights.sha256:
        raise WorkError(f"The weights of {weights.name} changed after this task was planned; run the command again.")
    return now


def _download(weights: Weights) -> Weights:
    try:
        return source_of(weights).fetch(weights)
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        page = source_of(weights).page(weights)
        raise InputError(f"The weights of {weights.name} could not be fetched: {remedy(error, page)}.") from None


def remedy(error: BaseException, page: str) -> str:
    from huggingface_hub import errors

    local = "or name a copy on disk with --weights ENCODER=PATH"
    where = f" at https://huggingface.co/{page}" if page else ""
    causes = [cause for cause in (error, error.__cause__) if cause]
    statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes}
    if any(isinstance(cause, errors.GatedRepoError) for cause in causes) or 403 in statuses:
        return f"access is refused; accept the model's licence{where} and run `hf auth login`, {local}"
    if statuses & {401, 404} or isinstance(error, errors.HFValidationError):
        return f"there is no such model, or it is private; check the name, run `hf auth login`, {local}"
    if isinstance(error, OSError) and error.errno and error.errno > 0 and error.filename:
        return f"{error.strerror} at {error.filename}; point HF_HOME or TORCH_HOME at a folder with room"
    gated = f"; if it is gated, also ask for access{where} and run `hf auth login`" if page else ""
    return f"the server cannot be reached; run this where there is a network, with HF_HUB_OFFLINE unset, {local}{gated}"
