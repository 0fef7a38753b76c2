"""The search, against the whole space of a small model, and the JSON of an assignment."""

import itertools
import json
import math
import sys
from pathlib import Path

import pytest
from toy_studies import LAYERS, MACS, NAMES, Closeness, by_hand, inputs, masking, network

import approx_linear as al

FIXTURE = Path(__file__).parent / "data" / "assignment_v1.json"
POWERS = {0: 8, 4: 6, 6: 4.5, 7: 3, 8: 2, 9: 1.5, 10: 1}
MASKS = [masking(bits, power_mw=power) for bits, power in POWERS.items()]
MAX_DROP = 0.04


def search(evaluate=None, multipliers=MASKS, device="cpu", **options):
    options = {"example": inputs()[:1], "max_drop": MAX_DROP, "budget": 70, **options}
    evaluate = evaluate or Closeness(device)
    return al.search(network(device), multipliers, evaluate, **{"store": False, **options})


def energy_of(assignment):
    return sum(MACS[layer] * m.power_mw for layer, m in assignment.items()) / sum(MACS.values()) / 8


@pytest.fixture(scope="module")
def found():
    return search()


def test_the_optimum_is_found_in_a_fifth_of_the_space(found):
    space = [dict(zip(LAYERS, ms, strict=True)) for ms in itertools.product(MASKS, repeat=3)]
    optimum = next(a for a in sorted(space, key=energy_of) if -by_hand(a) <= MAX_DROP)
    assert len(set(optimum.values())) > 1
    assert found.best.assignment == optimum


def test_points_hold_true_figures(device):
    result = search(device=device, budget=30)
    for point in result.points:
        assert point.score == by_hand(point.assignment, device) == -point.drop
        assert point.energy == pytest.approx(energy_of(point.assignment))
    assert result.setup.energy.label == "power_mw relative to mask0"


def test_the_front_is_what_no_point_beats(found):
    pairs = {(point.energy, point.drop) for point in found.points}
    unbeaten = [
        p for p in pairs if not any(q != p and q[0] <= p[0] and q[1] <= p[1] for q in pairs)
    ]
    assert [(point.energy, point.drop) for point in found.front] == sorted(unbeaten)
    assert found.best is next(point for point in found.front if point.drop <= MAX_DROP)
    assert repr(found).count("\nbest") == 1


@pytest.mark.parametrize("budget", [8, 9, 15, 50])
def test_the_budget_counts_every_call(budget):
    evaluate = Closeness()
    assert search(evaluate, budget=budget).evaluations == evaluate.calls == budget


@pytest.mark.parametrize(("count", "layers"), [(1, "*"), (2, "*"), (7, "3")])
def test_a_small_space_ends_the_search(count, layers):
    result = search(multipliers=MASKS[:count], layers=layers, budget=1000, max_drop=1)
    assert len(result.points) == count ** len(result.setup.layers)
    assert by_hand(result.best.assignment) == result.best.score


def test_the_seed_decides_the_path(found):
    assert search(seed=0).points == found.points != search(seed=1).points


def test_an_interrupted_search_resumes(found, tmp_path, monkeypatch):
    closeness = Closeness()

    def evaluate(model):
        if closeness.calls == 55:
            closeness.calls = 100
            raise KeyboardInterrupt
        return closeness(model)

    with pytest.raises(KeyboardInterrupt):
        search(evaluate, store=tmp_path / "scores.jsonl")
    assert search(evaluate, store=tmp_path / "scores.jsonl").points == found.points
    assert closeness.calls - 100 == 2 + 70 - 55  # The float model and one stored score again.


def test_lower_can_be_better(found):
    closeness = Closeness()
    result = search(lambda model: -closeness(model), higher_is_better=False)
    assert (result.best.assignment, result.best.drop) == (found.best.assignment, found.best.drop)


def test_confirm_passes_over_what_only_held_by_luck(found):
    closeness = Closeness()
    result = search(confirm=lambda model: 5 + 2 * closeness(model))
    assert result.best.assignment == next(p for p in found.front if p.drop <= 0.02).assignment
    assert result.best.confirmed_drop == pytest.approx(2 * result.best.drop)


def test_confirm_falls_back_on_a_single_multiplier_that_luck_kept_off_the_front():
    result = search(lambda model: 1, confirm=Closeness(), budget=12)
    assert [point.energy for point in result.front] == [1 / 8]
    single = next(m for m in reversed(MASKS) if -by_hand(m) <= MAX_DROP)
    assert result.best.assignment == dict.fromkeys(LAYERS, single)
    heading, passed_over, *_, best, _ = (line.split() for line in str(result).splitlines())
    assert heading[:4] == ["Score", "Drop", "Energy", "Confirmed"]
    assert passed_over[3] == f"{-by_hand(MASKS[-1]):.4f}"
    assert best[0] == "best"


