"""The paths and migrations that old pickles need, so that the rest of the package is free to move.

A pickle names each class and function by the module that defined it when the pickle was written.
"""

import importlib
import importlib.util
import sys
from collections.abc import Mapping
from dataclasses import replace
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from approx_linear._cached import cached_property
from approx_linear.analysis import coverage, histograms, recovery, vectors, workloads
from approx_linear.arithmetic import Arithmetic, Format, quantizer
from approx_linear.arithmetic.scales import Scales
from approx_linear.functional.settings import Settings
from approx_linear.multipliers import loading
from approx_linear.nn.frozen import version_of
from approx_linear.nn.state import LayerState
from approx_linear.report import records


class _Options:
    """The options of a layer of format 1, which held its state in attributes of its own."""

    def migrate(self, attributes: dict[str, Any], activations: int) -> dict[str, Any]:
        """The layer's attributes as they are today. Their tensors may not be loaded yet."""
        old = dict(attributes)
        given, adjusted = (old.pop(key)._settings(activations) for key in ("_options", "_adjusted"))
        if activations == 2:
            adjusted = replace(adjusted, arithmetic=adjusted.arithmetic._between_activations())
        if (frozen := old.pop("_frozen")) is not None and adjusted.arithmetic.formats is not None:
            frozen.format = adjusted.arithmetic.formats[1]
        old["_approx"] = LayerState(
            activations,
            given,
            adjusted,
            old.pop("_adjustment"),
            old.pop("_range_momentum"),
            old.pop("_average"),
            old.pop("_is_frozen"),
            frozen,
            place=old.pop("_place"),
        )
        if "_rows" in old:  # A projection of an attention layer.
            old["out_features"] = old["_rows"][1] - old["_rows"][0]
        return old

    def _settings(self, activations: int) -> Settings:
        old = vars(self)
        per_channel = old["per_channel"] or activations == 2
        arithmetic = Arithmetic(
            old["multiplier"], per_token=old["per_token"], per_channel=per_channel
        )
        return Settings(arithmetic, old["gradient"], old["kernel"])


class _FrozenWeight:
    """Stands in for `WeightCodes`. Format 1 held ranges, which become scales when first used."""

    format: Format

    def __new__(cls, *fields: Any) -> "_FrozenWeight":
        self = super().__new__(cls)
        self.source, self.ranges, self.codes, _ = fields
        self.version = version_of(self.source)
        return self

    source: Tensor
    ranges: Tensor
    codes: Tensor
    version: int | None

    @cached_property
    def scales(self) -> Scales:
        asymmetric = bool(self.format.asymmetric)
        with torch.inference_mode(False):
            scale, zero_point = quantizer.fit_scales(self.ranges, self.format.limits, asymmetric)
        return scale, zero_point if asymmetric else None


MOVED: dict[str, object] = {
    "approx_linear.functional.options.Options": _Options,
    "approx_linear.nn.frozen.FrozenWeight": _FrozenWeight,
    "approx_linear.formats.loading.load": loading.load,
    "approx_linear.models.tracing.Coverage": coverage.Coverage,
    "approx_linear.models.tracing.Row": coverage.Row,
    "approx_linear.models.tracing.coverage": coverage.coverage,
    "approx_linear.multipliers.builtin.multiplier": loading.multiplier,
    "approx_linear.study.histograms.Histogram": histograms.Histogram,
    "approx_linear.study.recovery.Recovery": recovery.Recovery,
    "approx_linear.study.recovery.Row": recovery.Row,
    "approx_linear.study.recovery.recover": recovery.recover,
    "approx_linear.study.results.Point": records.Point,
    "approx_linear.study.results.SensitivityRow": records.SensitivityRow,
    "approx_linear.study.results.Setup": records.Setup,
    "approx_linear.study.results.SweepRow": records.SweepRow,
    "approx_linear.study.vectors.export_vectors": vectors.export_vectors,
    "approx_linear.study.workloads.Workload": workloads.Workload,
    "approx_linear.study.workloads.workload": workloads.workload,
}
"""Today's object for each "module.name" that a release pickled, and that has moved or gone.

Where the pickled arguments or state no longer fit, the object is an adapter defined in this file.
"""


def install(moved: Mapping[str, object]) -> None:
    """Makes each old path lead to its object."""
    for path, target in moved.items():
        module, _, name = path.rpartition(".")
        if vars(_module(module)).setdefault(name, target) is not target:
            raise ImportError(
                f"{path} is in use for another object than old pickles mean by it; rename that one"
            )


def _module(name: str) -> ModuleType:
    """The module of that name. An empty one stands in for one that no longer exists."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # It exists, but lacks a dependency.
            raise
    return sys.modules.setdefault(name, importlib.util.module_from_spec(ModuleSpec(name, None)))


install(MOVED)
