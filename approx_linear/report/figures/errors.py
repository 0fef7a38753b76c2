"""Where among its operands a multiplier errs."""

import io
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.image import imsave
from numpy.typing import NDArray

from approx_linear.formats.codes import code_range
from approx_linear.multipliers import Multiplier
from approx_linear.report.figures import style
from approx_linear.report.figures.style import LABEL, LITERAL, SMALL

COLOURS = "RdBu_r"

_SIDE = 256  # Wider operands are sampled evenly.
_SIGNIFICANDS = 128  # As many as bfloat16 has.
_COLUMNS = 4


class ErrorMap(NamedTuple):
    errors: NDArray[np.float64]
    """The product minus the exact product, as [x, w], with both operands in rising order."""
    x: tuple[float, float]
    w: tuple[float, float]
    """The first and the last operand."""

    @staticmethod
    def of(m: Multiplier) -> "ErrorMap":
        """A multiplier on floats errs alike at every exponent, so its map is of significands."""
        if m.is_float:
            x = w = 1 + torch.arange(_SIGNIFICANDS, device="cpu").float() / _SIGNIFICANDS
        else:
            operands = zip(m.bits, m.signs, strict=True)
            spans = [(*code_range(bits, sign), min(1 << bits, _SIDE)) for bits, sign in operands]
            x, w = (torch.from_numpy(np.linspace(*span).round()).long() for span in spans)
        errors = m(x[:, None], w).double() - x[:, None].double() * w
        return ErrorMap(errors.numpy(), (x[0].item(), x[-1].item()), (w[0].item(), w[-1].item()))

    @property
    def is_blank(self) -> bool:
        return not self.errors.any()

    @property
    def limit(self) -> float:
        """The error that gets the deepest colour."""
        return float(np.abs(self.errors[np.isfinite(self.errors)]).max(initial=0)) or 1.0

    def png(self) -> bytes:
        """One pixel for each product, and no axes."""
        file, limit = io.BytesIO(), self.limit
        imsave(file, self.errors, -limit, limit, COLOURS, "png", "lower", metadata={"Software": ""})
        return file.getvalue()


def error_maps(multipliers: Mapping[str, Multiplier]) -> Figure:
    """Exact multipliers have blank maps, which are drawn only if there are no others."""
    maps = {name: ErrorMap.of(m) for name, m in multipliers.items()}
    shown = {name: found for name, found in maps.items() if not found.is_blank} or maps
    columns = min(len(shown), _COLUMNS)
    rows, scale = math.ceil(len(shown) / columns), 1.5 if len(shown) == 1 else 1
    figure = style.PaperFigure((2.9 * columns * scale, 2.3 * rows * scale), layout="constrained")
    for index, (name, found) in enumerate(shown.items(), start=1):
        ax = figure.add_subplot(rows, columns, index)
        half_x = (found.x[1] - found.x[0]) / (found.errors.shape[0] - 1) / 2
        half_w = (found.w[1] - found.w[0]) / (found.errors.shape[1] - 1) / 2
        extent = found.w[0] - half_w, found.w[1] + half_w, found.x[0] - half_x, found.x[1] + half_x
        image = ax.imshow(found.errors, COLOURS, aspect="auto", origin="lower", extent=extent)
        image.set_clim(-found.limit, found.limit)
        operand = "significand" if multipliers[name].is_float else "code"
        ax.set_box_aspect(1)
        ax.set_title(style.short(name), fontsize=LABEL, **LITERAL)
        ax.set_xlabel(f"Weight {operand}", fontsize=LABEL - 1)
        ax.set_ylabel(f"Activation {operand}", fontsize=LABEL - 1)
        bar = figure.colorbar(image, cax=ax.inset_axes((1.04, 0, 0.05, 1)))
        bar.set_label("Error", fontsize=LABEL - 1)
        for each in (ax, bar.ax):
            each.tick_params(labelsize=SMALL)
    return figure
