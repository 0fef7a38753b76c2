"""Accumulators in workloads, energy, the search, test vectors and the example."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from accumulation import lopsided
from hdl import needs_yosys
from test_vectors import EXAMPLES, TRUNCATED, needs_icarus, read, small_cnn
from toy_studies import MACS, Closeness, inputs, masking, network

import approx_linear as al
from approx_linear import reference

DATA = Path(__file__).parent / "data"
EXACT, MASKED = masking(0, power_mw=0.3), masking(6, power_mw=0.2)
# Each drops the low bit of its second operand.
ADDERS = {
    "extended": "input signed [4:0] a, b, output signed [5:0] s); assign s = a + (b & -5'sd2);",
    "no_carry": "input [9:0] a, b, output [9:0] s); assign s = a + (b & ~10'd1);",
}


def images(count=2):
    return torch.randn(count, 4, 5, 5, generator=torch.Generator().manual_seed(0))


def unit_layer(weights, **options):
    """Its codes are its values."""
    unit = al.Format("int8", scale=1.0)
    options = {"multiplier": "exact_int8", "input_format": unit, "weight_format": unit, **options}
    layer = al.ApproxLinear(len(weights), 1, **options)
    layer.weight.data = torch.tensor([weights])
    return layer


def test_the_width_is_that_of_the_running_sum_and_not_of_the_result(device, tmp_path):
    rows = torch.tensor([[100.0, 100, -100, -100], [1, 2, 3, 4], [-64, -64, 0, 0], [90, 90, 0, 0]])
    tried = ["saturate:bits=8", "wrap:bits=8", "saturate:bits=9"]
    layer, batches = unit_layer([1.0] * 4).to(device), rows.to(device).split(3)
    assert al.workload(layer, batches[:1], progress=False).sum_bits == {"": 9}
    assert al.workload(layer, [batches[0][1:]], progress=False).sum_bits == {"": 8}
    found = al.workload(layer, batches, accumulators=tried, progress=False)
    found.save(tmp_path / "workload.npz")
    for each in (found, al.Workload.load(tmp_path / "workload.npz")):
        assert [each.overflows(text)[""] for text in tried] == [0.5, 0.25, 0]
        assert "sums of 9 bits, 50.000% overflow saturate:bits=8" in repr(each)
    with pytest.raises(ValueError, match=r"pass accumulators=\['wrap:bits=7'\]"):
        found.overflows("wrap:bits=7")

    layer.accumulator = "saturate:bits=7,chunk=1"
    found = al.workload(layer, batches, progress=False)
    assert (found.sum_bits, found.overflows(layer.accumulator)) == ({"": 8}, {"": 0.5})


@pytest.mark.parametrize("order", ["channels_first", "channels_last"])
@pytest.mark.parametrize("m", ["mitchell", "exact_uint8", "drum:bits=12,k=4"])
def test_the_reported_width_is_the_least_that_changes_no_output(m, order):
    torch.manual_seed(0)
    layer, x = al.ApproxConv2d(4, 6, 3, multiplier=m, accumulator=f"exact:order={order}"), images()
    (bits,), exact = al.workload(layer, [x], progress=False).sum_bits.values(), layer(x)
    for width in (bits, bits - 1):
        layer.accumulator = f"saturate:bits={width},order={order}"
        assert torch.equal(layer(x), exact) == (width == bits)


def test_what_a_workload_cannot_say_of_sums():
    below = al.Multiplier.from_function(lambda x, w: x * w - 70_000, signed=False)
    layer, batches = al.ApproxLinear(8, 2, multiplier=below), [inputs()]
    assert al.workload(layer, batches, progress=False).sum_bits == {"": None}
    with pytest.raises(ValueError, match="no width to overflow"):
        al.workload(layer, batches, accumulators="loa:low=3")
    for found in (
        al.workload(layer, batches, sums=False),
        al.Workload.load(DATA / "workload_v1.npz"),
    ):
        with pytest.raises(ValueError, match="holds no sums"):
            found.sum_bits  # noqa: B018


def sweep(candidates, **options):
    return al.sweep(network(), candidates, Closeness(), store=False, progress=False, **options)


def test_energy_counts_the_adder_where_both_costs_are_known():
    candidates = {
        "plain": EXACT,
        "exact adder": al.Arithmetic(EXACT, accumulator="exact:power_mw=0.1"),
        "both": al.Arithmetic(MASKED, accumulator=lopsided(8).replace(power_mw=0.04)),
        "unknown adder": al.Arithmetic(MASKED, accumulator="loa:low=4"),
    }
    found = sweep(candidates)
    energies = {row.name: row.energy for row in found.rows if row.name in candidates}
    assert list(energies.values()) == [1, 1, pytest.approx(0.24 / 0.4), None]
    assert "of multiplier and adder, relative to plain with the adder exact" in str(found)

    found = sweep([EXACT, candidates["unknown adder"]])
    assert found.rows[-1].energy == pytest.approx(0.2 / 0.3)
    assert found.setup.energy.label.endswith("adders are not counted")


def test_the_baseline_of_a_modelled_sum_is_the_exact_sum():
    _, baseline, row = sweep(["exact_int8; accumulator=saturate:bits=12"]).rows
    assert baseline.is_baseline
    assert {a.accumulator for a in baseline.arithmetics} == {None}
    assert row.drop > 10 * baseline.drop


def test_stored_scores_tell_accumulators_apart(tmp_path):
    evaluate, adders = Closeness(), [lopsided(5), lopsided(5).swapped(), "wrap:bits=14"]
    scores = [
        al.sweep(network(), al.Arithmetic(EXACT, accumulator=a), evaluate, store=tmp_path / "s")
        .rows[-1]
        .score
        for a in adders
    ]
    assert len(set(scores)) == 3


def test_the_search_chooses_an_accumulator_for_each_layer(tmp_path):
    powers = {14: 0.1, 15: 0.2, 16: 0.3, 18: 0.5}
    accumulators = [f"saturate:bits={bits},power_mw={power}" for bits, power in powers.items()]
    options = {"example": inputs()[:1], "store": False, "progress": False, "max_drop": 0.05}
    with pytest.warns(UserWarning, match="leaves out"):  # A plain sum's adder has no known cost.
        best = al.search(
            network(), [EXACT], Closeness(), accumulators=[*accumulators, "exact"], **options
        ).best
    chosen = {layer: a.accumulator for layer, a in best.assignment.items()}
    assert len(set(chosen.values())) > 1
    power = sum(MACS[layer] * (0.3 + a.power_mw) for layer, a in chosen.items())
    assert best.energy == pytest.approx(power / sum(MACS.values()) / 0.8)
    best.assignment.save(tmp_path / "best.json")
    assert -Closeness()(al.convert(network(), tmp_path / "best.json")) == best.drop <= 0.05

    with pytest.warns(UserWarning, match="leaves the adders out"):
        al.search(network(), [EXACT], Closeness(), accumulators=["wrap:bits=20"], **options)


def test_an_assignment_holds_its_adder(tmp_path):
    assignment = al.Assignment({"0": al.Arithmetic("drum", accumulator=lopsided(8))})
    assignment.save(tmp_path / "a.json")
    assert al.Assignment.load(tmp_path / "a.json") == assignment


def test_vectors_hold_the_modelled_sums_in_their_order(tmp_path, device):
    a = al.Arithmetic(TRUNCATED, accumulator="saturate:bits=14,order=channels_last")
    layer = al.ApproxConv2d(4, 3, 5, bias=False, multiplier=a, per_channel=False).to(device)
    al.export_vectors(layer, "", images().to(device), tmp_path)
    x, w, sums, p = read(tmp_path)
    assert (p["FORMAT"], p["ADDER_BITS"]) == (2, 14)
    assert sums.equal(reference.int_linear(x, w, a))
    out = layer(images().to(device)).detach().cpu().flatten()
    assert (out / out[0] * sums[0, 0, 0]).round().long().equal(sums.flatten())


def simulate(folder, adder=None):
    files = [EXAMPLES / "vectors_tb.v", EXAMPLES / "truncated_weight.v"]
    files += [f"-DADDER={adder.stem}", adder] if adder else []
    files.sort(key=lambda item: not isinstance(item, str))
    build = ["iverilog", "-DMULTIPLIER=truncated_weight", "-o", "check", *files]
    subprocess.run(build, cwd=folder, check=True)
    return subprocess.run(["vvp", "check"], cwd=folder, capture_output=True, text=True).stdout


def export(accumulator, folder):
    model = small_cnn(al.Arithmetic(TRUNCATED, accumulator=accumulator))
    al.export_vectors(model, "0", images(1), folder)


@needs_icarus
@pytest.mark.parametrize(
    "text", ["wrap:bits=13,chunk=5", "saturate:bits=13,tree=4", "loa:low=5,chunk=8,tree=2"]
)
def test_the_testbench_models_the_built_in_adders(text, tmp_path):
    export(text, tmp_path)
    assert simulate(tmp_path).startswith("PASS")


@needs_icarus
@needs_yosys
@pytest.mark.parametrize("name", ["lower_or_adder", *ADDERS])
def test_the_testbench_checks_a_whole_mac(name, tmp_path):
    design = EXAMPLES / f"{name}.v"
    if name in ADDERS:
        design = tmp_path / design.name
        design.write_text(f"module {name}({ADDERS[name]} endmodule")
    adder = al.load_adder(design, tree=4)
    for each in (adder, adder.swapped()):
        export(each, tmp_path)
        assert simulate(tmp_path, design).startswith("PASS")
    assert "pass -DADDER" in simulate(tmp_path)
    wrong = tmp_path / "wrong" / design.name
    wrong.parent.mkdir()
    wrong.write_text(design.read_text().replace("] | b", "] ^ b").replace("a + (", "a - ("))
    assert "FAIL" in simulate(tmp_path, wrong)


@needs_icarus
def test_the_testbench_reads_the_second_format(tmp_path):
    shutil.copytree(DATA / "vectors_v2", tmp_path, dirs_exist_ok=True)
    assert simulate(tmp_path, EXAMPLES / "lower_or_adder.v").startswith("PASS: 4 sums of 5")


@needs_yosys
def test_an_adder_is_synthesized():
    rough = al.load_adder(EXAMPLES / "lower_or_adder.v")
    exact = al.load_adder("module m(input [7:0] a, b, output [8:0] s); assign s = a + b; endmodule")
    assert rough(*torch.tensor([[7, 4], [4, 200]])).tolist() == [15, 204]
    assert 0 < al.synthesize(rough).area < al.synthesize(exact).area
    with pytest.raises(ValueError, match="has no gates"):
        al.synthesize(lopsided(8))


def test_the_example_plots_both_families(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    import fashion

    data = images(16).view(-1)[: 2 * 784].view(2, 1, 28, 28), torch.tensor([0, 1])
    monkeypatch.setattr(fashion, "load", lambda *_: data)
    monkeypatch.setattr(fashion, "trained_cnn", lambda *_: fashion.CNN().eval())
    arguments = ["--bits", "16", "--epochs", "1", "--device", "cpu", "--out", f"{tmp_path}/w.png"]
    monkeypatch.setattr(sys, "argv", ["accumulator_width.py", *arguments])
    runpy.run_path(str(EXAMPLES / "accumulator_width.py"), run_name="__main__")
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if ":bits=" in line]
    assert [(row[0], len(row)) for row in rows] == [("saturate:bits=16", 3), ("wrap:bits=16", 3)]
    assert (tmp_path / "w.png").read_bytes().startswith(b"\x89PNG")
