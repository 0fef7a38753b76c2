"""The scripts about whole models run, at tiny sizes."""

import gzip
import importlib
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import approx_linear as al


@pytest.fixture
def script(monkeypatch):
    def load(path, *arguments):
        path = Path(__file__).parents[1] / path
        monkeypatch.syspath_prepend(path.parent)
        monkeypatch.setattr(sys, "argv", [path.name, *map(str, arguments)])
        return importlib.import_module(path.stem)

    return load


@pytest.mark.not_under("racecheck", reason="takes minutes")
@pytest.mark.not_under("initcheck", reason="it reports cuDNN's batch norm in the float model")
@pytest.mark.parametrize(
    ("section", "label"),
    [("vit", "ViT-B/16, ms"), ("attention", "Attention, MiB"), ("decoding", "Llama decoding, ms")],
)
def test_the_benchmark_prints_its_row(section, label, script, device, capsys):
    pytest.importorskip("torchvision")
    pytest.importorskip("transformers")
    script("benchmarks/models.py", "--toy", "--device", device.type, "--sections", section).main()
    assert capsys.readouterr().out.splitlines()[-1][:24].strip() == label


def test_the_benchmark_does_not_time_a_wrong_answer(script):
    checks, x = script("benchmarks/checks.py"), torch.randn(3, 8)
    layer = al.freeze(al.calibrate(al.convert(torch.nn.Linear(8, 8), "drum"), x))
    checks.check_layers(layer, lambda: layer(x))
    layer.weight.data.neg_()  # The frozen codes are now stale.
    with pytest.raises(SystemExit, match="the layer is wrong"):
        checks.check_layers(layer, lambda: layer(x))


def test_the_fashion_example_learns_from_a_folder(script, tmp_path, monkeypatch, capsys):
    labels = np.arange(256, dtype=np.uint8) % 2
    for prefix in ("train", "t10k"):
        pixels = gzip.compress(bytes(16) + (255 * labels).repeat(28 * 28).tobytes())
        (tmp_path / f"{prefix}-images-idx3-ubyte.gz").write_bytes(pixels)
        (tmp_path / f"{prefix}-labels-idx1-ubyte").write_bytes(bytes(8) + labels.tobytes())
    example = script("examples/fashion_mnist.py", "--data", tmp_path, "--epochs", 2)
    monkeypatch.setattr(example.fashion, "CACHE", tmp_path / "cache")
    example.main()
    lines = capsys.readouterr().out.splitlines()
    assert [line.split() for line in lines[1:3]] == [
        ["float", "100.00%"],
        ["exact_int8", "100.00%"],
    ]
    assert lines[-1] == "1,543,392 approximate MACs (100%), 0 exact"
    assert [path.name for path in (tmp_path / "cache").iterdir()] == ["fashion_cnn_v1.pt"]
