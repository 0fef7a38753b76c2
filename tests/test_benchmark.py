"""Every benchmark runs at a toy size, and refuses to time a wrong answer."""

import gzip
import importlib
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import approx_linear as al

ROOT = Path(__file__).parents[1]
SCRIPTS = sorted(p.stem for p in ROOT.glob("benchmarks/*.py") if '"__main__"' in p.read_text())
SECTIONS = {
    "small": "200 small layers, ms",
    "training": "ResNet-18 step, ms",
    "decoding": "Llama decoding, ms",
    "replayed": "ResNet-18 graph, ms",
    "difference": "ResNet-34 step, ms",
    "resnet50": "ResNet-50, ms",
    "mobilenet": "MobileNetV2, ms",
    "vit": "ViT-B/16, ms",
    "attention": "Attention, MiB",
    "prefill": "Llama prefill, ms",
    "memory": "Llama memory, MiB",
}


@pytest.fixture
def script(monkeypatch):
    """Imports a script, with its command line and with some of its constants replaced."""

    def load(name, *arguments, **constants):
        for folder in ("benchmarks", "examples"):
            monkeypatch.syspath_prepend(ROOT / folder)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        monkeypatch.setattr(importlib.import_module("measure"), "MAX_RUNS", 1)
        module = importlib.import_module(name)
        for constant, value in constants.items():
            monkeypatch.setattr(module, constant, value)
        return module

    return load


@pytest.fixture
def tiny(script):
    return script("linear").Shape(20, 24, 40)


@pytest.fixture
def printed(capsys):
    def run(module):
        module.main()
        return capsys.readouterr().out

    return run


@pytest.fixture
def fashion_folder(script, tmp_path):
    """Black images and white ones, in the files of Fashion-MNIST."""
    labels = np.arange(256, dtype=np.uint8) % 2
    for prefix in ("train", "t10k"):
        pixels = gzip.compress(bytes(16) + (255 * labels).repeat(28 * 28).tobytes())
        (tmp_path / f"{prefix}-images-idx3-ubyte.gz").write_bytes(pixels)
        (tmp_path / f"{prefix}-labels-idx1-ubyte").write_bytes(bytes(8) + labels.tobytes())
    script("fashion", CACHE=tmp_path / "cache")
    return tmp_path


def verdicts(out):
    targets = out.partition("Target\n")[2].splitlines()
    assert all(line.endswith(("met", "MISSED", "not measured")) for line in targets)
    return len(targets)


def test_every_script_has_a_test(script):
    assert [name for name in SCRIPTS if f"test_{name}" not in globals()] == []
    pytest.importorskip("torchvision")
    assert list(script("models").SECTIONS) == list(SECTIONS)


@pytest.mark.not_under("racecheck", reason="it crashes on torch._int_mm")
def test_linear(script, tiny, device, printed):
    shapes = {"GPU_SHAPES": [tiny], "CPU_SHAPES": [tiny], "LARGE_SHAPES": {device.type: [tiny]}}
    module = script("linear", "--device", device.type, "--sections", "shapes", "memory", **shapes)
    assert verdicts(printed(module)) == {"cpu": 5, "cuda": 6}[device.type]


def test_accumulators(script, tiny, device, printed):
    module = script("accumulators", "--device", device.type, CUBE=tiny, CPU_SHAPE=tiny)
    assert verdicts(printed(module)) == {"cpu": 1, "cuda": 7}[device.type]


@pytest.mark.not_under("racecheck", reason="takes minutes")
@pytest.mark.not_under("initcheck", reason="it reports cuDNN's batch norm in the float model")
@pytest.mark.parametrize("section", SECTIONS)
def test_models(section, script, device, printed):
    pytest.importorskip("torchvision")
    pytest.importorskip("transformers")
    out = printed(script("models", "--toy", "--device", device.type, "--sections", section))
    assert out.splitlines()[-1][:24].strip() == SECTIONS[section]


def test_choice(script, printed):
    sizes = {"MATRICES": {"cpu": [(4, 24, 40)]}, "CONVOLUTIONS": {"cpu": [(1, 4, 6, 8, 3, 1)]}}
    module = script("choice", "--device", "cpu", **sizes)
    assert f"{2 * len(module.multipliers())} cases" in printed(module)


def test_functions(script, printed):
    module = script("functions", "--device", "cpu", SIDES={"cpu": 32}, IMAGES={"cpu": (1, 4, 6, 6)})
    assert printed(module).splitlines()[-1].startswith("12 x 12 table")


def test_blocks(script, printed):
    module = script("blocks", "--device", "cpu", SIDES={"cpu": 128})
    assert "e4m3 x e4m3" in printed(module).splitlines()[-1]


