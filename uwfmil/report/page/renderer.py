"""The program that turns figures into files. It reads pickled figures on standard input, and writes each one's files.

Rendering is half of a report's time, and holds Python's lock. So it has a process of its own, and the report goes on.
"""

import io
import pickle
import signal
import sys
import warnings

import matplotlib
from matplotlib.figure import Figure

from uwfmil.report.drawing.style import STYLE

Files = dict[str, bytes]  # by suffix


def rendered(figure: Figure) -> Files:
    files = {}
    for suffix in ("png", "pdf"):
        buffer = io.BytesIO()
        figure.savefig(buffer, format=suffix, dpi=150)
        figure.set_layout_engine(None)  # laying it out is slow, and once is enough
        files[suffix] = buffer.getvalue()
    return files


def main() -> None:
    """Each reply is a figure's `Files`, or else the error that it raised. It ends when its input does."""
    # Slurm's warning of a time limit goes to every process, and the report may yet finish in time.
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    warnings.simplefilter("ignore")
    matplotlib.rcParams.update(STYLE)
    while True:
        try:
            figure = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        reply: Files | Exception
        try:
            reply = rendered(figure)
        except Exception as error:
            reply = error
        pickle.dump(reply, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
