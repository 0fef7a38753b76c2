"""How far a multiplier's products are from the exact ones."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from approx_linear.formats.latex import Table, Tabular, figure


@dataclass(frozen=True)
class Metrics(Tabular):
    """Error figures over all pairs of operands. An error is the product minus the exact product."""

    mae: float
    """Mean absolute error."""
    wce: float
    """Worst-case absolute error."""
    ep: float
    """Error probability: the fraction of products that are wrong."""
    mre: float
    """Mean relative error, as a fraction, over the pairs whose exact product is not zero."""
    mse: float
    """Mean squared error."""
    bias: float
    """Mean error."""
    nmed: float = field(default=math.nan, compare=False)
    """Normalised mean error distance: `mae` over the largest magnitude of an exact product."""

    def _table(self) -> Table:
        values = asdict(self)
        row = [figure(value, key) for key, value in values.items()]
        return Table([*map(heading, values)], [[row]], words=())


def heading(metric: str) -> str:
    return "Bias" if metric == "bias" else metric.upper()


def measure(products: NDArray[Any], exact: NDArray[Any]) -> Metrics:
    error = products.astype(np.float64) - exact
    size = np.abs(error)
    nonzero = exact != 0
    return Metrics(
        mae=float(size.mean()),
        wce=float(size.max()),
        ep=float((size != 0).mean()),
        mre=float((size[nonzero] / np.abs(exact[nonzero])).mean()),
        mse=float(np.square(error).mean()),
        bias=float(error.mean()),
        nmed=float(size.mean() / np.abs(exact).max()),
    )
