"""The exact-quantised rows, which tell a multiplier's error from that of its formats."""

import inspect
import math
import warnings
from collections.abc import Sequence

from torch import nn

from approx_linear.arithmetic import Arithmetic
from approx_linear.formats.codes import MIN_BITS
from approx_linear.multipliers import Multiplier, multiplier
from approx_linear.multipliers.builtin import exact_name
from approx_linear.report.records import SweepRecord, SweepRow
from approx_linear.study.candidates import Candidate, named_apart, usable
from approx_linear.study.energy import circuit_of, exact_twin, is_exact
from approx_linear.study.scope import fit

FLOAT = "float"
"""The name of the float model's row."""

_MUCH = 0.05  # Of the float score.


def baselines_for(
    model: nn.Module, layers: Sequence[str], candidates: Sequence[Candidate], narrower: bool = False
) -> list[Candidate]:
    """The exact built-in in each candidate's formats, with exact sums, unless it is a candidate."""
    values = [c.value for c in candidates if c.value is not None]
    twins = [
        _twin(Arithmetic(value) if circuit_of(value).is_float else value)
        for value in values
        if Arithmetic(value).formats is not None
    ]
    names = [candidate.name for candidate in candidates]
    # "exact" with integer formats is its own twin, under another name.
    present = {v.replace(multiplier=circuit_of(v)) for v in values if isinstance(v, Arithmetic)}
    wanted = [
        Candidate.of(twin)
        for twin in dict.fromkeys(twins or [multiplier("exact_int8")])
        if (twin not in present if isinstance(twin, Arithmetic) else twin.name not in names)
    ]
    distinct: dict[tuple[Arithmetic, ...], Candidate] = {}
    for baseline in usable(fit(model, layers, wanted)):
        distinct.setdefault(tuple(baseline.arithmetics.values()), baseline)
    found = named_apart(distinct.values(), [FLOAT, *names])
    if not narrower:
        return found
    found += _narrower(model, layers, [*found, *candidates])
    return sorted(found, key=lambda each: -sum(circuit_of(each.value).bits) if each.value else 0)


def exact_candidate(model: nn.Module, layers: Sequence[str], exact: Multiplier) -> Candidate:
    """In the layers' own formats, or else in those that follow the multiplier."""
    (found,) = fit(model, layers, [Candidate.of(exact)])
    return fit(model, layers, [Candidate.of(Arithmetic(exact))])[0] if found.error else found


def _narrower(
    model: nn.Module, layers: Sequence[str], entries: Sequence[Candidate]
) -> list[Candidate]:
    """The exact built-ins below the entries' widths: what an approximation really has to beat."""
    circuits = [circuit_of(entry.value) for entry in entries if entry.value is not None]
    names = [
        exact_name((min(m.bits[0], width), min(m.bits[1], width)), m.signs)
        for m in circuits
        if not m.is_float
        for width in range(max(m.bits) - 1, MIN_BITS - 1, -1)
    ]
    taken = {entry.name for entry in entries}
    wanted = (multiplier(name) for name in dict.fromkeys(names) if name not in taken)
    return usable(exact_candidate(model, layers, exact) for exact in wanted)


def _twin(value: Arithmetic | Multiplier) -> Arithmetic | Multiplier:
    if isinstance(value, Arithmetic) and value.formats and circuit_of(value).is_float:
        stated = (value.input_format, value.weight_format)
        x, w = (
            own if own and own.name == whole.name else whole
            for own, whole in zip(stated, value.formats, strict=True)
        )
        return Arithmetic("exact", input_format=x, weight_format=w)
    exact = exact_twin(circuit_of(value))
    if isinstance(value, Arithmetic):
        return value.replace(multiplier=exact, accumulator=None)
    return exact


def warn_of_lossy_baselines(sweep: SweepRecord) -> None:
    """A float score of 0, such as a distance from the float model, gives no scale to judge by."""
    scale = abs(sweep.setup.float_score) or math.inf
    # Beside synthesised costs, the narrower exact rows are there to show what they lose.
    widths = {
        row.name: sum(row.multiplier.bits) for row in sweep.rows if row.cost and row.multiplier
    }
    widest = max(widths.values(), default=0)
    for row in (row for row in sweep.rows[1:] if widths.get(row.name, widest) == widest):
        if row.drop is None or row.drop <= _MUCH * scale or not row.arithmetics:
            continue
        sums_exactly = all(a._modelled is None for a in row.arithmetics)
        if sums_exactly and is_exact(circuit_of(row.arithmetics[0])):
            warnings.warn(
                f"{row.name} multiplies exactly, yet scores {row.score:.4g} against the float "
                f"model's {sweep.setup.float_score:.4g}, so the formats {row.formats} lose that "
                f"much under any multiplier; {', or '.join(_remedies(row))}",
                stacklevel=users_level(),
            )


def _remedies(row: SweepRow) -> list[str]:
    pairs = [a.formats for a in row.arithmetics if a.formats is not None]
    remedies = []
    if any(x._follows_range for x, _ in pairs):
        remedies += [
            "for a transformer first call convert(model, 'exact_int8', per_token=True)",
            "for a CNN calibrate it with method='mse'",
        ]
    if any(w._follows_range for _, w in pairs):
        remedies.append("give the weights per_channel=True")
    if any(not x.signed and not w.signed for x, w in pairs):
        remedies.append("pass mapping='both' to try sign and magnitude")
    return [*remedies, "widen the formats", "leave the layers that lose most out of layers="]


def users_level() -> int:
    """The caller's `stacklevel` for the first frame outside this package."""
    modules = (frame.frame.f_globals.get("__name__", "") for frame in inspect.stack(0))
    return next((i for i, name in enumerate(modules) if not name.startswith("approx_linear")), 1)
