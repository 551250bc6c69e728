"""Figures are rendered in another process, which must neither change them nor hide a failure."""

import base64
import signal

import matplotlib
import pytest
from matplotlib.figure import Figure

from uwfmil.core.errors import WorkError
from uwfmil.report.drawing.style import STYLE, panels
from uwfmil.report.page.figures import finished, writing_figures
from uwfmil.report.page.renderer import rendered
from uwfmil.report.sections.items import Illustration


def bars():
    figure, (axes,) = panels(1)
    axes.bar(["$1 to $2", "$\\nonsense$"], [1, 2])
    return figure


def bad_formula():
    figure = Figure()
    figure.text(0, 0, "$\\nonsense$", parse_math=True)  # which is not parsed until it is rendered
    return figure


def unknown():
    raise KeyError("dose")


def illustration(draw):
    return Illustration(draw.__name__, "Title", "Caption", draw)


def test_a_figure_is_the_same_as_one_rendered_here_and_others_failures_do_not_touch_it(tmp_path):
    with writing_figures(tmp_path) as figures:
        started = [figures.start(illustration(draw), draw.__name__) for draw in (unknown, bad_formula, bars)]
        not_drawn, not_rendered, whole = finished(started)
    assert not_drawn.fault == "Drawing it raised KeyError: 'dose'"
    assert not_rendered.fault.startswith("Drawing it raised ValueError")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bars.pdf", "bars.png"]
    with matplotlib.rc_context(STYLE):
        assert base64.b64decode(whole.png) == (tmp_path / "bars.png").read_bytes() == rendered(bars())["png"]
    assert figures.process.poll() is not None


def test_slurms_warning_is_ignored_and_a_killed_renderer_fails_the_report(tmp_path):
    with writing_figures(tmp_path) as figures:
        finished([figures.start(illustration(bars), "first")])
        figures.process.send_signal(signal.SIGUSR2)
        assert finished([figures.start(illustration(bars), "second")])[0].png
        figures.process.kill()
        with pytest.raises(WorkError, match="renders the figures"):
            finished([figures.start(illustration(bars), "third")])
