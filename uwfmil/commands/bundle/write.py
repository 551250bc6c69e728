"""Makes the ONNX file, checks it, and only then gives it its name."""

from pathlib import Path

from uwfmil.core.errors import InputError, require_extra
from uwfmil.core.keys import hash_file, key_of
from uwfmil.core.messages import say
from uwfmil.core.ownership import OwnFiles
from uwfmil.mil.saved.ensemble import Ensemble

MAX_BYTES = 2_000_000_000  # of weights. One ONNX file holds 2 GiB


def is_onnx_name(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def write_onnx(ensemble: Ensemble, out: Path) -> float:
    """Returns the largest difference from `predict` on the images of the check."""
    if not is_onnx_name(out):
        raise InputError(f"{out} is not an ONNX file's name; give one like model.onnx.")
    for module in ("onnx", "onnxscript", "onnxruntime"):
        require_extra(module, "onnx", "An ONNX file")
    from onnxscript import ir

    from uwfmil.commands.bundle.check import largest_difference, predicted_cases
    from uwfmil.commands.bundle.graph import build_model, require_expressible
    from uwfmil.commands.bundle.metadata import metadata_of, usage_notes

    # All that can be refused is checked before the encoder is loaded.
    require_expressible(ensemble.card)
    if ensemble.card.method.tunes_encoder:  # each head then has its own weights for it
        _require_room(sum(path.stat().st_size for path in ensemble.paths))
    made_from = key_of([hash_file(path) for path in ensemble.paths])
    own = OwnFiles(out.parent)
    _require_free(out, own, made_from)

    exact = ensemble.in_fp32_on_cpu()
    cases = predicted_cases(exact)
    model = build_model(exact)
    model.metadata_props.update(metadata_of(ensemble, made_from))
    _require_room(sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value))

    with own.writing() as drafts:
        ir.save(model, drafts / out.name, format="protobuf")
        difference = largest_difference(drafts / out.name, cases)
    say(f"Wrote {out}. On {len(cases)} generated examples, it differs from predict by {difference:.1g} at most.")
    for note in usage_notes(ensemble):
        say(note)
    return difference


def _require_free(out: Path, own: OwnFiles, made_from: str) -> None:
    """Only an unchanged file of this same model is replaced. Another's could be all that is left of that model."""
    from onnxscript import ir

    from uwfmil.commands.bundle.metadata import MADE_FROM

    own.require_replaceable([out.name])
    if not out.exists() or not out.stat().st_size:
        return
    if ir.load(out, format="protobuf").metadata_props.get(MADE_FROM) != made_from:
        raise InputError(f"{out} is there already, and holds another model; move it, or give --out another name.")


def _require_room(size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"This model has {size / 1e9:.1f} GB of weights, and one ONNX file holds {MAX_BYTES / 1e9:g} GB; "
            "bundle one fold's model, use a smaller encoder, or use `uwfmil predict`."
        )
