"""The studies' CSV files, figures and HTML page."""

import base64
import csv
import io
import math
import sys
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from torch import nn

import approx_linear as al

pytest.importorskip("matplotlib")
pytest.importorskip("pymoo")

from matplotlib.figure import Figure
from matplotlib.image import imread
from matplotlib.text import Text

from approx_linear.report.figures.errors import ErrorMap

MARKUP = '<img src=x>"&amp;'
MATH = r"$\nosuch{$_1"


def study(function, multipliers, layer="first", **options):
    torch.manual_seed(0)
    model, x = nn.Sequential(), torch.randn(32, 16)
    model.add_module(layer, nn.Linear(16, 16))
    model.add_module("last", nn.Linear(16, 4))
    target = model(x).detach()

    def evaluate(model):
        return 1 - (model(x) - target).abs().mean()

    return function(model, multipliers, evaluate, example=x, store=False, **options)


def costed(builtin, name, power_mw=None):
    return al.multiplier(builtin).replace(name=name, power_mw=power_mw)


@pytest.fixture(scope="module")
def library():
    return [
        costed("exact_int8", "wallace", 0.4),
        costed("truncated:columns=4", "mild", 0.3),
        costed("truncated:columns=9", "rough", 0.1),
        costed("perforated:rows=2", "no_cost"),
        "missing.npy",
    ]


@pytest.fixture(scope="module")
def sweep(library):
    return study(al.sweep, library)


@pytest.fixture(scope="module")
def sensitivity(library):
    return study(al.sensitivity, library)


@pytest.fixture(scope="module")
def search(library):
    return study(al.search, library[:3], max_drop=0.02, budget=30)


class Page(HTMLParser):
    def __init__(self, result, folder, *others, **options):
        super().__init__()
        self.tags, self.texts, self.rows = [], [], []
        result.to_html(folder / "page.html", *others, **options)
        self.feed((folder / "page.html").read_text(encoding="utf-8"))
        self.images = [attributes for tag, attributes in self.tags if tag == "img"]

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "tr":
            self.rows.append([])

    def handle_data(self, text):
        self.texts.append(text)
        if text.strip() and self.tags and self.tags[-1][0] == "td":
            self.rows[-1].append(text)


def read_csv(result, folder):
    result.to_csv(folder / "table.csv")
    with (folder / "table.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def texts(figure):
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    return [text.get_text() for text in figure.findobj(Text)]


def marks(figure, label):
    (found,) = (c for c in figure.axes[0].collections if c.get_label().startswith(label))
    return found.get_offsets().tolist()


def test_a_sweep_keeps_every_digit_in_csv(sweep, tmp_path):
    rows = {row["multiplier"]: row for row in read_csv(sweep, tmp_path)}
    assert list(rows) == [row.name for row in sweep.rows]
    (rough,) = (row for row in sweep.rows if row.name == "rough")
    figures = [float(rows["rough"][key]) for key in ("score", "drop", "energy", "mae")]
    assert figures == [rough.score, rough.drop, 0.25, rough.multiplier.metrics().mae]
    assert rows["rough"]["energy_measure"] == "power_mw relative to wallace"
    assert rows["no_cost"]["energy"] == "unknown"
    assert (rows["missing.npy"]["score"], rows["missing.npy"]["error"]) == (
        "",
        sweep.rows[-1].error,
    )


def test_a_sensitivity_has_a_line_for_each_pair(sensitivity, tmp_path):
    rows = read_csv(sensitivity, tmp_path)
    assert [(r["multiplier"], r["layer"]) for r in rows] == [
        (r.name, r.layer) for r in sensitivity.rows
    ]
    assert [row["macs"] for row in rows[:2]] == [str(32 * 16 * 16), str(32 * 16 * 4)]
    assert read_csv(replace(sensitivity, rows=()), tmp_path) == []


def test_a_search_marks_its_front_and_its_best(search, tmp_path):
    rows = read_csv(search, tmp_path)
    (best,) = (row for row in rows if row["best"] == "True")
    assert len(rows) == len(search.points)
    assert sum(row["front"] == "True" for row in rows) == len(search.front)
    assert float(best["energy"]) == search.best.energy
    assert best["layer:last"] == search.best.assignment["last"].name


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        *((start + "1+1", f"'{start}1+1") for start in ("=", "+", "-", "@", " =")),
        ("\t=1\r\n", r"\t=1\r\n"),
        ('a,"b";µ', 'a,"b";µ'),
        ("latin\udce9", r"latin\udce9"),
    ],
)
def test_a_name_stays_text_in_a_spreadsheet(sweep, tmp_path, name, cell):
    row = replace(sweep.rows[2], name=name, drop=-0.5)
    (line,) = read_csv(replace(sweep, rows=(row,)), tmp_path)
    assert (line["multiplier"], line["drop"]) == (cell, "-0.5")


