"""The exact-quantised rows, which tell a multiplier's error from that of its formats."""

from collections.abc import Sequence

from torch import nn

from approx_linear.arithmetic import Arithmetic
from approx_linear.multipliers import Multiplier, multiplier
from approx_linear.study.candidates import Candidate, named_apart, usable
from approx_linear.study.energy import circuit_of, exact_twin
from approx_linear.study.scope import fit

FLOAT = "float"
"""The name of the float model's row."""


def baselines_for(
    model: nn.Module, layers: Sequence[str], candidates: Sequence[Candidate]
) -> list[Candidate]:
    """The exact built-in in each candidate's formats, unless that is a candidate itself."""
    values = [c.value for c in candidates if c.value is not None]
    twins = [_twin(value) for value in values if not circuit_of(value).is_float]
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
    return named_apart(distinct.values(), [FLOAT, *names])


def _twin(value: Arithmetic | Multiplier) -> Arithmetic | Multiplier:
    exact = exact_twin(circuit_of(value))
    return value.replace(multiplier=exact) if isinstance(value, Arithmetic) else exact
