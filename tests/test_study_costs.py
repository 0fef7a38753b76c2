"""Studies whose circuits are costed in one flow, and the warning when they are not."""

import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from toy_studies import LAYERS, MACS, Closeness, inputs, masking, network

import approx_linear as al
from approx_linear.study.candidates import gather

QUIET = {"store": False, "progress": False}
MINE = "module mine(input signed [3:0] x, w, output [7:0] p); assign p = x * (w | 4'sd1); endmodule"
ROUGH = "truncated:bits=4,columns=2"


def sweep(multipliers, **options):
    return al.sweep(network(), multipliers, Closeness(), **QUIET, **options)


def test_one_flow_replaces_the_stated_costs_and_adds_narrower_exact_rows():
    mine = al.load(MINE, power_mw=99)
    table = al.Multiplier.from_table(mine.table(), True, name="mask1", power_mw=0.1)
    with pytest.warns(UserWarning, match="the energy of mask1 is unknown: .* has no gates"):
        result = sweep([mine, ROUGH, table], synthesize=True)
    rows = {row.name: row for row in result.rows[1:]}
    assert [n for n in rows if rows[n].is_baseline] == ["exact_int4", "exact_int3", "exact_int2"]
    assert rows.pop("mask1").energy is None
    unit = al.synthesize("exact_int4").energy
    for row in rows.values():
        assert row.cost == al.synthesize(row.multiplier)
        assert row.energy == pytest.approx(row.cost.energy / unit)
    assert "generic cells, under uniform operands, relative to exact_int4" in str(result)
    assert pickle.loads(pickle.dumps(result)).setup.energy.of(mine) == rows["mine"].energy


def test_circuits_with_equal_products_keep_their_own_costs():
    plain = al.multiplier("exact_uint3")
    guarded = plain.skip_zeros()
    assert plain == guarded
    rows = sweep([plain, guarded], synthesize=True, reference=guarded).rows[-2:]
    assert [row.cost for row in rows] == [al.synthesize(plain), al.synthesize(guarded)]
    assert rows[0].energy != rows[1].energy == 1


def test_adders_are_synthesised_with_the_multipliers():
    head = "module add(input [7:0] a, b, output [8:0] s); assign s = "
    circuit = al.load_adder(head + "(a & 248) + (b & 248) | (a | b) & 7; endmodule", power_mw=99)
    model = al.load_adder("int add(uint8_t a, uint8_t b) { return a + b; }")
    adders = {"circuit": circuit, "model": model, "half": "float:format=float16"}
    adders |= {text: text for text in ("wrap:bits=12", "saturate:bits=12", "loa:low=6")}
    given = {name: al.Arithmetic("exact_int4", accumulator=a) for name, a in adders.items()}
    with pytest.warns(UserWarning, match="the energy of model, half is unknown: .* no gates"):
        result = sweep(given, synthesize=True)
    rows = {row.name: row for row in result.rows}
    energy = {name: row.energy for name, row in rows.items()}
    assert "multiplier and adder synthesised" in result.setup.energy.label
    assert (energy["model"], energy["half"], energy["exact_int4"]) == (None, None, 1)
    alone = rows["wrap:bits=12"].cost.energy / result.setup.energy.unit
    assert rows["wrap:bits=12"].cost == al.synthesize("exact_int4")
    assert alone < energy["wrap:bits=12"] < energy["saturate:bits=12"]
    assert energy["wrap:bits=12"] < energy["loa:low=6"] < energy["circuit"] < 1
    assert "adders are not counted" in str(sweep(given["half"], synthesize=True))


def test_a_model_with_formats_of_its_own_gets_narrower_rows_too():
    model = al.convert(network(), al.Arithmetic("exact_int4", weight_format="int4"))
    rows = al.sweep(model, ROUGH, Closeness(), synthesize=True, **QUIET).rows
    assert {row.multiplier.bits for row in rows[1:]} == {(4, 4), (3, 3), (2, 2)}