def test_a_sweep_plots_unknown_energy_off_the_scale(sweep):
    figure, rows = sweep.plot(metric="Accuracy"), {row.name: row for row in sweep.rows}
    known = [[rows[name].energy, rows[name].score] for name in ("wallace", "mild", "rough")]
    assert marks(figure, "One multiplier") == known[:2]
    assert [energy for energy, _ in marks(figure, "Off the scale")] == [known[2][0]]
    ax = figure.axes[0]
    assert ax.get_xticklabels()[-1].get_text() == "unknown"
    assert [ax.get_xticks()[-1], rows["no_cost"].score] in marks(figure, "Energy unknown")
    assert {"Accuracy", f"rough ({known[2][1]:.3g})", "no_cost"} <= set(texts(figure))


def test_without_any_energy_a_sweep_plots_a_ranking():
    figure = study(al.sweep, ["mitchell"]).plot()
    assert {"Energy is unknown", "mitchell", "exact_int8"} <= set(texts(figure))


def test_a_proxy_is_labelled_everywhere(tmp_path):
    result = study(al.search, ["drum:k=5"], max_drop=0.1, budget=12)
    assert "proxy" in result.plot().axes[0].get_xlabel()
    assert "Energy (proxy)" in texts(result.sensitivity.plot())
    assert all("proxy" in row["energy_measure"] for row in read_csv(result, tmp_path))
    assert "Energy (proxy), best assignment" in Page(result, tmp_path).texts


def test_a_search_plots_its_front_on_given_axes(search):
    figure = Figure()
    assert search.plot(figure.add_subplot()) is figure
    lines = {line.get_label(): line for line in figure.axes[0].lines}
    shown = [[p.energy, p.score] for p in search.front if p.drop <= 0.1]
    assert lines["Pareto front"].get_xydata().tolist() == shown
    assert lines["Allowed drop of 0.02"].get_ydata()[0] == pytest.approx(0.98)
    assert marks(figure, "Best") == [[search.best.energy, search.best.score]]
    hidden = sum(point.drop > 0.1 for point in search.points)
    assert figure.axes[0].get_title("right").startswith(f"Not shown: {hidden} of")


def test_the_heat_map_puts_each_drop_under_its_names(sensitivity):
    ax = sensitivity.plot().axes[0]
    names, layers = ([t.get_text() for t in a.get_ticklabels()] for a in (ax.yaxis, ax.xaxis))
    drops = {(row.name, row.layer): row.drop for row in sensitivity.rows}
    assert names == ["wallace", "mild", "rough", "no_cost"]
    assert ax.collections[0].get_array().tolist() == [[drops[n, k] for k in layers] for n in names]


def test_an_error_map_has_activations_upwards_in_order_of_value():
    m = al.Multiplier.from_function(
        lambda x, w: x * w + 5 * ((x == -8) & (w == 3)), bits=(4, 3), signed=True
    )
    found = ErrorMap.of(m)
    assert (found.x, found.w, found.limit) == ((-8, 7), (-4, 3), 5)
    assert np.argwhere(found.errors).tolist() == [[0, 7]]
    red, _, blue, _ = imread(io.BytesIO(found.png()))[-1, -1]
    assert red > 2 * blue


