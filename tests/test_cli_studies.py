"""The commands `list`, `inspect`, `export`, `sweep` and `search`."""

import csv
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import approx_linear as al
from approx_linear import cli
from approx_linear.cli import inspection
from approx_linear.multipliers.builtin import BUILTINS

WORKLOAD = """
import torch
from torch import nn
import approx_linear as al

def build():
    print("building")
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4)), torch.randn(50, 16)
    y = model(x).detach() + torch.arange(50)[:, None] / 50
    return model, zip(x.split(32), y.split(32)), nn.functional.l1_loss

def dicts():
    model, batches, metric = build()
    return model, [{"input": x, "labels": y} for x, y in batches], metric

def others():
    return ((2 * x, y) for x, y in build()[1])

def not_finite():
    model, batches, _ = build()
    return model, batches, lambda out, y: 1.0 if out.any() and out.max() < 100 else float("nan")

def quantised():
    model, batches, metric = build()
    al.convert(model, {"2": "exact; input_format=uint8; weight_format=uint4"})
    return model, batches, metric

def two():
    return build()[:2]

def empty():
    return nn.Linear(2, 2), [], max
"""


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command line in a folder that holds `toy_workload.py`."""
    (tmp_path / "toy_workload.py").write_text(WORKLOAD)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line):
        try:
            status = cli.main(line.split())
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in line else out, err.replace("building\n", "")

    return run


def loss(multipliers, calibration_batches=0):
    model, batches, metric = runpy.run_path("toy_workload.py")["build"]()
    inputs, targets = zip(*batches, strict=True)
    al.convert(model, multipliers).eval()
    if calibration_batches:
        al.calibrate(model, inputs[:calibration_batches])
    return metric(torch.cat([model(x) for x in inputs]), torch.cat(targets)).item()


def test_list_gives_the_defaults_of_every_built_in(run):
    rows = run("list --json")[1]["multipliers"]
    assert [row["name"] for row in rows] == list(BUILTINS)
    for row in rows[1:]:
        spelled = ",".join(f"{key}={value}" for key, value in row["parameters"].items())
        assert al.multiplier(f"{row['name']}:{spelled}") == al.multiplier(row["name"])
    assert "bits=8,signed=true,k=4" in run("list")[1]


def test_list_goes_on_past_a_bad_file(run):
    Path("circuits").mkdir()
    Path("circuits/bad.npy").write_text("no table")
    al.multiplier("drum").replace(name="good", power_mw=0.25).save("circuits/good.npz")
    status, out, err = run("list circuits mitchell")
    assert [(line.split()[0], line.split()[-1]) for line in out.splitlines()[1:]] == [
        ("good", "0.25"),
        ("mitchell", "unknown"),
    ]
    assert (status, err.count("\n"), "bad.npy" in err) == (1, 1, True)


@pytest.mark.parametrize(
    ("name", "rank"),
    [("drum", 1), ("mitchell", 64), ("kulkarni:signed=false", 2), ("drum:bits=9", None)],
)
def test_inspect_gives_metrics_rank_and_terms(run, name, rank):
    found, m = run(f"inspect {name} --json")[1], al.multiplier(name)
    assert (found["mae"], found["rank"], found["terms"]) == (m.metrics().mae, rank, m.terms)
    assert found["power_mw"] is None


@pytest.mark.parametrize(
    ("flag", "signs", "operands"),
    [
        ("--signed", [True, True], "signed 4 x 3"),
        ("--unsigned", [False, False], "unsigned 4 x 3"),
        ("--signed=false,true", [False, True], "unsigned 4 x signed 3"),
        ("--signed=true,false", [True, False], "signed 4 x unsigned 3"),
    ],
)
def test_a_flag_before_the_file_gives_the_signs(run, flag, signs, operands):
    m = al.Multiplier.from_function(lambda x, w: x * w & ~1, (4, 3), tuple(signs))
    m.save("mine.npy")
    found = run(f"inspect {flag} mine.npy --json")[1]
    assert (found["signs"], found["signed"], found["mae"]) == (signs, any(signs), m.metrics().mae)
    assert f"({operands})" in run(f"export {flag} mine.npy mine.npz")[1]
    assert f"  {operands}  " in run("list mine.npz")[1]


def test_an_arithmetic_is_inspected_and_listed_but_not_exported(run):
    text = "exact;input_format=uint8;weight_format=int4"
    found = run(f"inspect {text} --json")[1]
    assert (found["bits"], found["formats"]) == ([8, 4], ["uint8:per=tensor", "int4:per=row"])
    assert al.Arithmetic(found["arithmetic"]) == al.Arithmetic(text)
    assert "uint8:per=tensor x int4:per=row" in run(f"inspect {text}")[1]
    assert "unsigned 8 x signed 4" in run(f"list {text}")[1]
    status, _, err = run(f"export {text} mine.npz")
    assert (status, "export the multiplier alone" in err) == (1, True)
    al.multiplier("drum").save("mine.npy")
    found = run("inspect --signed mine.npy;weight_format=int4 --json")[1]
    assert found["arithmetic"] == "mine; weight_format=int4"


def test_sweep_takes_an_arithmetic(run):
    row = run("sweep toy_workload:build drum;weight_format=int3 --json")[1]["rows"][-1]
    assert row["multiplier"] == row["arithmetic"] == "drum; weight_format=int3"
    assert row["score"] == pytest.approx(loss(row["arithmetic"]))


def test_calibrating_keeps_the_models_formats(run):
    line = "sweep toy_workload:quantised drum:signed=false --calibrate 1 --json"
    row = run(line)[1]["rows"][-1]
    own = "drum:signed=false; input_format=uint8; weight_format=uint4"
    assert row["arithmetic"] == f"0: drum:signed=false | 2: {own}"
    assert row["score"] == pytest.approx(loss({"0": "drum:signed=false", "2": own}, 1))


def test_ranks_are_those_of_the_reference(published_circuits):
    for circuit in published_circuits.values():
        assert inspection._rank(circuit.multiplier.table().numpy()) == int(circuit.figures["rank"])


@pytest.mark.parametrize("name", ["exact_uint8", "lmul"])
def test_inspect_plots(run, name):
    pytest.importorskip("matplotlib")
    status, out, _ = run(f"inspect {name} --plot errors.pdf")
    assert (status, Path("errors.pdf").read_bytes()[:4]) == (0, b"%PDF")
    assert ["Power", "unknown"] in [line.split() for line in out.splitlines()]


def test_export_converts_between_layouts(run):
    assert run("export perforated a.txt --layout approxflow")[0] == 0
    _, found, _ = run("export a.txt b.npz --signed --bits 8 --name mine --power-mw 0.5 --json")
    m = al.load(found["path"])
    assert (m, m.name, m.power_mw) == (al.multiplier("perforated"), "mine", 0.5)


@pytest.mark.parametrize("workload", ["toy_workload:build", "toy_workload.py:dicts"])
def test_sweep_weights_each_batch_by_its_length(run, workload, device):
    line = f"sweep {workload} drum:k=3 no.npy --lower-is-better --device {device} --json"
    status, found, _ = run(line)
    float_row, _, drum, missing = found["rows"]
    assert status == 0
    assert float_row["score"] == pytest.approx(0.49, abs=1e-5)
    assert drum["score"] == pytest.approx(loss("drum:k=3"), abs=1e-3 if device.index == 0 else 1e-6)
    assert drum["drop"] == drum["score"] - float_row["score"]
    assert (missing["score"], "no.npy" in missing["error"]) == (None, True)
    assert found["energy_is_proxy"]


def test_sweep_calibrates_chosen_layers_and_writes_its_files(run):
    pytest.importorskip("matplotlib")
    files = "--csv t.csv --html r.html --plot f.svg --store s.jsonl --metric-name Loss"
    status, out, _ = run(
        f"sweep toy_workload:build drum:k=3 --layers 2 --calibrate 1 --sensitivity {files}"
    )
    *_, row = csv.DictReader(Path("t.csv").read_text().splitlines())
    assert status == 0
    assert float(row["score"]) == pytest.approx(loss({"2": "drum:k=3"}, 1), abs=1e-6)
    assert f"{float(row['score']):.4f}" in out
    assert "Heat map" in Path("r.html").read_text(encoding="utf-8")
    assert "Loss" in Path("f.svg").read_text()
    assert Path("s.jsonl").read_text().count('"score"') == 2 + 1  # The sweep's, and one layer's.


def test_json_has_null_for_a_score_that_is_not_finite(run):
    al.Multiplier.from_function(lambda x, w: x * w + 2**20).save("huge.npz")
    assert run("sweep toy_workload:not_finite huge.npz --json")[1]["rows"][-1]["score"] is None


def test_search_saves_an_assignment_that_convert_takes(run):
    pytest.importorskip("pymoo")
    options = "--lower-is-better --max-drop 0.02 --budget 20 --no-store --save best.json --json"
    status, found, err = run(f"search toy_workload:build drum:k=4 truncated mitchell {options}")
    assert (status, found["best"] in found["front"]) == (0, True)
    assert found["best"]["score"] == pytest.approx(loss("best.json"), abs=1e-6)
    assert found["best"]["energy"] < 1
    assert err.startswith("approx-linear: warning: the search leaves out mitchell")


def test_search_confirms_on_other_batches(run):
    pytest.importorskip("pymoo")
    options = "--lower-is-better --max-drop 0.02 --budget 20 --no-store --save best.json --json"
    line = f"search toy_workload.py:build drum:k=4 --confirm toy_workload.py:others {options}"
    confirmed_drop = run(line)[1]["best"]["confirmed_drop"]
    model, batches, metric = runpy.run_path("toy_workload.py")["build"]()
    inputs, targets = zip(*batches, strict=True)
    after, before = (
        metric(torch.cat([al.convert(model, m)(2 * x) for x in inputs]), torch.cat(targets)).item()
        for m in ("best.json", None)
    )
    assert confirmed_drop == pytest.approx(after - before, abs=1e-6)


def test_search_fails_when_nothing_keeps_within_the_drop(run):
    pytest.importorskip("pymoo")
    Path("strict.py").write_text(
        "import torch\nm, x = torch.nn.Linear(8, 8), torch.randn(8, 8)\n"
        "def build(): return m, [(x, m(x).detach())], lambda a, b: -(a - b).abs()"
    )
    status, found, err = run("search strict.py:build drum --max-drop 0 --save best.json --json")
    assert (status, found["best"], Path("best.json").exists()) == (1, None, False)
    assert "raise --max-drop" in err.splitlines()[-1]


def test_under_torchrun_one_rank_prints(run):
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    line = f"{torchrun} -m approx_linear sweep toy_workload:build drum:k=3 --no-store --json"
    paths = [str(Path(al.__file__).parents[1]), *sys.path]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, *line.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=False, env=environment)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["rows"][-1]["score"] == pytest.approx(loss("drum:k=3"), abs=1e-6)


@pytest.mark.parametrize(
    ("line", "expected_status", "message"),
    [
        ("inspect drun", 1, "did you mean 'drum'"),
        ("inspect drum --unsigned", 1, "give its parameters in its name"),
        ("inspect a.bin --bits wide", 2, "'wide' is not a width"),
        ("export no.npy out.npz", 1, "no.npy"),
        ("export drum out.docx", 1, "no layout goes with the name"),
        ("export drum nowhere/out.npz", 2, "not a file in a folder that exists"),
        ("sweep toy_workload drum", 2, "is not module:function"),
        ("sweep no_such_module:build drum", 1, "No module named 'no_such_module'"),
        ("sweep no.py:build drum", 1, "there is no file no.py"),
        ("sweep toy_workload:make drum", 1, "has no function 'make'"),
        ("sweep toy_workload:two drum", 1, "returned (Sequential, zip)"),
        ("sweep toy_workload:empty drum", 1, "returned no batches"),
        ("sweep toy_workload:build drun", 1, "did you mean 'drum'"),
        ("search toy_workload:build drum --confirm toy_workload:build", 1, "returned no batches"),
        ("search toy_workload:build drum --max-drop -1", 1, "max_drop is -1"),
    ],
)
def test_an_error_is_one_line(run, line, expected_status, message):
    status, out, err = run(line)
    assert (status, out, err.count("\n")) == (expected_status, "", 1)
    assert message in err
