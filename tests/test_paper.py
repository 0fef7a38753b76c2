"""LaTeX tables, plots for print, and the command that leads from designs to both."""

import csv
import itertools
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from toy_studies import Closeness, inputs, masking, network

import approx_linear as al
from approx_linear.cli import main

pytest.importorskip("matplotlib")

QUIET = {"store": False, "progress": False}


@pytest.fixture(scope="module")
def sweep():
    costs = [{"power_mw": 1 / (1 + n), "area_um2": 90 - n, "delay_ns": 2} for n in range(9)]
    circuits = [masking(n, **each) for n, each in enumerate(costs)]
    return al.sweep(network(), circuits, Closeness(), **QUIET)


def cells(latex):
    return [line[:-3].split(" & ") for line in latex.splitlines() if line.endswith(r" \\")]


def texts(figure):
    return [text for text in figure.axes[0].texts if text.get_text()]


def test_a_sweeps_table_has_the_errors_the_costs_and_their_product(sweep, tmp_path):
    text = sweep.to_latex(tmp_path / "table.tex", metric="Top-1, %")
    assert (tmp_path / "table.tex").read_text() == text
    rules = [line for line in text.splitlines() if line.endswith("rule")]
    assert rules == [r"\toprule", r"\midrule", r"\midrule", r"\bottomrule"]
    assert "power_mw relative to mask0" in text
    headings, *lines = cells(text)
    row = dict(zip(headings, next(line for line in lines if line[0] == "mask1"), strict=True))
    assert row[r"Top-1, \%"] == f"$-${-sweep.rows[3].score:.4f}"
    assert (row["Energy"], row["PDP, pJ"], row["EP"]) == ("0.5000", "1", r"25.00\%")
    assert row["NMED"] == r"$1.53 \times 10^{-5}$"
    assert row[r"Area, $\mu$m\textsuperscript{2}"] == "89"
    sweep.to_csv(tmp_path / "table.csv")
    with (tmp_path / "table.csv").open() as file:
        assert [row["pdp_pj"] for row in csv.DictReader(file)][2:4] == ["2.0", "1.0"]


def test_names_stay_text_in_latex():
    names = {
        "[a_b]&50%#{$}": r"{[}a\_b{]}\&50\%\#\{\$\}",
        r"\input~^": r"\textbackslash{}input\textasciitilde{}\textasciicircum{}",
        "*a--b<|>": r"{*}a-{}-b\textless{}\textbar{}\textgreater{}",
        "1e-5\n": r"1e-5\textbackslash{}n",
    }
    circuits = {name: masking(n) for n, name in enumerate(names)} | {"bad\n\\end": "nothing"}
    for study in al.sweep, al.sensitivity:
        text = study(network(), circuits, Closeness(), layers="0", **QUIET).to_latex()
        assert [line[0] for line in cells(text)][-4:] == list(names.values())
        assert all(line[0] == "%" for line in text.partition(r"\begin")[0].splitlines())
        assert "% Left out: bad" in text


def test_a_searchs_table_marks_the_best():
    pytest.importorskip("pymoo")
    options = {"example": inputs()[:1], "budget": 12, "max_drop": 0.1, **QUIET}
    found = al.search(network(), "drum:k=3..4", Closeness(), **options)
    best = next(line for line in cells(found.to_latex()) if line[0] == "best")
    assert best[3:] == [
        f"{found.best.energy:.4f}",
        *(n.replace("_", r"\_") for n in found.best.names),
    ]


@pytest.mark.parametrize(("axis", "cost"), [("energy", 0.25), ("area", 87), ("delay", 2)])
def test_a_plot_highlights_a_design_on_any_cost(sweep, axis, cost):
    figure = sweep.plot(axis=axis, highlight="mask3")
    (own,) = [c for c in figure.axes[0].collections if c.get_label() == "Highlighted"]
    assert own.get_offsets().tolist() == [[cost, sweep.rows[5].score]]
    assert [t.get_text() for t in texts(figure) if t.get_weight() == "bold"] == ["mask3"]
    assert axis in figure.axes[0].get_xlabel()


def test_a_slip_in_a_plots_arguments_is_named(sweep):
    with pytest.raises(ValueError, match="'musk3', which no row has; did you mean 'mask3'"):
        sweep.plot(highlight=["mask*", "musk3"])
    with pytest.raises(ValueError, match="axis is 'power'"):
        sweep.plot(axis="power")


