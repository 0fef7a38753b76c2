"""The `approx-linear` command."""

import json
import subprocess
import sys

import pytest
import torch

import approx_linear as al
from approx_linear import _C, cli


@pytest.fixture
def run(capsys):
    """Runs a command line in this process, and returns its status, stdout and stderr."""

    def run(line):
        try:
            status = cli.main(line.split())
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def test_the_module_runs_as_a_program():
    command = [sys.executable, "-m", "approx_linear", "info"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert al.__version__ in done.stdout
    assert (_C.CUDA_ARCHITECTURES or "not built") in done.stdout


def test_info_tests_every_kernel(run, device):
    status, out, _ = run("info --json")
    report = json.loads(out)
    (verdicts,) = (
        entry["kernels"] for entry in report["devices"] if entry["device"] == str(device)
    )
    assert verdicts.keys() == set(_C.KERNELS) - {"auto"}
    assert set(verdicts.values()) == {"ok"}
    assert (status, report["ok"], report["torch"]) == (0, True, torch.__version__)


@pytest.mark.parametrize("function", ["int_linear", "linear"])
def test_info_names_a_kernel_that_is_wrong(run, monkeypatch, function):
    def off_by_one(*args, kernel):
        out = getattr(al.functional, function)(*args, kernel=kernel)
        out[-1, -1] += kernel == "panel"
        return out

    monkeypatch.setattr(cli.info, function, off_by_one)
    status, out, err = run("info")
    assert status == 1
    assert "FAILED: wrong answer" in out
    assert "panel on cpu" in err
    assert "reduce" not in err


def test_info_reports_a_kernel_that_cannot_launch(run, monkeypatch):
    def fail(*args, kernel):
        raise RuntimeError("no kernel image\nis available")

    monkeypatch.setattr(cli.info, "linear", fail)
    status, out, _ = run("info")
    assert status == 1
    assert "FAILED: no kernel image is available" in out


@pytest.mark.not_under("racecheck", reason="takes minutes")
def test_the_demo_loses_accuracy_and_wins_it_back(run, device):
    names = "-m exact_int8 -m broken_array:rows=4,columns=10"
    status, out, _ = run(f"demo --json --device {device} {names}")
    report = json.loads(out)
    exact, rough = report["rows"]
    assert status == 0
    assert report["float_accuracy"] > 0.95
    assert exact["before"] == pytest.approx(report["float_accuracy"], abs=0.01)
    assert rough["before"] < report["float_accuracy"] - 0.1
    assert rough["retrained"] > (rough["before"] + report["float_accuracy"]) / 2


def test_the_demo_prints_a_row_for_each_default_multiplier(run, monkeypatch):
    monkeypatch.setattr(cli.demo, "FLOAT_EPOCHS", 1)
    _, out, _ = run("demo --epochs 0")
    rows = [line.split() for line in out.splitlines()[-len(cli.demo.MULTIPLIERS) :]]
    assert [row[0] for row in rows] == cli.demo.MULTIPLIERS
    assert all(row[-2] == row[-1] and row[-1].endswith("%") for row in rows)


def test_the_demo_takes_an_arithmetic(run, monkeypatch):
    monkeypatch.setattr(cli.demo, "FLOAT_EPOCHS", 1)
    out = run("demo --epochs 0 --json -m exact_int8 -m exact_int8;weight_format=int2")[1]
    whole, narrow = json.loads(out)["rows"]
    assert narrow["multiplier"] == "exact_int8; weight_format=int2"
    assert narrow["before"] < whole["before"]


def test_the_demo_says_how_to_get_its_data(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    status, _, err = run("demo")
    assert status == 1
    assert "pip install scikit-learn" in err


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_help_shows_an_example(run, name):
    status, out, _ = run(f"{name} --help")
    assert status == 0
    assert f"example:\n  approx-linear {name} " in out


@pytest.mark.parametrize(
    ("line", "expected_status", "message"),
    [
        ("", 2, "required: COMMAND"),
        ("inform", 2, "'inform'"),
        ("demo --epochs many", 2, "'many' is not a whole number"),
        ("demo --device gpu", 2, "'gpu' is not cpu, cuda or cuda:N"),
        ("demo --device cuda:99", 2, "'cuda:99' is missing"),
        ("demo -m drun", 1, "did you mean 'drum'"),
    ],
)
def test_an_error_is_one_line(run, line, expected_status, message):
    status, out, err = run(line)
    assert (status, out, err.count("\n")) == (expected_status, "", 1)
    assert message in err


def test_traceback_shows_the_whole_error():
    with pytest.raises(ValueError, match="drun"):
        cli.main(["demo", "-m", "drun", "--traceback"])
