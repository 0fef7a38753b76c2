"""Arithmetics as candidates, models with formats of their own, and what the results say of both."""

import csv
import json
import pickle
import sys
from pathlib import Path

import pytest
import torch
from toy_studies import LAYERS, MACS, Closeness, by_hand, inputs, masking, network

import approx_linear as al

FIXTURE = Path(__file__).parent / "data" / "assignment_v2.json"
NARROW = "drum:k=4; weight_format=int4"


def rows_of(multipliers, model=None, study=al.sweep):
    result = study(network() if model is None else model, multipliers, Closeness(), store=False)
    return {row.name: row for row in result.rows}


def quantised(stretch=1.0):
    """A model that arrives with its own scales: unsigned inputs, and int6 weights by channel."""
    model = network()
    for index, name in enumerate(LAYERS):
        scales = model.get_submodule(name).weight.detach().abs().amax(1) * stretch / 31
        formats = {
            "input_format": al.Format("uint7", scale=0.05 / (1 + index), zero_point=60),
            "weight_format": al.Format("int6", scale=scales),
        }
        al.convert(model, {name: al.Arithmetic("exact", **formats)})
    return model


def score(model):
    with torch.no_grad():
        return Closeness()(model)


def read_csv(result, folder):
    result.to_csv(folder / "table.csv")
    with (folder / "table.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_arithmetics_over_one_multiplier_are_candidates_of_their_own(device):
    given = [NARROW, "drum:k=4", al.Arithmetic("drum:k=4", weight_format="int3")]
    result = al.sweep(network(device), given, Closeness(device), store=False)
    twins = ["exact_int8; weight_format=int4", "exact_int8", "exact_int8; weight_format=int3"]
    assert [row.name for row in result.rows] == ["float", *twins, *map(str, given)]
    assert len({row.score for row in result.rows}) == 7
    for row in result.rows[1:]:
        assert row.score == by_hand(row.name, device)
        assert row.arithmetic == al.Arithmetic(row.name)
    assert [(r.multiplier, r.energy) for r in result.rows[4:]] == [
        (al.multiplier("drum"), 0.25)
    ] * 3


def test_exact_on_codes_is_its_own_baseline():
    text = "exact; input_format=uint8; weight_format=int4"
    rows = rows_of([text])
    assert list(rows) == ["float", text]
    assert (rows[text].score, rows[text].energy) == (by_hand("exact_uint8xint4"), 1)


def test_a_multiplier_alone_keeps_the_models_formats_whatever_came_before():
    model = quantised()
    before = [model.get_submodule(name).arithmetic for name in LAYERS]
    rows = rows_of([NARROW, "drum:k=3"], model)
    assert rows["float"].score == 0
    assert rows[NARROW].score == by_hand(NARROW)
    assert rows["exact_int8"].score == score(quantised())
    assert rows["drum:k=3"].score == score(al.convert(quantised(), "drum:k=3"))
    assert rows["drum:k=3"].score != by_hand("drum:k=3")
    assert rows["drum:k=3"].arithmetics == tuple(a.replace(multiplier="drum:k=3") for a in before)
    assert rows["drum:k=3"].arithmetic is None
    assert [model.get_submodule(name).arithmetic for name in LAYERS] == before


def test_the_other_layers_of_a_sensitivity_are_float():
    result = al.sensitivity(quantised(), ["drum:k=3", NARROW], Closeness(), example=inputs()[:1])
    assert result.setup.macs == MACS
    assert [row.arithmetic.formats[1].bits for row in result.rows] == [6] * 3 + [4] * 3
    for row in result.rows:
        assert row.score == by_hand({row.layer: row.arithmetic})


def test_a_candidate_that_a_layer_refuses_gets_a_row_with_the_reason():
    twelve_rows = al.Arithmetic("drum", weight_format=al.Format("int8", scale=torch.ones(12)))
    given = {"unsigned": "drum:signed=false", "rows": twelve_rows, "typo": "drum; weight=int4"}
    rows = rows_of({**given, "fine": "drum"}, quantised())
    assert list(rows) == ["float", "exact_int8", *given, "fine"]
    assert "int6" in rows["unsigned"].error
    assert "12 scales" in rows["rows"].error
    assert "weight_format" in rows["typo"].error
    assert rows["fine"].score == score(al.convert(quantised(), "drum"))


def test_formats_after_a_folder_go_to_each_of_its_circuits(tmp_path):
    for bits, power in ((0, 2), (5, 1)):
        masking(bits, power_mw=power).save(tmp_path / f"{bits}.npz")
    al.multiplier("exact_uint8").save(tmp_path / "unsigned.npz")
    rows = rows_of(f"{tmp_path}; weight_format=int4")
    row = rows["mask5; weight_format=int4"]
    assert (row.score, row.energy) == (
        by_hand(al.Arithmetic(masking(5), weight_format="int4")),
        0.5,
    )
    assert "'exact_uint8' takes uint8" in rows["exact_uint8; weight_format=int4"].error


def test_a_stored_score_is_of_the_whole_arithmetic(tmp_path):
    def calls(model, given):
        seen = []  # A constant score cannot give a change away.
        al.sweep(model, given, lambda _: seen.append(0) or 1, store=tmp_path / "s.jsonl", data="v1")
        return len(seen)

    def scaled(scale):
        return al.Arithmetic("drum", input_format=al.Format("int8", scale=scale))

    candidates = ["drum", NARROW, scaled(0.1), scaled(0.2)]
    assert [calls(network(), each) for each in 2 * candidates] == [3] * 4 + [2] * 4
    assert [calls(quantised(stretch), "drum") for stretch in (1.0, 1.001, 1.0)] == [3, 3, 2]


@pytest.mark.parametrize(
    ("build", "given"),
    [(network, [NARROW, "drum:k=4", "drum:k=6"]), (quantised, ["drum:k=3", "drum:k=5"])],
)
def test_a_searchs_assignments_give_their_scores_on_any_copy_of_the_model(build, given, tmp_path):
    pytest.importorskip("pymoo")
    options = {"example": inputs(), "max_drop": 0.5, "budget": 24, "store": False}
    found = al.search(build(), given, Closeness(), confirm=Closeness(), **options)
    assert found.best.confirmed_drop == found.best.drop
    assert {name for point in found.points for name in point.names} >= set(given)
    reused = build()
    for point in found.points:
        point.assignment.save(tmp_path / "point.json")
        assert score(al.convert(reused, point.assignment)) == point.score
        assert by_hand(tmp_path / "point.json") == point.score

    (best,) = (row for row in read_csv(found, tmp_path) if row["best"] == "True")
    assert best["layer:3"] == found.best.names[1]
    assert best["arithmetic:3"] == str(found.best.assignment["3"])
    assert str(pickle.loads(pickle.dumps(found))) == str(found)


def test_a_search_without_formats_assigns_multipliers():
    pytest.importorskip("pymoo")
    model = al.convert(network(), "exact_int8", per_token=True)
    options = {"example": inputs(), "max_drop": 0.5, "budget": 8, "store": False}
    best = al.search(model, "drum", Closeness(), **options).best
    assert best.assignment == dict.fromkeys(LAYERS, al.multiplier("drum"))
    assert all(arithmetic.per_token for arithmetic in best.arithmetics)
    assert score(al.convert(model, best.assignment)) == best.score


@pytest.mark.parametrize("study", [al.sweep, al.sensitivity])
def test_every_table_says_what_a_name_leaves_out(study, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)  # Figures would take seconds.
    result = study(network(), {"mine": NARROW}, Closeness(), store=False)
    assert read_csv(result, tmp_path)[-1]["arithmetic"] == NARROW
    (line,) = (line for line in str(result).splitlines() if line.startswith("mine"))
    assert line.endswith(f"  {NARROW}")
    with pytest.warns(UserWarning, match="only its tables"):
        result.to_html(tmp_path / "page.html")
    assert f"mine<small>{NARROW}</small>" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_formats_that_differ_by_layer_are_listed_by_layer(tmp_path):
    model = al.convert(network(), {"3": "exact_int8; weight_format=int4"})
    result = al.sweep(model, "drum", Closeness(), store=False)
    expected = "0: drum | 3: drum; weight_format=int4 | 5: drum"
    assert read_csv(result, tmp_path)[-1]["arithmetic"] == expected
    assert "Arithmetic" not in str(al.sweep(network(), NARROW, Closeness(), store=False))


def stored_assignment():
    even = al.Multiplier.from_function(
        lambda x, w: x * w & ~1, 3, (False, True), name="even", power_mw=0.25
    )
    formats = {
        "input_format": al.Format("uint3", scale=0.5, zero_point=2),
        "weight_format": al.Format("int3", scale=torch.arange(1, 17) / 64),
    }
    return al.Assignment(
        {"0": al.Arithmetic(NARROW), "3": al.Arithmetic(even, **formats), "5": even}
    )


def test_version_2_stays_readable():
    loaded = al.Assignment.load(FIXTURE)
    assert loaded == stored_assignment()
    assert (loaded["3"].multiplier.name, loaded["3"].multiplier.power_mw) == ("even", 0.25)
    assert by_hand(FIXTURE) == by_hand(stored_assignment())


@pytest.mark.parametrize(
    ("value", "version"),
    [("drum", 1), (None, 1), ("exact_uint8xint8", 2), (al.Arithmetic("drum"), 2), (NARROW, 2)],
)
def test_an_assignment_takes_the_oldest_format_that_holds_it(value, version):
    saved = json.loads(json.dumps(al.Assignment({"0": value}).to_json()))
    assert saved["version"] == version
    assert al.Assignment.load(saved) == al.Assignment.load({"0": value})


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: entry.pop("fields"),
        lambda entry: entry["arrays"].clear(),
        lambda entry: entry.update(multiplier="odd"),
        lambda entry: entry["fields"]["weight_format"].update(text="int8"),
    ],
)
def test_a_damaged_arithmetic_is_refused(damage):
    saved = stored_assignment().to_json()
    damage(saved["layers"]["3"])
    with pytest.raises(ValueError, match="is damaged"):
        al.Assignment.load(saved)
