"""Sweeps and sensitivities: their scores, their inputs, their energies, and the model after."""

import copy
import math
import zipfile

import numpy as np
import pytest
import torch
import toy_models
from torch import nn
from toy_studies import LAYERS, MACS, NAMES, Closeness, by_hand, inputs, masking, network

import approx_linear as al
from approx_linear.study.candidates import gather
from approx_linear.study.energy import partial_product_bits


def rows_of(multipliers, **options):
    result = al.sweep(network(), multipliers, Closeness(), store=False, **options)
    return {row.name: row for row in result.rows}


def test_a_sweep_gives_the_scores_of_converting_by_hand(device):
    names = [*NAMES, "mitchell:signed=false", "lmul"]
    result = al.sweep(network(device), names, Closeness(device), example=inputs()[:1])
    assert [row.name for row in result.rows] == ["float", "exact_int8", "exact_uint8", *names]
    assert [row.is_baseline for row in result.rows] == [True] * 3 + [False] * 5
    assert result.rows[0].score == 0
    for row in result.rows[1:]:
        assert row.score == by_hand(row.name, device) == -row.drop
    assert (result.setup.layers, result.setup.macs) == (LAYERS, MACS)


def test_sensitivity_converts_one_layer_at_a_time(device):
    result = al.sensitivity(network(device), [*NAMES[:2], "missing.txt"], Closeness(device))
    assert [(row.name, row.layer) for row in result.rows[:6]] == [
        (name, layer) for name in NAMES[:2] for layer in LAYERS
    ]
    for row in result.rows[:6]:
        assert row.score == by_hand({row.layer: row.name}, device)
    assert all("missing.txt" in row.error and row.score is None for row in result.rows[6:])
    assert repr(result).splitlines()[3].split() == ["missing.txt", "error", "error", "error"]


def test_each_pair_of_signs_has_its_own_baseline():
    names = ["drum:signed=(false,true)", "drum:bits=8x6,signed=(true,false)", "drum:bits=8x6"]
    rows = rows_of(names)
    baselines = ["exact_uint8xint8", "exact_int8xuint6", "exact:bits=8x6,signed=true"]
    assert list(rows) == ["float", *baselines, *names]
    assert all(rows[name].score == by_hand(name) for name in (*baselines, *names))
    assert rows[names[0]].energy == 0.25


@pytest.mark.parametrize("cell", ['"false,true"', '"(False, True)"'])
def test_a_cost_sheet_may_give_mixed_signs(cell, tmp_path):
    m = al.multiplier("exact_uint4xint4")
    np.save(tmp_path / "half.npy", m.table().numpy() * (np.arange(16) < 8)[:, None])
    np.save(tmp_path / "exact.npy", m.table().numpy())
    (tmp_path / "costs.csv").write_text(f"name,power_mw,signed\nhalf,1,{cell}\nexact,2,{cell}\n")
    rows = rows_of(tmp_path)
    assert (rows["exact"].multiplier.signs, rows["exact"].energy) == ((False, True), 1)
    # Too rough to read, but only the order is in doubt. Alone it would look signed.
    assert "the nearest are signed=(False, True)" in rows["half.npy"].error


def test_lower_can_be_better():
    closeness = Closeness()
    result = al.sweep(network(), NAMES, lambda m: 2 - closeness(m), higher_is_better=False)
    assert [row.drop for row in result.rows[2:]] == pytest.approx([-by_hand(n) for n in NAMES])


def test_ranges_and_options_are_kept_and_the_baseline_is_float():
    model = al.convert(network(), "mitchell", per_channel=False)
    al.calibrate(model, inputs()[:4])
    rows = al.sweep(model, "drum", Closeness()).rows
    assert rows[0].score == 0
    assert rows[-1].score == Closeness()(al.convert(model, "drum")) != by_hand("drum")


def test_a_recovery_is_set_aside_unless_evaluate_makes_it():
    def calibrated(name):
        return al.calibrate(al.convert(network(), name), inputs())

    def recovered(model):
        if isinstance(model[0], al.ApproxLinear):
            al.recover(model, [inputs()])
        return Closeness()(model)

    model = calibrated("truncated")
    after, before = recovered(model), Closeness()(calibrated("truncated"))
    assert al.sweep(model, "truncated", Closeness()).rows[-1].score == before != after
    assert Closeness()(model) == after
    assert al.sweep(calibrated("drum"), "truncated", recovered).rows[-1].score == after


def test_layers_are_chosen_by_glob():
    assert rows_of("drum", layers="[03]")["drum"].score == by_hand({"0": "drum", "3": "drum"})
    with pytest.raises(ValueError, match="'fc' matches no linear"):
        rows_of("drum", layers=["fc"])
    with pytest.raises(ValueError, match="no layer to study"):
        al.sweep(nn.ReLU(), "drum", Closeness())


