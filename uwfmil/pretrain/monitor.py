"""What people see of a run: its bar, its lines, metrics.jsonl, pictures and trackers. Only rank 0 speaks."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

from uwfmil.core import messages
from uwfmil.core.files import Json, write_text
from uwfmil.core.messages import counted, say
from uwfmil.pretrain.checkpoint import Progress
from uwfmil.pretrain.crops import Batch, Crops
from uwfmil.pretrain.mae import MaskedAutoencoder
from uwfmil.pretrain.pictures import draw_losses, draw_reconstructions
from uwfmil.pretrain.ranks import Ranks
from uwfmil.pretrain.schedule import Schedule
from uwfmil.pretrain.settings import Pretraining

PICTURE_SECONDS = 60  # drawing holds up every rank, so short epochs share one drawing


class Monitor:
    def __init__(self, folder: Path, ranks: Ranks, how: Pretraining, schedule: Schedule) -> None:
        self.folder, self.ranks, self.how, self.schedule = folder, ranks, how, schedule
        self.speaks = ranks.rank == 0
        self.steps, self.seconds, self.waited, self.drawn_at = 0, 0.0, 0.0, time.monotonic()
        if how.tracker:
            ranks.accelerator.init_trackers("uwfmil", {k: v for k, v in how.science().items() if v is not None})
        self._say(
            f"Pretraining on {counted(ranks.count, 'rank')} ({ranks.device.type}, {ranks.precision}): "
            f"{schedule.images:,} images, {counted(schedule.steps, 'step')} of {schedule.batch:,} crops an epoch, "
            f"with {counted(schedule.remainder, 'image')} left over each time."
        )

    def _say(self, text: str) -> None:
        if self.speaks:
            say(text)

    def resumed(self, progress: Progress) -> None:
        self._say(f"Resuming in epoch {progress.epoch + 1}, after step {progress.step}.")
        if (progress.ranks, progress.precision) != (self.ranks.count, self.ranks.precision):
            self._say(
                f"It was on {counted(progress.ranks, 'rank')} in {progress.precision}, and is now on "
                f"{self.ranks.count} in "
                f"{self.ranks.precision}. The batches and the schedule stay the same; rounding will differ."
            )

    @contextmanager
    def epoch(self, progress: Progress) -> Iterator[Callable[[Iterator[Batch]], Iterator[Batch]]]:
        """Yields a wrapper for the loader, which times it."""
        title = f"Epoch {progress.epoch + 1}/{self.how.epochs}"
        bar = messages.progress(title, self.schedule.steps, progress.step, shown=self.speaks)
        self.steps, self.seconds, self.waited = 0, 0.0, 0.0

        def timed(batches: Iterator[Batch]) -> Iterator[Batch]:
            start = asked = time.monotonic()
            for batch in batches:
                self.waited += time.monotonic() - asked
                yield batch
                asked = time.monotonic()
                self.steps, self.seconds = self.steps + 1, asked - start
                show(progress.step, self._detail(progress))

        with bar as show:
            yield timed

    def speed(self) -> Json:
        if not self.steps:
            return {}
        images = self.steps * self.schedule.batch / self.how.crops
        return {"images_per_second": images / self.seconds, "data_wait": self.waited / self.seconds}

    def _detail(self, progress: Progress) -> str:
        speed, steps_left = (self.speed(), (self.how.epochs - progress.epoch) * self.schedule.steps - progress.step)
        left = timedelta(seconds=round(steps_left * self.seconds / self.steps))
        return (
            f"{speed['images_per_second']:,.0f} images/s, {speed['data_wait']:.0%} waiting for data, up to {left} left"
        )

    def ended(self, progress: Progress, mae: MaskedAutoencoder, data: Crops, shown: int) -> None:
        if not self.speaks:
            return
        line, star = progress.history[-1], " (best)" if progress.best_epoch == progress.epoch else ""
        losses = f"training loss {line['train_loss']:.5f}, validation loss {line['val_loss']:.5f}"
        say(f"Epoch {progress.epoch}: {losses}{star}")
        self.ranks.accelerator.log(line, step=progress.epoch)
        self._write_metrics(progress)
        if time.monotonic() - self.drawn_at > PICTURE_SECONDS:
            self.finished(progress, mae, data, shown)

    def _write_metrics(self, progress: Progress) -> None:
        # Written whole from the checkpoint's history, so a resumed run neither repeats nor loses a line.
        write_text(self.folder / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in progress.history))

    def finished(self, progress: Progress, mae: MaskedAutoencoder, data: Crops, shown: int) -> None:
        self._write_metrics(progress)
        draw_losses(progress.history, self.folder / "loss.png")
        draw_reconstructions(mae, data, shown, self.folder / "reconstructions.png")
        self.drawn_at = time.monotonic()