def test_an_error_map_spans_each_operand_by_its_own_sign():
    found = ErrorMap.of(al.multiplier("truncated:bits=4x3,signed=(false,true),columns=2"))
    assert (found.x, found.w, found.errors.shape) == ((0, 15), (-4, 3), (16, 8))


@pytest.mark.parametrize("name", ["mitchell:bits=16,signed=false", "float_mitchell"])
def test_wide_and_float_multipliers_have_error_maps(name):
    errors = ErrorMap.of(al.multiplier(name)).errors
    assert errors.max() == 0
    assert errors.min() == pytest.approx(-al.multiplier(name).metrics().wce, rel=0.05)


def test_a_sweep_draws_the_errors_of_its_approximate_multipliers(sweep):
    assert [ax.get_title() for ax in sweep.plot_errors().axes] == ["mild", "rough", "no_cost"]


def test_one_page_holds_several_results_and_refers_to_nothing(sweep, sensitivity, tmp_path):
    page = Page(sweep, tmp_path, sensitivity)
    assert len(page.images) == 2 + 3
    for image in page.images:
        kind, data = image["src"].split(";base64,")
        start = {"data:image/png": b"\x89PNG", "data:image/svg+xml": b"<?xml"}[kind]
        assert base64.b64decode(data).startswith(start)
    assert {tag for tag, _ in page.tags}.isdisjoint({"script", "link", "iframe"})
    assert all(a["href"].startswith("#") for tag, a in page.tags if tag == "a")
    no_cost = sweep.rows[-2]
    cells = ["no_cost", f"{no_cost.score:.4f}", f"{no_cost.drop:.4f}", "unknown"]
    assert cells in [row[:4] for row in page.rows]
    assert ["missing.npy", sweep.rows[-1].error] in page.rows


def test_a_search_brings_its_other_results(search, tmp_path):
    page = Page(search, tmp_path)
    assert {"Search", "Sensitivity", "Sweep", "Error maps"} <= set(page.texts)
    assert ["first", search.best.assignment["first"].name, "8,192", "80.0%"] in [
        row[:4] for row in page.rows
    ]


def test_a_page_survives_scores_that_are_not_finite(search, tmp_path):
    def ruin(rows):
        return (*rows[:-1], replace(rows[-1], score=math.nan, drop=math.nan))

    sweep, layers = (replace(r, rows=ruin(r.rows)) for r in (search.sweep, search.sensitivity))
    broken = replace(search, best=None, points=ruin(search.points), sweep=sweep, sensitivity=layers)
    assert {"No assignment kept within the drop.", "nan"} <= set(Page(broken, tmp_path).texts)


def test_names_stay_text_in_the_page_and_the_figures(tmp_path):
    library = [costed("exact_int8", MATH, 0.4), costed("drum:k=5", MARKUP, 0.2)]
    result = study(al.search, library, layer=MATH + MARKUP, max_drop=0.1, budget=12)
    page = Page(result, tmp_path, title=MARKUP, metric=MATH)
    assert all(image["src"].startswith("data:") for image in page.images)
    assert {MARKUP, MATH, MATH + MARKUP} <= set(page.texts)
    assert page.images[-1]["alt"] == f"Error map of {MARKUP}"
    drawn = replace(result.sweep, rows=(replace(result.sweep.rows[-1], name=MATH),))
    assert MATH in texts(drawn.plot_errors())


def test_without_matplotlib_the_tables_remain(sweep, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "approx_linear.report.figures")
    with pytest.raises(ImportError, match=r"approx_linear\[report\]"):
        sweep.plot()
    with pytest.warns(UserWarning, match="only its tables"):
        page = Page(sweep, tmp_path)
    assert not page.images
    assert "rough" in page.texts


def test_wrong_arguments_are_named(sweep, tmp_path):
    with pytest.raises(TypeError, match="given a str"):
        sweep.to_html(tmp_path / "page.html", "My title")
    with pytest.raises(TypeError, match="ax is a str"):
        sweep.plot("front.png")
