"""The paths and migrations that old pickles need, so that the rest of the package is free to move.

A pickle names each class and function by the module that defined it when the pickle was written.
"""

import importlib
import importlib.util
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType

from approx_linear.analysis import coverage, histograms, recovery, vectors, workloads
from approx_linear.multipliers import loading
from approx_linear.report import records

MOVED: dict[str, object] = {
    "approx_linear.formats.loading.load": loading.load,
    "approx_linear.models.tracing.Coverage": coverage.Coverage,
    "approx_linear.models.tracing.Row": coverage.Row,
    "approx_linear.models.tracing.coverage": coverage.coverage,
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
