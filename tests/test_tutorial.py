"""The example that the tutorial follows runs, at a tiny size."""

import importlib
import sys
from pathlib import Path

import pytest
import torch

import approx_linear as al


def test_one_command_writes_the_report(tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    pytest.importorskip("pymoo")
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    monkeypatch.chdir(tmp_path)
    example = importlib.import_module("choose_multipliers")
    torch.manual_seed(0)
    model, images = example.fashion.CNN().eval(), torch.randn(12, 1, 28, 28)
    data = images, model(images).argmax(1)
    monkeypatch.setattr(example.fashion, "load", lambda *_: data)
    monkeypatch.setattr(example.fashion, "trained_cnn", lambda *_: model)
    Path("circuits").mkdir()
    al.multiplier("drum:k=2,bits=3,signed=false").replace(name="mine3").save("circuits/mine3.v")
    own = f"--own {example.OWN.rpartition(':')[0]}:N=3,DROP=1 --built-ins exact_uint3"
    sizes = "--calibration-images 4 --images 4 --confirm-images 4 --budget 22 --max-drop 1"
    monkeypatch.setattr(sys, "argv", ["example", "circuits", *own.split(), *sizes.split()])

    example.main()

    out = capsys.readouterr().out
    assert "under the model's operands, relative to exact_uint3" in out
    assert ["float", "100.00%"] in [line.split() for line in out.splitlines()]
    assert list(al.Assignment.load("report/assignment.json"))[:2] == ["conv1", "conv2"]
    assert "mine3" in Path("report/report.html").read_text("utf-8")
    assert Path("report/front.png").read_bytes().startswith(b"\x89PNG")
    assert r"rounded\_rows:N=3,DROP=1 &" in Path("report/table.tex").read_text("utf-8")
    assert "endmodule" in next(Path("report/rtl").iterdir()).read_text()
