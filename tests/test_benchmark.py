"""The linear benchmark, at tiny shapes: it runs, and it refuses to time a wrong answer."""

import importlib
import sys
from pathlib import Path

import pytest

import approx_linear as al


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    module = importlib.import_module("linear")
    tiny = [module.Shape(20, 24, 40)]
    for name in ("GPU_SHAPES", "CPU_SHAPES"):
        monkeypatch.setattr(module, name, tiny)
    monkeypatch.setattr(module, "LARGE_SHAPES", {"cpu": tiny, "cuda": tiny})
    return module


@pytest.mark.not_under("racecheck", reason="it crashes on torch._int_mm")
def test_every_target_is_printed(benchmark, device, monkeypatch, capsys):
    arguments = ["--device", device.type, "--sections", "shapes", "memory"]
    monkeypatch.setattr(sys, "argv", ["linear.py", *arguments])
    benchmark.main()
    targets = capsys.readouterr().out.partition("Target\n")[2].splitlines()
    assert len(targets) == {"cpu": 5, "cuda": 6}[device.type]
    assert all(line.endswith(("met", "MISSED", "not measured")) for line in targets)


def test_a_wrong_answer_is_not_timed(benchmark, device):
    case = benchmark.Case(benchmark.Shape(20, 24, 40), al.multiplier("drum"), device)
    sums = case.call()
    sums[-1, -1] += 1
    case.call = lambda: sums
    with pytest.raises(SystemExit, match="int_linear is wrong by 1"):
        case.ours()


def test_the_accumulators_targets_are_printed(benchmark, device, monkeypatch, capsys):
    module = importlib.import_module("accumulators")
    for name in ("CUBE", "CPU_SHAPE"):
        monkeypatch.setattr(module, name, benchmark.Shape(20, 24, 40))
    monkeypatch.setattr(sys, "argv", ["accumulators.py", "--device", device.type])
    module.main()
    targets = capsys.readouterr().out.partition("Target\n")[2].splitlines()
    assert len(targets) == {"cpu": 1, "cuda": 7}[device.type]
    assert all(line.endswith(("met", "MISSED")) for line in targets)