@pytest.mark.parametrize("attention", [False, True])
def test_attention_is_studied_on_request(attention):
    def evaluate(model):
        return model(toy_models.tokens()).square().sum()

    result = al.sweep(
        toy_models.mixed(), "drum", evaluate, attention=attention, example=toy_models.tokens()
    )
    converted = al.convert(toy_models.mixed(), "drum", attention="drum" if attention else None)
    assert result.rows[-1].score == pytest.approx(evaluate(converted).item(), rel=1e-6)
    macs = al.coverage(converted, toy_models.tokens()).approximate_macs
    assert sum(result.setup.macs.values()) == macs


def test_evaluate_sees_a_frozen_model_and_the_same_random_numbers(device):
    seen = []

    def evaluate(model):
        seen.append((model.training, torch.is_grad_enabled(), getattr(model[0], "frozen", True)))
        return torch.rand(()).item() + torch.rand((), device=device).item()

    model = network(device).train()
    state = torch.get_rng_state()
    assert len({row.score for row in al.sweep(model, NAMES, evaluate, store=False).rows}) == 1
    assert set(seen) == {(False, False, True)}
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("study", [al.sweep, al.sensitivity, al.search])
@pytest.mark.parametrize("failure", [None, RuntimeError, KeyboardInterrupt])
def test_the_model_is_left_as_found(study, failure, device):
    model = al.calibrate(al.convert(network(device), {"0": "mitchell"}), inputs()).train()
    model[0].freeze()
    before, closeness = copy.deepcopy(model), Closeness(device)

    def vandal(model):
        score = closeness(model)
        model.train()(inputs(device))
        model[3].weight.mul_(2)
        if failure and closeness.calls == 3:
            raise failure
        return score

    def run():
        options = {"max_drop": 1, "budget": 12} if study is al.search else {}
        return study(model, NAMES, vandal, example=inputs(), store=False, **options)

    if failure:
        with pytest.raises(failure):
            run()
    elif study is al.sweep:
        assert run().rows[-1].score == pytest.approx(by_hand(NAMES[-1], device))
    else:
        run()
    assert repr(model) == repr(before)
    assert all(module.training for module in model.modules())
    assert model[0].frozen
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("how", ["in place", "data", "and back"])
def test_weights_that_evaluate_changes_are_seen(how):
    def evaluate(model):
        weight = model[3].weight.data if how == "data" else model[3].weight
        weight.mul_(2)
        score = model(inputs()).abs().sum().item()
        if how == "and back":
            weight.div_(2)
        return score

    with torch.no_grad():
        expected = [evaluate(al.convert(network(), name).eval()) for name in NAMES]
    rows = al.sweep(network(), NAMES, evaluate, store=False).rows
    assert [row.score for row in rows[-len(NAMES) :]] == expected
    if how == "data":
        with pytest.raises(ValueError, match="pass fuse=False"):
            al.sweep(network(), NAMES, evaluate, store=False, fuse=True)
    else:
        fused = al.sweep(network(), NAMES, evaluate, store=False, fuse=True).rows
        assert [row.score for row in fused[-len(NAMES) :]] == pytest.approx(expected, rel=1e-4)


def test_a_library_is_not_opened_again_for_each_table(tmp_path, monkeypatch):
    np.savez(tmp_path / "l.npz", **{f"a{i}": np.outer(range(4), range(4)) for i in range(20)})
    opened, real = [], zipfile.ZipFile
    monkeypatch.setattr(zipfile, "ZipFile", lambda *a: opened.append(a) or real(*a))
    assert [c.multiplier.name for c in gather(tmp_path / "l.npz")] == [f"a{i}" for i in range(20)]
    assert 0 < len(opened) < 5


def test_a_folder_gives_its_files_with_their_costs_and_errors(tmp_path):
    masking(2).save(tmp_path / "a.txt")
    (tmp_path / "b.txt").write_text("not a table")
    (tmp_path / "c.npz").write_bytes(b"PK\3\4 cut short")
    masking(0, power_mw=2).save(tmp_path / "d.npz")
    np.savez(tmp_path / "library.npz", e=masking(3).table(), f=np.zeros(5), g=masking(4).table())
    (tmp_path / "costs.csv").write_text("name,power_mw\na,1.5\ne,\ng,cheap\n")
    (tmp_path / "README.md").write_text("Notes")
    rows = rows_of(tmp_path)
    assert list(rows)[2:] == ["a", "b.txt", "c.npz", "mask0", "e", "f", "g"]
    assert [name for name, row in rows.items() if row.error] == ["b.txt", "c.npz", "f", "g"]
    assert rows["e"].score == by_hand(masking(3))
    assert [rows[name].energy for name in ("a", "mask0", "e")] == [0.75, 1, None]


def test_the_reference_folder_is_read_with_its_power(reference_folder, circuits):
    found = {name: (m, m.power_mw) for name, m, *_ in gather(reference_folder / "multipliers")}
    assert found == {name: (m, m.power_mw) for name, m in circuits.items()}


