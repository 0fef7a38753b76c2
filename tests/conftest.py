"""Fixtures for every test: the devices, and the optional folder of reference circuits."""

import csv
import itertools
import os
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import plans
import pytest
import torch

import approx_linear as al


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu",
        action="store_true",
        help="make a skipped GPU test a failure",
    )
    parser.addoption("--large", action="store_true", help="also run the tests marked large")
    parser.addoption("--cases", type=int, default=300, help="of the differential test, per device")
    parser.addoption("--sanitizer", help="leave out the tests that this tool cannot check")
    parser.addoption("--plan-step", type=int, default=1, help="try only every n-th plan")


def pytest_configure(config):
    plans.sampling.step = config.getoption("--plan-step")


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if item.get_closest_marker("large") and not config.getoption("--large"):
            return False
        tool = config.getoption("--sanitizer")
        return not any(tool in mark.args for mark in item.iter_markers("not_under"))

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


def pytest_runtest_setup(item):
    plans.sampling.calls = itertools.count(zlib.crc32(item.nodeid.encode()))
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.get_closest_marker("gpu") and item.config.getoption("--require-gpu"):
        report.outcome = "failed"
        report.longrepr = f"--require-gpu is set, but the test was skipped: {report.longrepr[-1]}"
    return report


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on each device. `-m gpu` selects the CUDA cases."""
    return torch.empty(0, device=request.param).device


@pytest.fixture(scope="session", autouse=True)
def build_cache(tmp_path_factory):
    """Keeps the builds of test models out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("APPROX_LINEAR_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def reference_folder():
    """The folder of conformance data that APPROX_LINEAR_REFERENCE names."""
    folder = os.environ.get("APPROX_LINEAR_REFERENCE")
    if not folder:
        pytest.skip("APPROX_LINEAR_REFERENCE is not set")
    if not Path(folder).is_dir():
        pytest.fail(f"APPROX_LINEAR_REFERENCE is {folder!r}, which is not a folder")
    return Path(folder)


@dataclass(frozen=True)
class PublishedCircuit:
    multiplier: al.Multiplier
    figures: dict[str, str]
    """As printed: rank, mae, wce, ep_percent, mre_percent, mse and the costs."""


@pytest.fixture(scope="session")
def published_circuits(reference_folder):
    """EvoApproxLib's 49 circuits of 8 x 8 bits with their published figures, by name."""
    folder = reference_folder / "multipliers"
    found = {}
    with np.load(folder / "evoapprox8.npz") as tables, (folder / "evoapprox8.csv").open() as file:
        for row in csv.DictReader(file):
            name = row["name"]
            costs = {cost: float(row[cost]) for cost in ("power_mw", "area_um2", "delay_ns")}
            m = al.Multiplier.from_table(tables[name], row["signed"] == "True", name=name, **costs)
            found[name] = PublishedCircuit(m, row)
    return found


@pytest.fixture(scope="session")
def circuits(published_circuits):
    """The same 49 circuits as multipliers, by name."""
    return {name: circuit.multiplier for name, circuit in published_circuits.items()}
