"""Names, figures and tables as plain text."""

from collections.abc import Iterable, Sequence

from tabulate import tabulate

from approx_linear.arithmetic import Arithmetic
from approx_linear.formats.names import printable
from approx_linear.report.records import Setup

UNKNOWN = "unknown"
UNCONFIRMED = "The best was not confirmed on other data, where it is likely to drop more."


def fixed(value: float | None, missing: str = "") -> str:
    """A score, a drop or an energy, to the four decimals that every table shows."""
    return missing if value is None else f"{value:.4f}"


def covered(setup: Setup) -> str:
    """What a study's energy is that of. It rounds down, so that only all is 100%."""
    if not setup.model_macs:
        return f"an {UNKNOWN} share of the model's MACs (pass example=)"
    share = 1000 * sum(setup.macs.values()) // setup.model_macs
    return f"{'at most ' * bool(setup.uncounted)}{share / 10:g}% of the model's MACs"


def joined(formats: Iterable[str]) -> str:
    """The formats of several rows, each pair once."""
    return " | ".join(dict.fromkeys(pair for text in formats for pair in text.split(" | ")))


def spell(layers: Sequence[str], arithmetics: Sequence[Arithmetic]) -> str:
    """The text of the layers' arithmetic: once if they share it, and else layer by layer."""
    texts = [str(arithmetic) for arithmetic in arithmetics]
    if len(set(texts)) <= 1:
        return "".join(texts[:1])
    return " | ".join(f"{layer}: {text}" for layer, text in zip(layers, texts, strict=True))


def unsaid(name: str, layers: Sequence[str], arithmetics: Iterable[Arithmetic | None]) -> str:
    """The same text if a row's name leaves some field out, and else nothing."""
    known = {layer: a for layer, a in zip(layers, arithmetics, strict=False) if a is not None}
    text = spell(list(known), list(known.values()))
    return text if text != name and any(a._stated() for a in known.values()) else ""


def table(rows: Sequence[Sequence[object]], left: int = 1, last: int = 0) -> str:
    """Aligned columns: the first `left` and the `last` of them flush left, and the rest right."""
    return tabulate(
        [[printable(cell) if isinstance(cell, str) else cell for cell in row] for row in rows],
        tablefmt="plain",
        missingval="-",
        disable_numparse=True,
        preserve_whitespace=True,
        colalign=["left"] * left + ["right"] * (len(rows[0]) - left - last) + ["left"] * last,
    )
