"""predict and export."""

import math
from argparse import Namespace
from pathlib import Path

from uwfmil.cli.options import dataset_flags
from uwfmil.cli.printing import table
from uwfmil.cohort.audit import by_reason
from uwfmil.core.config import nested, parse_assignments, validated
from uwfmil.core.errors import InputError
from uwfmil.core.machine import resolve_device
from uwfmil.core.messages import counted, metric_title, say
from uwfmil.core.settings import Dataset, Decoding, Images
from uwfmil.core.spreadsheet import write_csv
from uwfmil.mil.ensemble import Ensemble
from uwfmil.study import predict as predicting
from uwfmil.study.choose import Choice, local_weights, model_files
from uwfmil.study.export import export as export_features


def _choice(options: Namespace) -> Choice:
    return {name: getattr(options, name) for name in ("dataset", "encoder", "variant")}


def _images(trained: Images, assignments: list[str]) -> Images:
    changes = parse_assignments(assignments)
    allowed = [f"images.{name}" for name in Decoding.model_fields]
    if wrong := [key for key in changes if key not in allowed]:
        raise InputError(f"{wrong[0]} was fixed when the model was trained; predict can set only {', '.join(allowed)}.")
    return validated(Images, trained.model_dump() | nested(changes).get("images", {}), "Settings")


def _require_safe_output(out: Path, inputs: list[Path]) -> None:
    if out.is_dir() or out.suffix.lower() != ".csv":
        raise InputError(f"{out} is not a CSV file's name; give --out one like predictions.csv.")
    if out.exists() and any(out.samefile(source) for source in inputs):
        raise InputError(f"{out} is the table of images itself; give --out another name.")


def predict(options: Namespace) -> int:
    spec = validated(Dataset, {**dataset_flags(options), "source": ""}, "Settings")
    files, listing = (model_files(options.model, _choice(options)), predicting.list_inputs(options.images, spec))
    _require_safe_output(options.out, options.images)
    ensemble = Ensemble(files, resolve_device(options.device), options.weights or local_weights(files[0]))
    result = predicting.predict(
        ensemble, listing, spec, _images(ensemble.card.method.images, options.set), options.heatmaps
    )
    write_csv(options.out, result.columns, result.rows)
    say(
        f"Wrote {options.out}: {counted(result.count('predicted'), 'image')} graded by "
        f"{counted(len(files), 'model')} on {ensemble.card.encoder.name}."
    )
    if result.scores:
        _show_scores(result, options.out.with_name(f"{options.out.stem}-scores.csv"))
    if seen := result.count("seen_in_training"):
        say(
            f"Warning: the model was trained on {seen:,} of these images (see seen_in_training), so they are no "
            "fair test of it."
        )
    if reasons := [row["rejected"] for row in result.rows if row.get("rejected")]:
        say(
            f"uwfmil: {counted(len(reasons), 'image')} could not be graded ({by_reason(reasons)}); "
            "see the rejected column."
        )
    return int(any(not reason.startswith("set aside") for reason in reasons) or not result.count("predicted"))


def _show_scores(result: predicting.Predicted, path: Path) -> None:
    rows = [{"metric": name, **estimate._asdict(), "images": result.scored} for name, estimate in result.scores.items()]
    write_csv(path, ("metric", "value", "low", "high", "images"), rows)
    texts = [
        [
            metric_title(name),
            "undefined" if math.isnan(value) else f"{value:.3f}",
            "" if math.isnan(low) else f"{low:.3f} to {high:.3f}",
        ]
        for name, (value, low, high, _) in result.scores.items()
    ]
    print(table([f"On {counted(result.scored, 'labelled image')}", "Score", "95% interval"], texts))


def export(options: Namespace) -> None:
    count = export_features(options.folder, options.out, options.format, _choice(options), options.device)
    say(f"Wrote {counted(count, 'file')} under {options.out}; bags.csv gives each one's image and label.")
