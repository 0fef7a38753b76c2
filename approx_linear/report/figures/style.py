"""What the figures share: their sizes and colours, and how they show names."""

from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from approx_linear.formats.names import printable

# From Okabe and Ito's palette, which readers of any colour vision can tell apart.
BLUE, ORANGE, GREEN, PURPLE = "#0072b2", "#d55e00", "#009e73", "#cc79a7"
DARK, LIGHT = "#333333", "#c4c4c4"

LABEL, SMALL = 9, 7
"""Font sizes in points."""

LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
"""For any text that holds a user's name, in which $ and _ are no markup."""

_LONGEST_NAME = 40


class PaperFigure(Figure):
    """Embeds its fonts as TrueType. Publishers refuse Type 3, which is matplotlib's default."""

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        with matplotlib.rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):
            super().savefig(*args, **kwargs)


def axes(given: Axes | None, width: float, height: float) -> Axes:
    """The given axes, or those of a new figure of that size in inches."""
    ax = given or PaperFigure((width, height), layout="constrained").add_subplot()
    ax.tick_params(labelsize=LABEL - 1)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def short(name: str) -> str:
    """A name that leaves room for the plot. Both ends stay, since either may tell it apart."""
    text, half = printable(name), _LONGEST_NAME // 2
    return text if len(text) <= _LONGEST_NAME else f"{text[: half - 1]}…{text[-half:]}"
