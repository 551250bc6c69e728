"""The commands that take models and features out of a sweep."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from uwfmil.cli.options import ChoiceFlags, Device, LabelFlags, Out, set_option
from uwfmil.cli.printing import text_table
from uwfmil.core.errors import InputError
from uwfmil.core.messages import counted, interval_text, metric_title, say
from uwfmil.core.spreadsheet import write_csv

if TYPE_CHECKING:
    from uwfmil.commands.predict import PredictionTable


def predict(
    model: Annotated[Path, Argument(metavar="MODEL", help="A model's file, or a sweep's folder for an ensemble.")],
    images: Annotated[list[Path], Argument(metavar="IMAGES...", help="A folder, a table, or image files.")],
    out: Annotated[Path, Option(metavar="FILE.csv", help="The table to write.")],
    choice: ChoiceFlags,
    flags: LabelFlags,
    heatmaps: Annotated[Path | None, Option(metavar="DIR", help="Also draw each image's attention.")] = None,
    weights: Annotated[str | None, Option(metavar="PATH", help="A copy on disk of the encoder's weights.")] = None,
    changes: Annotated[list[str] | None, set_option("images.bit_depth=12")] = None,
    device: Device = "auto",
) -> int:
    """Grade new images with a trained model.

    uwfmil predict runs/sweep new-images --out graded.csv
    """
    from uwfmil.cohort.settings import Dataset
    from uwfmil.commands.choose import open_models
    from uwfmil.commands.predict import decoding_changed, list_inputs, predict_listed
    from uwfmil.core.config import parse_assignments, validated
    from uwfmil.imaging.reasons import by_reason

    spec = validated(Dataset, flags.settings(""), "Settings")
    if out.is_dir() or out.suffix.lower() != ".csv":
        raise InputError(f"{out} is not a CSV file's name; give --out one like predictions.csv.")
    if out.exists() and any(source.exists() and out.samefile(source) for source in images):
        raise InputError(f"{out} is the table of images itself; give --out another name.")
    ensemble = open_models(model, vars(choice), device, weights)
    decoding = decoding_changed(ensemble.card.method.images, parse_assignments(changes or ()))
    table = predict_listed(ensemble, list_inputs(images, spec, ensemble.card.columns), spec, decoding, heatmaps)
    write_csv(out, table.columns, table.rows)
    graded, models = counted(table.count("predicted"), "image"), counted(len(ensemble.members), "model")
    say(f"Wrote {out}: {graded} graded by {models} on {ensemble.card.encoder.name}.")
    if table.scores:
        _show_scores(table, out.with_name(f"{out.stem}-scores.csv"))
    if seen := table.count("seen_in_training"):
        say(f"Warning: the model was trained on {seen:,} of these images (see seen_in_training): no fair test of it.")
    if table.rejected:
        failed, reasons = counted(len(table.rejected), "image"), by_reason(map(str, table.rejected))
        say(f"uwfmil: {failed} could not be graded ({reasons}); see the rejected column.")
    return int(any(reason.is_fault for reason in table.rejected) or not table.count("predicted"))


def _show_scores(table: "PredictionTable", path: Path) -> None:
    rows = [{"metric": name, **estimate._asdict(), "images": table.scored} for name, estimate in table.scores.items()]
    write_csv(path, ("metric", "value", "low", "high", "images"), rows)
    texts = [
        [metric_title(name), "undefined" if math.isnan(value) else f"{value:.3f}", interval_text(low, high)]
        for name, (value, low, high, _) in table.scores.items()
    ]
    print(text_table([f"On {counted(table.scored, 'labelled image')}", "Score", "95% interval"], texts))


def export(
    folder: Annotated[Path, Argument(metavar="DIR", help="A sweep's folder.")],
    out: Out,
    choice: ChoiceFlags,
    format: Annotated[Literal["h5", "pt"], Option(help="h5 is what torchmil reads.")] = "h5",
    device: Device = "auto",
) -> None:
    """Write tile features for other MIL tools.

    uwfmil export runs/sweep --format h5 --out features
    """
    from uwfmil.commands.export import export_features

    count = export_features(folder, out, format, vars(choice), device)
    say(f"Wrote {counted(count, 'file')} under {out}; bags.csv gives each one's image and label.")
