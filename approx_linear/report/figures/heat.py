"""The drop that each multiplier causes in each layer alone."""

import math

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import SymLogNorm

from approx_linear.formats.names import printable
from approx_linear.report.figures import style
from approx_linear.report.figures.style import DARK, LABEL, LIGHT, LITERAL, SMALL
from approx_linear.report.records import SensitivityRecord
from approx_linear.report.text import UNKNOWN, covered
from approx_linear.report.views import View

_MOST_NUMBERED_LAYERS = 14
_DECADES = 2  # Of drops that the colours tell apart, below the largest.


def heat_map(sensitivity: SensitivityRecord, given: Axes | None, view: View) -> Axes:
    if view.axis != "energy":
        raise ValueError(f"axis is {view.axis!r}, but a heat map has no cost axis; leave it out")
    layers = sensitivity.setup.layers
    energies = {row.name: row.energy for row in sensitivity.rows if row.error is None}
    if not energies:
        raise ValueError("no multiplier's sensitivity was measured, so there is nothing to plot")
    names = sorted(energies, key=lambda name: (energies[name] is None, -(energies[name] or 0)))
    cells = {(row.name, row.layer): row.drop for row in sensitivity.rows}
    drops = np.array([[cells[name, layer] for layer in layers] for name in names], dtype=float)

    is_numbered = len(layers) <= _MOST_NUMBERED_LAYERS
    name_width, layer_width = (
        0.07 * max(len(style.short(n)) for n in ns) for ns in (names, layers)
    )
    is_turned = not is_numbered or layer_width > 0.55
    width = 2 + name_width + (0.62 if is_numbered else 0.16) * max(len(layers), 3)
    height = 0.9 + 0.2 * max(len(names), 6) + (layer_width if is_turned else 0)
    ax = style.axes(given, width, height)

    largest = float(drops[np.isfinite(drops)].max(initial=0)) or 1.0
    linear = 10.0 ** (round(math.log10(largest)) - _DECADES)
    norm = SymLogNorm(linear, linscale=0.5, vmin=0, vmax=largest)
    colours = colormaps["OrRd"].with_extremes(bad=LIGHT)
    edges = np.arange(len(layers) + 1) - 0.5, np.arange(len(names) + 1) - 0.5
    mesh = ax.pcolormesh(*edges, drops, norm=norm, cmap=colours, edgecolor="white", linewidth=0.5)
    ax.set_ylim(len(names) - 0.5, -0.5)
    if is_numbered:
        for (row, column), drop in np.ndenumerate(drops):
            colour = "white" if math.isfinite(drop) and norm(drop) > 0.65 else DARK
            text = f"{drop:.4f}" if largest < 10 else f"{drop:.3g}"
            ax.text(column, row, text, ha="center", va="center", fontsize=SMALL, color=colour)

    turn = 90 if is_turned else 0
    ax.set_xticks(range(len(layers)), map(style.short, layers), rotation=turn, **LITERAL)
    ax.set_yticks(range(len(names)), map(style.short, names), **LITERAL)
    share = f"These hold {covered(sensitivity.setup)}"
    ax.set_xlabel(f"The one layer with the multiplier\n{share}", fontsize=LABEL)
    ax.xaxis.tick_top()
    ax.xaxis.set_label_position("top")
    side = ax.secondary_yaxis("right")
    costs = [UNKNOWN if energies[name] is None else f"{energies[name]:.2f}" for name in names]
    side.set_yticks(range(len(names)), costs)
    is_proxy = sensitivity.setup.energy.is_proxy
    side.set_ylabel("Energy (proxy)" if is_proxy else "Energy", fontsize=LABEL)
    for each in (ax, side):
        each.tick_params(length=0, labelsize=LABEL - 1)
        each.spines[:].set_visible(False)

    for name, label in zip(names, ax.get_yticklabels(), strict=True):
        if name in view.highlighted:
            label.set(weight="bold", color=style.PURPLE)

    bar = ax.figure.colorbar(mesh, ax=ax, format="%g", aspect=30, pad=0.04)
    bar.set_label(f"{printable(view.metric)} drop", fontsize=LABEL, **LITERAL)
    bar.ax.tick_params(labelsize=LABEL - 1)
    return ax