def test_terms(script, tiny, printed):
    module = script("terms", "--device", "cpu", CPU_SHAPE=tiny)
    assert printed(module).splitlines()[-1].startswith(module.FLOATS[-1])


def test_wide(script, printed, tmp_path):
    (tmp_path / "mul9u_toy.c").write_text("unsigned toy(unsigned x, unsigned w) { return x * w; }")
    module = script("wide", tmp_path, "--device", "cpu", SIDES={"cpu": 32})
    assert printed(module).splitlines()[-1].startswith("toy")


def test_loading(script, printed, monkeypatch, tmp_path):
    monkeypatch.setenv("APPROX_LINEAR_CACHE", str(tmp_path))  # The script overwrites it.
    module = script("loading", published=dict, milliseconds=lambda *_, **__: 1.0)
    assert verdicts(printed(module)) == 5


def test_sweep(script, printed):
    pytest.importorskip("torchvision")
    script("circuits", published=lambda: {"drum": al.multiplier("drum")})
    module = script("sweep", "--device", "cpu", "--images", 2, "--size", 16)
    assert verdicts(printed(module)) == 1


def test_study_time(script, printed):
    assert "best energy" in printed(script("study_time", "--layers", 3, "--budget", 12))


def test_synthesis(script, printed, tmp_path):
    pytest.importorskip("pyosys")
    for columns in (2, 6):
        costs = f"// PDK45_PWR = {1 / columns} mW\n// PDK45_AREA = {600 // columns} um2\n"
        design = f"""{costs}// PDK45_DELAY = {6 // columns} ns
        module mul8u_{columns}(input [7:0] A, B, output [15:0] O);
          assign O = A * (B >> {columns}) << {columns};
        endmodule"""
        (tmp_path / f"mul8u_{columns}.v").write_text(design)
    assert "| Generic | 1.000 | 1.000 | 1.000 |" in printed(script("synthesis", tmp_path))


def test_search(script, fashion_folder, capsys):
    folder = fashion_folder / "circuits"
    folder.mkdir()
    for name, power in (("exact_int8", 1.0), ("drum", 0.5)):
        al.multiplier(name).replace(power_mw=power).save(folder / f"{name}.npz")
    sizes = ["--images", 8, "--confirm-images", 8, "--budget", 8, "--device", "cpu"]
    folders = ["--multipliers", folder, "--data", fashion_folder]
    with pytest.raises(SystemExit):  # With its verdict.
        script("search", *folders, *sizes, CALIBRATION_IMAGES=8).main()
    assert "search, seed 0" in capsys.readouterr().out


def test_recover(script, fashion_folder, monkeypatch, capsys):
    m = al.multiplier("mitchell:signed=false")
    (fashion_folder / "formats").mkdir()
    m.save(fashion_folder / "formats" / "approxflow_heam.txt")
    monkeypatch.setenv("APPROX_LINEAR_REFERENCE", str(fashion_folder))
    arguments = ["--data", fashion_folder, "--images", 8, "--fit", 8, "--device", "cpu"]
    with pytest.raises(SystemExit, match="not most of them"):  # No circuit loses on these images.
        script("recover", *arguments, published=lambda: {m.name: m}).main()
    assert "0 circuits lose" in capsys.readouterr().out


def test_wrong_sums_are_not_timed(script, tiny, device):
    case = script("linear").Case(tiny, al.multiplier("drum"), device)
    sums = case.call()
    sums[-1, -1] += 1
    case.call = lambda: sums
    with pytest.raises(SystemExit, match="int_linear is wrong by 1"):
        case.ours()


def test_a_wrong_layer_is_not_timed(script):
    checks, x = script("checks"), torch.randn(3, 8)
    layer = al.freeze(al.calibrate(al.convert(torch.nn.Linear(8, 8), "drum"), x))
    checks.check_layers(layer, lambda: layer(x))
    layer.weight.data.neg_()  # The frozen codes are now stale.
    with pytest.raises(SystemExit, match="the layer is wrong"):
        checks.check_layers(layer, lambda: layer(x))


def test_the_fashion_example_learns(script, fashion_folder, printed):
    lines = printed(script("fashion_mnist", "--data", fashion_folder, "--epochs", 2)).splitlines()
    assert [line.split() for line in lines[1:3]] == [
        ["float", "100.00%"],
        ["exact_int8", "100.00%"],
    ]
    assert lines[-1] == "1,543,392 approximate MACs (100%), 0 exact"
    assert [path.name for path in (fashion_folder / "cache").iterdir()] == ["fashion_cnn_v1.pt"]
