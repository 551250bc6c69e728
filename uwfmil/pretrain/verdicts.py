"""What is concluded from a run's figures, and the words for it. The command line uses this, so it imports no torch."""

from uwfmil.core.errors import WorkError
from uwfmil.core.files import Json
from uwfmil.core.messages import counted, interval_text, metric_title

# An encoder that gives every tile the same features has an effective rank of 1.
COLLAPSED_SHARE = 0.25  # of the way from 1 up to a healthy effective rank
MIN_EFFECTIVE_RANK = 1.01

EPOCH_PHRASES = {
    "train_loss": "training loss {:.5f}",
    "val_loss": "validation loss {:.5f}",
    "probe": "probe {:.3f}",
    "pooling": "{} pooling",
    "effective_rank": "effective rank {:.1f}",
}


def has_collapsed(now: float, healthy: float, at_start: float) -> bool:
    """From three effective ranks."""
    fell_far = now - 1 < COLLAPSED_SHARE * (healthy - 1)
    fell_to_one = now < MIN_EFFECTIVE_RANK <= at_start
    return fell_far or fell_to_one


def collapse_error(line: Json, start_rank: float, best_epoch: int, has_start: bool) -> WorkError:
    rates = "learning_rate or encoder_rate" if has_start else "learning_rate"
    kept = f"that of epoch {best_epoch}" if best_epoch else "the start"
    return WorkError(
        f"The encoder collapsed in epoch {line['epoch']}: its effective rank fell from {start_rank:.1f} to "
        f"{line['effective_rank']:.1f}. The best encoder, {kept}, is kept. Start again in another --out with a lower "
        f"{rates}, more warmup_epochs or a larger batch."
    )


def describe_epoch(line: Json) -> str:
    """From a line of metrics.jsonl."""
    return ", ".join(phrase.format(line[name]) for name, phrase in EPOCH_PHRASES.items() if line.get(name) is not None)


def describe_run(summary: Json) -> str:
    epochs = counted(summary["epochs"], "epoch")
    choice = f"Best of {epochs}: epoch {summary['best_epoch']}"
    if summary.get("chosen_by") == "nothing":
        choice = f"The last of {epochs} is kept"
    return f"{choice}{_describe_losses(summary)}.\n{_describe_probe(summary)}{_describe_pooling(summary)}"


def _describe_pooling(summary: Json) -> str:
    pooling = (summary.get("probe") or {}).get("pooling")
    return f" It is exported with {pooling} pooling, which the probe scored best." if pooling else ""


def _describe_losses(summary: Json) -> str:
    if summary["val_loss"] is None:
        return ""
    baseline = summary.get("val_loss_of_mean")
    text = f", with validation loss {summary['val_loss']:.5f}"
    if baseline is not None:
        text += f" (predicting the mean: {baseline:.5f})"
    test_loss = "undefined" if summary["test_loss"] is None else f"{summary['test_loss']:.5f}"
    text += f" and test loss {test_loss}"
    if baseline is not None and summary["val_loss"] >= baseline:
        text += ". It reconstructs no better than predicting the mean"
    return text


def _describe_probe(summary: Json) -> str:
    probe = summary.get("probe")
    if not probe:
        return "A loss does not show whether an encoder is better than its start; --probe DATA does, after each epoch."
    text = (
        f"Probe {metric_title(probe['metric'])} on {counted(probe['images'], 'image')}: "
        f"{probe['start']:.3f} at the start, {probe['end']:.3f} at the end"
    )
    if not summary["best_epoch"]:
        return f"{text}. This run is no better than its start, so the start is what was exported."

    text += f", and {probe['best']:.3f} at its best, a gain of {probe['best'] - probe['start']:.3f}"
    low, high = probe["interval"]
    if low is not None:
        text += f" (95% interval {interval_text(low, high)})"
    if low is not None and low > 0:
        return f"{text}. The best epoch was chosen on these images, so confirm the gain on others."
    return f"{text}. That is within the probe's noise, so the run has not been shown to beat its start."