def test_a_collapsed_circuit_flattens_nothing_and_no_names_collide(sweep):
    from matplotlib.text import Text

    rows = (*sweep.rows[:-1], replace(sweep.rows[-1], score=-40.0, drop=40.0))
    figure = replace(sweep, rows=rows).plot()
    assert figure.axes[0].get_ylim()[0] > -0.2
    assert "mask8 (-40)" in [text.get_text() for text in texts(figure)]
    figure.draw_without_rendering()
    boxes = [Text.get_window_extent(text) for text in texts(figure)]
    assert len(boxes) == 10
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


def test_pdfs_embed_truetype(sweep, tmp_path):
    for figure in sweep.plot(), replace(sweep, rows=sweep.rows[:4]).plot_errors():
        figure.savefig(tmp_path / "figure.pdf")
        data = (tmp_path / "figure.pdf").read_bytes()
        assert b"/FontFile2" in data
        assert b"/Type3" not in data


def test_list_compares_errors_and_costs(tmp_path, capsys):
    table = tmp_path / "table.tex"
    assert main(["list", "exact:bits=3..4", "--synthesize", "--latex", str(table), "--json"]) == 0
    cost = al.synthesize("exact_int4")
    assert json.loads(capsys.readouterr().out)["multipliers"][1]["synth_pdp"] == cost.energy
    headings, _, row = cells(table.read_text())
    assert headings[-3:] == ["Area, GE", "Delay, FO4", r"PDP, CV\textsuperscript{2}"]
    assert row[-3:] == [f"{figure:.4g}" for figure in (cost.area, cost.delay, cost.energy)]
    assert cost.method in table.read_text()


MODEL = """
import torch
def build():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 4))
    x = torch.randn(64, 8)
    return model, [(x, model(x).detach())], lambda y, t: -(y - t).norm() / t.norm()
"""
DESIGN = """
module dropper #(parameter N = 8, DROP = 0) (input [N-1:0] x, w, output [2*N-1:0] p);
  assign p = x * (w >> DROP << DROP);
endmodule
"""


def test_one_command_leads_from_parameterised_verilog_to_the_paper(tmp_path, monkeypatch, capsys):
    pytest.importorskip("pymoo")
    monkeypatch.chdir(tmp_path)
    Path("designs").mkdir()
    Path("model.py").write_text(MODEL)
    Path("designs/dropper.v").write_text(DESIGN)
    al.multiplier("kulkarni:bits=4,signed=false").replace(name="plain4").save("designs/plain4.v")
    command = (
        "search model.py:build designs:N=4,DROP=0..1 --synthesize --max-drop 0.25 --budget 20 "
        "--highlight dropper --html report.html --latex table.tex --rtl rtl --save best.json --json"
    )
    assert main(command.split()) == 0

    rows = {row["multiplier"]: row for row in json.loads(capsys.readouterr().out)["sweep"]}
    own = ["dropper:N=4,DROP=0", "dropper:N=4,DROP=1", "plain4"]
    assert sorted(rows) == sorted(["float", "exact_uint4", "exact_uint3", "exact_uint2", *own])
    assert (rows[own[0]]["wce"], rows[own[1]]["wce"]) == (0, 15)
    assert rows[own[1]]["synth_area"] < rows[own[0]]["synth_area"]
    assert own[1] in Path("report.html").read_text("utf-8")
    assert {*own, "best"} <= {line[0] for line in cells(Path("table.tex").read_text())}
    chosen = set(al.Assignment.load("best.json").values())
    assert set(map(al.load, Path("rtl").iterdir())) == chosen


def test_every_other_result_writes_its_table(tmp_path):
    m = al.Multiplier.from_function(lambda x, w: x * w + 2, 4, name="50%_off")
    model = al.convert(torch.nn.Sequential(torch.nn.Linear(256, 8, bias=False)), m)
    torch.nn.init.ones_(model[0].weight)
    x = torch.eye(4, 256)
    seen = al.workload(model, [x], accumulators=["wrap:bits=8"], progress=False)
    cost = al.Cost(1234.5, 0.5, 2e-5, {"area": "um2", "delay": "ns", "energy": "fJ"}, "ABC", {})
    rows = {
        r"0 & Linear & 8,192 & 50\%\_off &": al.coverage(model, x),
        r"0 & signed 4x4 & 8,192 & 99.6\% & 0.0\% & 11 & 100.000\% \\": seen,
        r"0 & 50\%\_off & x, w &": al.recover(model, [x], progress=False),
        r"2 & 2 & 100.00\% &": m.metrics(),
        r"1,234 & 0.5 & $2 \times 10^{-5}$ \\": cost,
        r"a\_b & 50\%\_off \\" + "\n" + r"c & float \\": al.Assignment({"a_b": m, "c": None}),
    }
    for row, result in rows.items():
        text = result.to_latex(tmp_path / "table.tex")
        assert f"\\midrule\n{row}" in text
        assert (tmp_path / "table.tex").read_text() == text
