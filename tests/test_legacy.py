"""The table of old paths makes pickle find what has moved."""

import pickle
import sys
from types import ModuleType

import pytest

import approx_linear as al
from approx_linear import _legacy


@pytest.fixture(autouse=True)
def home(monkeypatch):
    """A module that still exists. It and any stand-ins are gone after the test."""
    module = ModuleType("approx_linear.former_home")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    yield module
    for name in [name for name in sys.modules if name.startswith("approx_linear.former_")]:
        if name != module.__name__:
            del sys.modules[name]


@pytest.mark.parametrize(
    "module", ["former_home", "former_home.part", "former_module", "former_package.module"]
)
def test_a_pickle_finds_a_class_by_its_old_path(module):
    metrics = al.multiplier("mitchell:bits=4").metrics()
    today = f"{al.Metrics.__module__}\nMetrics\n".encode()
    old = pickle.dumps(metrics, 2).replace(today, f"approx_linear.{module}\nErrors\n".encode())
    with pytest.raises((AttributeError, ModuleNotFoundError)):
        pickle.loads(old)
    _legacy.install({f"approx_linear.{module}.Errors": al.Metrics})
    assert pickle.loads(old) == metrics
    assert today in pickle.dumps(metrics, 2)


def test_a_name_in_use_is_never_replaced(home):
    home.Errors = al.Metrics
    _legacy.install({"approx_linear.former_home.Errors": al.Metrics})
    with pytest.raises(ImportError, match="former_home.Errors is in use"):
        _legacy.install({"approx_linear.former_home.Errors": al.Multiplier})
    assert home.Errors is al.Metrics


def test_a_module_that_lacks_a_dependency_is_not_taken_for_gone(tmp_path, monkeypatch):
    (tmp_path / "former_plugin.py").write_text("import approx_linear.former_dependency\n")
    monkeypatch.setattr(al, "__path__", [*al.__path__, str(tmp_path)])
    with pytest.raises(ModuleNotFoundError, match="former_dependency"):
        _legacy.install({"approx_linear.former_plugin.Errors": al.Metrics})