def test_evaluate_may_move_the_model_and_take_gradients(device):
    model = network()

    def evaluate(model):
        with torch.enable_grad():
            model.to(device, torch.bfloat16)(inputs(device).bfloat16()).sum().backward()
        model.requires_grad_(False)
        return 1

    al.sweep(model, "drum", evaluate, store=False)
    torch.testing.assert_close(model.state_dict(), network().state_dict(), rtol=0, atol=0)
    assert all(p.requires_grad and p.grad is None for p in model.parameters())


def test_different_multipliers_never_share_a_name():
    given = [masking(2), masking(3).replace(name="mask2"), "drum", "drum"]
    first, second, _, again = (candidate.multiplier for candidate in gather(given))
    assert (first.name, second.name) == ("mask2", "mask2 (2)")
    assert partial_product_bits(again) == partial_product_bits(al.multiplier("drum"))


def test_a_built_in_keeps_its_proxy_under_a_name_of_your_own():
    assert rows_of({"mine": "truncated:columns=6"})["mine"].energy == (64 - 21) / 64


def test_costs_are_merged_but_never_chosen_between(tmp_path):
    for name in "abc":
        masking(2).save(tmp_path / f"{name}.npy")
    (tmp_path / "power.csv").write_text("name,power_mw \na ,0.1\nb.npy,0.2\nc,0.3\nc,0.4\n")
    (tmp_path / "size.csv").write_text("name,area_um2\na,7\n")
    (_, a, *_), (_, b, *_), (_, _, error, _) = gather(tmp_path)
    assert (a.power_mw, a.area_um2, b.power_mw) == (0.1, 7, 0.2)
    assert "both 0.3 and 0.4" in error


def test_names_are_made_unique():
    rows = rows_of([masking(1).replace(name="float"), masking(2), masking(3).replace(name="mask2")])
    assert list(rows) == ["float", "exact_int8", "float (2)", "mask2", "mask2 (2)"]
    assert list(rows_of({"mine": "drum", "typo": "drun"}))[2:] == ["mine", "typo"]


def test_nan_is_a_score():
    def evaluate(model):
        return math.nan if isinstance(model[0], al.ApproxLinear) else 1

    for _ in ("computed", "stored"):
        assert math.isnan(al.sweep(network(), "drum", evaluate, data="any").rows[-1].score)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"multipliers": []}, ValueError, "there is no multiplier"),
        ({"multipliers": [3]}, TypeError, "given as a int"),
        ({"evaluate": 0.9}, TypeError, "pass a function"),
        ({"evaluate": lambda model: None}, TypeError, "return one number"),
        ({"evaluate": lambda model: torch.ones(2)}, TypeError, "return one number"),
        ({"evaluate": lambda model: math.nan}, ValueError, "float model nan"),
        ({"data": [1]}, TypeError, "pass a name for the data"),
        ({"store": 3}, TypeError, "pass a file"),
        ({"reference": "mitchell"}, ValueError, "no cost to compare with"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        al.sweep(network(), **{"multipliers": "drum", "evaluate": Closeness(), **arguments})


@pytest.mark.parametrize(
    ("name", "bits"),
    [
        ("exact_int8", 64),
        ("exact:bits=8x4,signed=false", 32),
        ("truncated:columns=6", 64 - 21),
        ("truncated:bits=16,columns=6", 256 - 21),
        ("perforated:rows=3,first_row=5", 40),
        ("broken_array:rows=2,columns=6", 48 - 10),
        ("exact_uint8xint4", 32),
        ("truncated:signed=(false,true),columns=6", 64 - 21),
        ("drum:k=5", 25),
        ("mitchell", None),
        ("exact", None),
    ],
)
def test_the_proxy_counts_partial_product_bits(name, bits):
    m = al.multiplier(name)
    assert partial_product_bits(m) == partial_product_bits(m.swapped()) == bits


def test_a_name_alone_earns_no_proxy():
    assert partial_product_bits(masking(2).replace(name="drum")) is None


def test_the_proxy_is_labelled():
    result = al.sweep(network(), ["drum:k=4", masking(2)], Closeness())
    assert [row.energy for row in result.rows] == [None, 1, 0.25, None]
    assert result.setup.energy.is_proxy
    assert repr(result).endswith("proxy (partial-product bits) relative to exact_int8")


def test_power_and_proxy_are_never_mixed():
    def energies(multipliers, **options):
        rows = rows_of(multipliers, **options)
        return rows["drum"].energy, rows["mask2"].energy

    given = ["drum", masking(2, power_mw=1)]
    assert energies(given) == (None, None)
    assert energies([*given, masking(0, power_mw=5), masking(0, power_mw=4)]) == (None, 0.25)
    assert energies(given, reference=masking(0, power_mw=2)) == (None, 0.5)
    assert energies(given, reference="exact_int8") == (0.25, None)
