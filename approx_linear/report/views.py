"""The arguments that say how a result is shown."""

import fnmatch
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, TypeAlias, get_args

from approx_linear.multipliers import Multiplier
from approx_linear.multipliers.options import suggest
from approx_linear.report.records import Record, SearchRecord

Axis: TypeAlias = Literal["energy", "area", "delay"]
Highlight: TypeAlias = str | Multiplier | Iterable[str | Multiplier]


class View(NamedTuple):
    metric: str
    axis: Axis
    highlighted: frozenset[str]
    """The names of rows."""

    @staticmethod
    def of(records: Sequence[Record], metric: str, axis: Axis, highlight: Highlight) -> "View":
        if axis not in get_args(Axis):
            raise ValueError(f"axis is {axis!r}; pass 'energy', 'area' or 'delay'")
        studies = [each.sweep if isinstance(each, SearchRecord) else each for each in records]
        names = [row.name for study in studies for row in study.rows]
        return View(metric, axis, matching(highlight, names))


def matching(highlight: Highlight, names: Sequence[str]) -> frozenset[str]:
    """A design's name also stands for all its settings of parameters."""
    found: set[str] = set()
    for each in [highlight] if isinstance(highlight, str | Multiplier) else highlight:
        glob = each.name if isinstance(each, Multiplier) else each
        if not isinstance(glob, str):
            raise TypeError(f"highlight holds {each!r:.80}; pass names, globs or Multipliers")
        own = [n for n in names if glob in (n, n.partition(":")[0]) or fnmatch.fnmatchcase(n, glob)]
        if not own:
            raise ValueError(f"highlight names {glob!r}, which no row has{suggest(glob, names)}")
        found.update(own)
    return frozenset(found)
