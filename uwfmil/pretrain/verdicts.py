"""What is concluded from a run's figures, and how it is said. The command line uses this, so it imports no torch."""

import math

from uwfmil.core.errors import WorkError
from uwfmil.core.files import Json
from uwfmil.core.messages import counted, interval_text, metric_title

COLLAPSED_SHARE, LEAST_RANK = 0.25, 1.01


def has_collapsed(rank: float, healthy: float, start: float) -> bool:
    """One is the rank of an encoder that gives every tile the same features."""
    return rank - 1 < COLLAPSED_SHARE * (healthy - 1) or rank < LEAST_RANK <= start


def collapse_error(line: Json, start: float, best_epoch: int, has_start: bool) -> WorkError:
    rate = "a lower learning_rate or encoder_rate" if has_start else "a lower learning_rate"
    kept = f"that of epoch {best_epoch}" if best_epoch else "the start"
    return WorkError(
        f"The encoder collapsed in epoch {line['epoch']}: its effective rank fell from {start:.1f} to "
        f"{line['effective_rank']:.1f}. The best encoder, {kept}, is kept. Start again in another --out with {rate}, "
        "more warmup_epochs or a larger batch."
    )


def describe_epoch(line: Json) -> str:
    forms = {
        "train_loss": "training loss {:.5f}",
        "val_loss": "validation loss {:.5f}",
        "probe": "probe {:.3f}",
        "effective_rank": "effective rank {:.1f}",
    }
    return ", ".join(form.format(line[name]) for name, form in forms.items() if line.get(name) is not None)


def describe_run(summary: Json) -> str:
    text = f"Best of {counted(summary['epochs'], 'epoch')}: epoch {summary['best_epoch']}"
    if summary.get("chosen_by") == "nothing":
        text = f"The last of {counted(summary['epochs'], 'epoch')} is kept"
    if summary["val_loss"] is not None:
        baseline = summary.get("val_loss_of_mean")
        aside = "" if baseline is None else f" (predicting the mean: {baseline:.5f})"
        test = "undefined" if summary["test_loss"] is None else f"{summary['test_loss']:.5f}"
        text += f", with validation loss {summary['val_loss']:.5f}{aside} and test loss {test}"
        if baseline is not None and summary["val_loss"] >= baseline:
            text += ". It reconstructs no better than predicting the mean"
    return f"{text}.\n{_describe_probe(summary)}"


def _describe_probe(summary: Json) -> str:
    if not (probe := summary.get("probe")):
        return "A loss does not show whether an encoder is better than its start; --probe DATA does, after each epoch."
    text = (
        f"Probe {metric_title(probe['metric'])} on {counted(probe['images'], 'image')}: "
        f"{probe['start']:.3f} at the start, {probe['end']:.3f} at the end"
    )
    if not summary["best_epoch"]:
        return f"{text}. This run is no better than its start, so the start is what was exported."
    text += f", and {probe['best']:.3f} at its best, a gain of {probe['best'] - probe['start']:.3f}"
    low, high = (math.nan if value is None else value for value in probe["interval"])
    text += "" if math.isnan(low) else f" (95% interval {interval_text(low, high)})"
    if low > 0:
        return f"{text}. The best epoch was chosen on these images, so confirm the gain on others."
    return f"{text}. That is within the probe's noise, so the run has not been shown to beat its start."