def test_a_search_without_confirm_says_so(found):
    assert "not confirmed on other data" in str(found)


def test_nan_is_never_on_the_front():
    closeness = Closeness()

    def evaluate(model):
        return math.nan if getattr(model[3], "multiplier", None) in MASKS[3:] else closeness(model)

    result = search(evaluate)
    assert all(math.isfinite(point.score) for point in result.front)
    assert result.best.assignment["3"] == MASKS[2]


def test_best_is_none_if_nothing_keeps_within_the_drop():
    with pytest.warns(UserWarning, match="no assignment keeps within"):
        result = search(max_drop=0, budget=20)
    assert result.best is None
    assert result.front


def test_unknown_energies_are_left_out_aloud():
    with pytest.warns(UserWarning, match="leaves out drum, absent.txt"):
        result = search(multipliers=[*MASKS[1:3], "drum", "absent.txt"])
    assert {m for point in result.points for m in point.assignment.values()} == set(MASKS[1:3])
    assert result.setup.energy.label == "power_mw relative to mask4, which is not exact"


def test_built_ins_are_searched_by_the_proxy_with_the_exact_one_to_fall_back_on():
    result = search(multipliers=NAMES, budget=20, max_drop=-by_hand("exact_int8"))
    assert result.setup.energy.is_proxy
    assert al.multiplier("exact_int8") in result.best.assignment.values()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"budget": 7}, ValueError, "alone take 8"),
        ({"max_drop": -1}, ValueError, "pass at least 0"),
        ({"seed": None}, ValueError, "whole number"),
        ({"example": None}, TypeError, "pass an input"),
        ({"confirm": 3}, TypeError, "pass a function"),
        ({"multipliers": [masking(2)]}, ValueError, "no multiplier has a known energy"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        search(**options)


def test_a_missing_optimiser_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pymoo", None)
    with pytest.raises(ImportError, match=r"approx_linear\[search\]"):
        search()


def test_convert_takes_a_saved_assignment(found, tmp_path):
    path = tmp_path / "best.json"
    found.best.assignment.save(path)
    for saved in (path, str(path), json.loads(path.read_text()), al.Assignment.load(path)):
        assert by_hand(saved) == found.best.score
    assert energy_of(al.Assignment.load(path)) == pytest.approx(found.best.energy)


def test_every_kind_of_multiplier_is_saved():
    kinds = ["exact", "lmul", "drum:bits=16", masking(2), masking(3).replace(name="mask2")]
    given = al.Assignment({str(i): al.multiplier(m) for i, m in enumerate(kinds)})
    given |= {"renamed": given["2"].replace(name="wide"), "other": given["1"].replace(name="x")}
    loaded = al.Assignment.load(json.loads(json.dumps(given.to_json())))
    assert loaded == given
    assert [m.name for m in loaded.values()] == [m.name for m in given.values()]


def test_a_name_that_was_put_into_an_assignment_is_saved():
    saved = al.Assignment({"0": "drum", "3": None}).to_json()
    assert al.Assignment.load(saved) == {"0": al.multiplier("drum"), "3": None}


def test_plain_json_names_built_ins(tmp_path):
    (tmp_path / "plain.json").write_text('{"*": "drum", "5": null}')
    assert by_hand(tmp_path / "plain.json") == by_hand({"*": "drum", "5": None})


def test_version_1_stays_readable():
    table = al.Multiplier.from_function(lambda x, w: x * w & ~1, bits=3)
    loaded = al.Assignment.load(FIXTURE)
    assert loaded == {"0": al.multiplier("drum:k=3"), "3": table, "5": None}
    assert (loaded["3"].name, loaded["3"].power_mw, loaded["0"].area_um2) == ("even", 0.25, 120)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 3', "upgrade approx_linear"),
        ('"3": "even"', '"3": "odd"', "damaged"),
        ('"zlib_base64": "', '"zlib_base64": "AAAA', "damaged"),
        ('"shape": [', '"shape": [99999999999,', "damaged"),
        ("{", "", "not JSON"),
    ],
)
def test_a_damaged_assignment_is_refused(old, new, message, tmp_path):
    (tmp_path / "bad.json").write_text(FIXTURE.read_text().replace(old, new, 1))
    with pytest.raises(ValueError, match=message):
        al.convert(network(), tmp_path / "bad.json")
