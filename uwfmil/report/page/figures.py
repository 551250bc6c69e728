"""Draws a page's figures, and writes each as files. One is rendered while the next is drawn."""

import base64
import pickle
import subprocess
import sys
import warnings
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import matplotlib

from uwfmil.core.errors import InputError, WorkError
from uwfmil.core.files import write_bytes
from uwfmil.core.messages import say
from uwfmil.report.drawing.style import STYLE
from uwfmil.report.page import renderer
from uwfmil.report.sections.items import Illustration
from uwfmil.report.tables.text_table import TextTable

CSS_PIXELS_AN_INCH = 96


class DrawnFigure(NamedTuple):
    """An illustration as the page holds it: a PNG, or the reason why there is none."""

    title: str
    caption: str
    png: str = ""  # in base64
    width: int = 0
    fault: str = ""


Shown = TextTable | DrawnFigure
Started = Shown | Future[DrawnFigure]


class FigureWriter:
    """Get one from `writing_figures`."""

    def __init__(self, folder: Path, process: subprocess.Popen[bytes], thread: ThreadPoolExecutor) -> None:
        self.folder = folder
        self.process = process
        self.thread = thread

    def start(self, illustration: Illustration, stem: str) -> Started:
        """Draws it now, and leaves it to be rendered."""
        try:
            figure = illustration.draw()
            pickled = pickle.dumps(figure)
        except Exception as error:  # one figure must not cost the report
            return _not_drawn(illustration, error)
        width = round(CSS_PIXELS_AN_INCH * figure.get_figwidth())
        return self.thread.submit(self._write, illustration, stem, pickled, width)

    def _write(self, illustration: Illustration, stem: str, pickled: bytes, width: int) -> DrawnFigure:
        files = self._render(pickled)
        if isinstance(files, Exception):
            return _not_drawn(illustration, files)
        for suffix, content in files.items():
            write_bytes(self.folder / f"{stem}.{suffix}", content)
        return DrawnFigure(illustration.title, illustration.caption, base64.b64encode(files["png"]).decode(), width)

    def _render(self, pickled: bytes) -> renderer.Files | Exception:
        assert self.process.stdin and self.process.stdout
        try:
            self.process.stdin.write(pickled)
            self.process.stdin.flush()
            return pickle.load(self.process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            raise WorkError("The process that renders the figures was ended; run the command again.") from None


@contextmanager
def writing_figures(folder: Path) -> Iterator[FigureWriter]:
    """Call `finished` inside the block: what is still to be rendered at its end is dropped."""
    command = [sys.executable, "-m", renderer.__name__]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    thread = ThreadPoolExecutor(1)
    try:
        with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore"):
            yield FigureWriter(folder, process, thread)
    finally:
        process.kill()
        thread.shutdown(cancel_futures=True)
        with suppress(BrokenPipeError):
            process.communicate()


def finished(items: list[Started]) -> list[Shown]:
    """Waits for those that are being rendered."""
    return [item.result() if isinstance(item, Future) else item for item in items]


def _not_drawn(illustration: Illustration, error: Exception) -> DrawnFigure:
    fault = _fault(error)
    say(f"{illustration.title} was not drawn. {fault}")
    return DrawnFigure(illustration.title, illustration.caption, fault=fault)


def _fault(error: Exception) -> str:
    if isinstance(error, InputError | WorkError):
        return str(error)
    if isinstance(error, OSError):  # its own message would quote the file's name, which can identify a patient
        return f"A file that it needs could not be read ({error.strerror})."
    return f"Drawing it raised {type(error).__name__}: {str(error)[:200]}"