def test_a_search_charges_each_layer_its_own_switching(tmp_path):
    pytest.importorskip("pymoo")
    model = network()
    options = {"example": inputs()[:1], "max_drop": 0.3, "budget": 30, **QUIET}
    found = al.search(
        model, [ROUGH], Closeness(), synthesize=True, workload=iter([inputs()]), **options
    )
    assert not any(isinstance(module, al.nn.ApproxModule) for module in model.modules())

    def by_layer(name):
        exact = f"exact_int{al.multiplier(name).bits[0]}"
        seen = al.workload(al.convert(network(), exact), [inputs()], progress=False)
        return {n: MACS[n] * al.synthesize(name, workload=seen[n]).energy for n in LAYERS}

    spent = {name: by_layer(name) for name in (ROUGH, "exact_int4", "exact_int3", "exact_int2")}
    unit = sum(spent["exact_int4"].values())
    assert any(len(set(point.names)) > 1 for point in found.points)
    for point in found.points:
        expected = sum(spent[name][layer] for layer, name in found.names(point).items()) / unit
        assert point.energy == pytest.approx(expected, rel=0.02)
    energy, exact = found.setup.energy, al.multiplier("exact_int4")
    assert energy.of(exact, "3") < 0.8 * energy.of(exact, "0")  # It follows a ReLU.

    files = found.to_verilog(tmp_path / "rtl")
    assert {al.load(file) for file in files} == {found.best.assignment[n] for n in LAYERS}
    assert "Chosen for 0 (int" in "".join(file.read_text() for file in files)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"workload": [torch.ones(1, 8)]}, ValueError, "pass synthesize=True too"),
        ({"synthesize": 45}, TypeError, "liberty is 45"),
        ({"synthesize": True, "workload": al.Workload({})}, TypeError, "pass batches"),
        ({"synthesize": True, "reference": masking(1)}, ValueError, "the reference has no cost"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        sweep(ROUGH, **options)


def test_costs_of_two_technologies_never_mix_in_silence():
    exact = masking(0).replace(power_mw=0.4, technology="PDK45")
    mine = masking(2).replace(power_mw=0.42)
    for label, words in ("PDK180", "PDK180"), (None, "none stated"):
        with pytest.warns(UserWarning, match=f"PDK45 for mask0; {words} for mask2"):
            sweep([exact, mine.replace(technology=label)])
    with pytest.warns(UserWarning, match="mask2 takes 6.4 times the power of the exact mask0"):
        sweep([masking(0, power_mw=0.4), masking(2, power_mw=2.56)])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        sweep([exact, mine.replace(technology="PDK45"), masking(3)])
        sweep([masking(0, power_mw=0.4), mine])


def test_an_adder_of_another_technology_is_pointed_out():
    exact = masking(0).replace(power_mw=0.4, technology="PDK 45")
    source = "// PDK180_PWR = 0.5 mW\nint add(uint8_t a, uint8_t b) { return a + b; }"
    adder = al.load_adder(source)
    assert pickle.loads(pickle.dumps(adder.swapped())).technology == "PDK180"
    assert al.load_adder(source, power_mw=0.1).technology is None
    with pytest.warns(UserWarning, match="PDK 45 for mask0; PDK180 for add"):
        sweep(al.Arithmetic(exact, accumulator=adder))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        sweep(al.Arithmetic(exact, accumulator="wrap:bits=30,power_mw=0.1,technology=PDK45"))


def test_a_technology_stays_with_its_costs(tmp_path):
    m = al.multiplier(ROUGH).replace(power_mw=0.1, technology="PDK45")
    m.save(tmp_path / "m.npz")
    al.Assignment({"fc": m}).save(tmp_path / "a.json")
    stored = al.load(Path(__file__).parent / "data" / "technology_v2.npz")
    assert (stored, stored.technology) == (al.multiplier("exact_uint2"), "PDK45")
    copies = al.load(tmp_path / "m.npz"), al.Assignment.load(tmp_path / "a.json")["fc"]
    for copy in (*copies, pickle.loads(pickle.dumps(m)), m.swapped(), m.replace(name="other")):
        assert (copy.technology, copy.power_mw) == ("PDK45", 0.1)
    assert m.replace(power_mw=2).technology is None
    assert '"version": 2' in bytes(np.load(tmp_path / "m.npz")["header"]).decode()


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("drum:k=3..4", ["drum:k=3", "drum:k=4"]),
        ("drum:bits=3|5,k=3..4", ["drum:bits=3,k=3", "drum:bits=5,k=3", "drum:bits=5,k=4"]),
        ("drum:k=2..3; weight_format=int4", [f"drum:k={k}; weight_format=int4" for k in (2, 3)]),
        (
            "builtins:bits=2..3",
            [
                *("exact_int2", "truncated:columns=1,bits=2", "mitchell:bits=2", "kulkarni:bits=2"),
                *("exact_int3", "truncated:columns=1,bits=3", "truncated:columns=2,bits=3"),
                *("mitchell:bits=3", "kulkarni:bits=3"),
            ],
        ),
    ],
)
def test_a_range_stands_for_every_multiplier_in_it(text, names):
    assert [(c.name, c.error) for c in gather(text)] == [(name, None) for name in names]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("drum:k=5..3", "stands for 0 multipliers"),
        ("drum:k=2..99999999999", "at most 1000"),
        ("drum:n=2..3", "has no parameter 'n'"),
        ("builtins:width=4", "has no parameter 'width'"),
    ],
)
def test_a_bad_range_is_one_row_with_its_error(text, message):
    (candidate,) = gather(text)
    assert message in candidate.error


def test_a_design_takes_ranges_of_its_parameters(tmp_path):
    body = "(input [2:0] x, w, output [5:0] p); assign p = x * w + K; endmodule"
    (tmp_path / "mine.v").write_text(f"// PDK45_PWR = 1 mW\nmodule mine #(parameter K = 0) {body}")
    (plain,) = gather(tmp_path)
    assert (plain.value.power_mw, plain.value.technology) == (1, "PDK45")
    for place in tmp_path, tmp_path / "mine.v":
        found = gather(f"{place}:K=0..1")
        assert [(c.name, c.value(2, 3), c.value.power_mw) for c in found] == [
            ("mine:K=0", 6, None),
            ("mine:K=1", 7, None),
        ]
    for text, message in ("K=0,L=1", "has the parameter L"), ("K=0,K=1", "set each once"):
        assert message in gather(f"{tmp_path}:{text}")[0].error


def test_a_sheet_states_the_technology(tmp_path):
    for name in "ab":
        masking(1).save(tmp_path / f"{name}.npy")
    (tmp_path / "ours.csv").write_text("name,power_mw,Technology\na,2.5,180 nm\n")
    (tmp_path / "theirs.csv").write_text("name,PDK45_PWR (mW)\nb,0.4\n")
    assert [c.value.technology for c in gather(tmp_path)] == ["180 nm", "PDK45"]
