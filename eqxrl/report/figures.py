"""What every figure shares: its style, an even grid of panels, one legend, and its file."""

import contextlib
import io
import itertools
import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.lines import Line2D

from eqxrl.errors import printable
from eqxrl.report.formatting import CREATOR

COLUMN, PAGE = 3.25, 6.75
"""The widths of a paper in two columns, in inches."""
# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
GREY = "#BBBBBB"
_DASHES = ("-", "--", ":", "-.")
_TEXT, _SMALL_TEXT = 8, 7
_NARROWEST_PANEL, _PADDING = 1.5, 0.1  # in inches
_LONGEST_SENTENCE = 300  # that of a search over hundreds of envs would fill the page
STYLE: Any = {
    "font.size": _TEXT,
    "axes.titlesize": _TEXT,
    "axes.titlelocation": "left",
    "axes.labelsize": _TEXT,
    "figure.labelsize": _TEXT,
    "xtick.labelsize": _SMALL_TEXT,
    "ytick.labelsize": _SMALL_TEXT,
    "legend.fontsize": _SMALL_TEXT,
    "legend.title_fontsize": _SMALL_TEXT,
    "legend.frameon": False,
    "legend.columnspacing": 1.5,
    "legend.handletextpad": 0.3,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.7,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#E8E8E8",
    "grid.linewidth": 0.6,
    "lines.linewidth": 1.3,
    "lines.markersize": 4,
    "text.parse_math": False,
    "text.usetex": False,
    "savefig.bbox": "standard",  # cropping would change the width
    "pdf.fonttype": 42,  # conferences refuse matplotlib's usual Type 3 fonts
    "svg.hashsalt": "eqxrl",
}
_METADATA: dict[str, dict[str, Any]] = {
    "png": {"Software": CREATOR},
    "pdf": {"Creator": CREATOR, "CreationDate": None},
    "svg": {"Creator": CREATOR, "Date": None},
}

LineStyle = dict[str, Any]
"""Keyword arguments of `Axes.plot`."""
BACKGROUND: LineStyle = {"color": GREY, "linewidth": 0.5, "zorder": 0.9}
UNFINISHED: LineStyle = {"marker": "o", "markerfacecolor": "white", "linestyle": "", "zorder": 3}


class PanelGrid(NamedTuple):
    """A figure that is being drawn, with the styles that its legend is to explain."""

    figure: Figure
    panels: list[Axes]
    columns: int
    panel_height: float
    legend: list[tuple[str, LineStyle]]

    def fit(self, text: str) -> str:
        """Wrapped to a panel's width."""
        return _wrapped(text, self.figure.get_figwidth() / self.columns - 0.3, _TEXT)

    def label_axes(self, x: str | None, y: str) -> None:
        """Once for each column and each row."""
        for axes in self.panels[-self.columns :] if x else ():
            axes.set_xlabel(self.fit(x or ""))
        for axes in self.panels[:: self.columns]:
            axes.set_ylabel(_wrapped(y, self.panel_height, _TEXT))
        self.figure.align_ylabels()

    def finish(self, sentences: Sequence[str], file_format: str) -> bytes:
        """Add a caption and the legend, make room for all the text, and give the file's content."""
        note = " ".join(textwrap.shorten(x, _LONGEST_SENTENCE, placeholder=" …") for x in sentences)
        pixels = self._add_legend(note).get_window_extent().height
        firsts = range(0, len(self.panels), self.columns)
        for first in firsts:
            pixels += max(map(_text_height, self.panels[first : first + self.columns]))
        rows = len(firsts) * (self.panel_height + _PADDING)
        self.figure.set_figheight(rows + _PADDING + pixels / self.figure.dpi)
        content, area = io.BytesIO(), math.prod(self.figure.get_size_inches())
        dpi = min(300, 4000 / math.sqrt(area))
        self.figure.savefig(content, format=file_format, dpi=dpi, metadata=_METADATA[file_format])
        return content.getvalue()

    def _add_legend(self, note: str) -> Legend:
        width = self.figure.get_figwidth()
        lines = [Line2D([], [], **style) for _, style in self.legend]
        # The space, or a leading underscore would hide the label.
        texts = [_wrapped(label, width - 0.5, _SMALL_TEXT) for label, _ in self.legend]
        labels = [textwrap.indent(text, " ") for text in texts]
        title, rows = _wrapped(note, width - 0.1, _SMALL_TEXT), 1
        while True:
            columns = max(1, math.ceil(len(labels) / rows))
            legend = self.figure.legend(
                lines, labels, title=title, ncols=columns, loc="outside lower center"
            )
            if columns == 1 or legend.get_window_extent().width < (width - 0.1) * self.figure.dpi:
                return legend
            legend.remove()
            rows += 1


@contextlib.contextmanager
def panel_grid(panels: int, width: float | None) -> Iterator[PanelGrid]:
    """By default one panel is a column wide, and several a page."""
    width = width or (COLUMN if panels == 1 else PAGE)
    rows, columns = grid_of(panels, width)
    panel_height = min(max(0.5 * width / columns, 1.05), 2.2)
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(width, rows * (panel_height + 1)), layout="constrained")
        FigureCanvasAgg(figure)
        axes = [figure.add_subplot(rows, columns, place + 1) for place in range(panels)]
        yield PanelGrid(figure, axes, columns, panel_height, [])


def line_styles(panels: Sequence[Sequence[str]]) -> dict[str, LineStyle]:
    """One style for each label, in every panel. Of too many to tell apart, the first get one."""
    labels = list(dict.fromkeys(itertools.chain(*panels)))
    if max(map(len, panels)) > len(COLOURS):
        in_turn = itertools.chain(*itertools.zip_longest(*panels))
        labels = list(dict.fromkeys(label for label in in_turn if label is not None))
        del labels[max(len(COLOURS), len(panels)) :]
    styles = [{"color": colour, "linestyle": dashes} for dashes in _DASHES for colour in COLOURS]
    return dict(zip(labels, styles, strict=False))


def grid_of(panels: int, width: float) -> tuple[int, int]:
    """The rows and columns, with as few gaps as panels of a readable width allow."""
    most = max(1, int(width // _NARROWEST_PANEL))
    if most < panels <= 3:
        return panels, 1
    rows = math.ceil(panels / most)
    return rows, math.ceil(panels / rows)


def _text_height(axes: Axes) -> float:
    """What a panel's title, ticks and labels add to its height, in pixels."""
    whole = axes.get_tightbbox(for_layout_only=True) or axes.bbox
    return whole.height - axes.bbox.height


def _wrapped(text: str, inches: float, points: float) -> str:
    widest_usual_letter = 0.6 * points / 72
    return textwrap.fill(printable(text), int(inches / widest_usual_letter))
