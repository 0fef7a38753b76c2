"""Test vectors, read back in Python and run under Icarus Verilog."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from layers import Network, both_signs, noisy, quantize, repeatable, values  # noqa: F401
from torch import nn

import approx_linear as al
from approx_linear import reference
from approx_linear.arithmetic.sums import fused_multiply_add
from approx_linear.formats.narrow_floats import NARROW_FLOATS

EXAMPLES = Path(__file__).parents[1] / "examples"
TRUNCATED = al.Multiplier.from_function(lambda x, w: x * (w & ~3), name="truncated_weight")
needs_icarus = pytest.mark.skipif(not shutil.which("iverilog"), reason="needs Icarus Verilog")


def parameters(folder):
    pairs = re.findall(r"^localparam (\w+) = (\d+);$", (folder / "vectors.vh").read_text(), re.M)
    return {name: int(value) for name, value in pairs}


def read(folder):
    """The codes x[G, M, K] and w[G, N, K], the sums [G, M, N] and the parameters."""
    p = parameters(folder)

    def words(name, shape, bits, signed):
        found = torch.tensor([int(word, 16) for word in (folder / name).read_text().split()])
        assert int(found.max()) < 1 << bits
        return (found - signed * (found >> (bits - 1) << bits)).view([p[axis] for axis in shape])

    x = words("x.hex", "GMK", p["X_BITS"], p["SIGNED"])
    w = words("w.hex", "GNK", p["W_BITS"], p["SIGNED"])
    return x, w, words("sums.hex", "GMN", p["SUM_BITS"], 1), p


def simulate(folder, design=EXAMPLES / "truncated_weight.v"):
    build = ["iverilog", f"-DMULTIPLIER={design.stem}", "-o", "check", EXAMPLES / "vectors_tb.v"]
    subprocess.run([*build, design], cwd=folder, check=True)
    return subprocess.run(["vvp", "check"], cwd=folder, capture_output=True, text=True)


def small_cnn(m):
    conv = nn.Conv2d(4, 6, 3, stride=2, padding=1, groups=2)
    return al.convert(nn.Sequential(conv, nn.ReLU(), nn.Flatten(), nn.Linear(54, 3)), m)


@pytest.mark.parametrize(
    "m", [noisy(True), noisy(False), "drum:k=4,bits=16"], ids=["signed", "unsigned", "wide"]
)
@pytest.mark.parametrize("frozen", [False, True])
def test_a_linear_layer_gives_its_codes_and_sums(m, frozen, tmp_path, device):
    layer, input = al.ApproxLinear(7, 3, multiplier=m).to(device), values(2, 5, 7, device=device)
    m, weight = layer.multiplier, layer.weight.detach().cpu().clone()
    layer.ranges = (-1, 2)
    if frozen:
        al.freeze(layer).weight.data.neg_()
    al.export_vectors(layer, "", input, tmp_path / "new")
    x, w, sums, _ = read(tmp_path / "new")
    rows = input.cpu().view(10, 7)
    assert x[0].equal(quantize(rows, m.bits[0], m.signed, 0, layer.ranges.cpu()).codes)
    assert w[0].equal(quantize(weight, m.bits[1], m.signed, 1).codes)
    assert sums.equal(reference.int_linear(x, w, m))


@both_signs
@pytest.mark.parametrize("per_token", [False, True])
def test_a_convolutions_sums_give_its_output(m, per_token, tmp_path, device):
    options = {"bias": False, "groups": 2, "multiplier": m, "per_token": per_token}
    layer = al.ApproxConv2d(4, 6, (3, 2), (2, 1), (2, 1), (1, 3), **options).to(device)
    input = values(2, 4, 5, 6, device=device)
    al.export_vectors(layer, "", input, tmp_path, max_rows=None)
    x, w, sums, p = read(tmp_path)

    def by_channel(t):
        return t.expand_as(sums).unflatten(1, (2, -1)).permute(1, 0, 3, 2).flatten(1, 2)

    q_x = quantize(input.cpu().flatten(2), m.bits[0], m.signed, int(per_token))
    q_w = quantize(layer.weight.cpu().flatten(1), m.bits[1], m.signed, 1)
    bracket = by_channel(sums) + p["K"] * q_x.zero_point * q_w.zero_point
    bracket -= q_w.zero_point * by_channel(x.sum(2, True)) + q_x.zero_point * by_channel(
        w.sum(2)[:, None]
    )
    assert layer(input).cpu().flatten(2).equal(q_x.scale * q_w.scale * bracket.float())


def test_rows_are_taken_from_first_to_last(tmp_path):
    model, input = small_cnn(TRUNCATED), values(3, 4, 5, 5)
    al.export_vectors(model, "0", input, tmp_path / "all", max_rows=None)
    al.export_vectors(model, "0", input, tmp_path / "few", max_rows=3)
    (x, _, sums, _), (few_x, _, few_sums, _) = read(tmp_path / "all"), read(tmp_path / "few")
    assert few_x.equal(x[:, [0, 13, 26]])
    assert few_sums.equal(sums[:, [0, 13, 26]])


def test_an_attention_product_has_a_group_for_each_head(tmp_path):
    al.export_vectors(Network(multiplier=noisy(True)), "attention.qk", values(3, 2, 4, 4), tmp_path)
    x, w, sums, _ = read(tmp_path)
    assert x.shape == w.shape == (6, 5, 2)
    assert sums.equal(reference.int_linear(x, w, noisy(True)))


def test_mistakes_are_named(tmp_path):
    model, input = al.convert(small_cnn(TRUNCATED), {"3": "exact"}), values(1, 4, 5, 5)
    for layer, batch, keywords, message in [
        ("conv", input, {}, "no converted layer; pass one of '0', '3'"),
        ("3", input, {}, "multiplies floats"),
        ("0", input * torch.nan, {}, "NaN or Inf"),
        ("0", input, {"max_rows": 0}, "max_rows is 0"),
        ("0", input, {"forward": lambda *_: None}, "never reached"),
    ]:
        with pytest.raises(ValueError, match=message):
            al.export_vectors(model, layer, batch, tmp_path, **keywords)
    assert not list(tmp_path.iterdir())


@needs_icarus
@pytest.mark.parametrize("layer", ["0", "3"], ids=["convolution", "linear"])
def test_the_testbench_passes_the_right_circuit_only(layer, tmp_path):
    model, input = small_cnn(TRUNCATED), values(2, 4, 5, 5)
    al.export_vectors(model, layer, input, tmp_path)
    right = simulate(tmp_path)
    assert (right.returncode, right.stdout[:4]) == (0, "PASS")
    for other in (TRUNCATED.swapped(), "exact_int8"):
        al.export_vectors(al.convert(model, other), layer, input, tmp_path)
        wrong = simulate(tmp_path)
        assert wrong.returncode != 0
        assert "FAIL" in wrong.stdout


@needs_icarus
def test_the_testbench_still_reads_the_first_format(tmp_path):
    shutil.copytree(Path(__file__).parent / "data" / "vectors_v1", tmp_path, dirs_exist_ok=True)
    assert simulate(tmp_path).stdout.startswith("PASS: 4 sums of 3 products")


@needs_icarus
def test_the_testbench_fails_without_its_files(tmp_path):
    al.export_vectors(small_cnn(TRUNCATED), "0", values(2, 4, 5, 5), tmp_path)
    for file in tmp_path.glob("*.hex"):
        file.unlink()
    assert "FAIL" in simulate(tmp_path).stdout


@needs_icarus
def test_the_testbench_takes_unsigned_operands_of_unequal_widths(tmp_path):
    design = tmp_path / "odd.v"
    design.write_text(
        "module odd(input [5:0] a, input [3:0] b, output [9:0] p); assign p = a * b | 1; endmodule"
    )
    m = al.Multiplier.from_function(lambda x, w: x * w | 1, (6, 4), signed=False)
    al.export_vectors(small_cnn(m), "0", values(2, 4, 5, 5), tmp_path)
    assert simulate(tmp_path, design).stdout.startswith("PASS")


@needs_icarus
@pytest.mark.parametrize("swapped", [False, True])
def test_a_recovered_layer_drives_the_real_circuit(swapped, tmp_path):
    model, input = small_cnn(TRUNCATED), values(2, 4, 5, 5)
    al.export_vectors(model, "0", input, tmp_path / "plain")
    al.recover(model, [input], swap=False)
    weight_map = model[0].adjustment.weight_map
    model[0].adjustment = al.nn.Adjustment(swapped, weight_map)
    al.export_vectors(model, "0", input, tmp_path)
    intended, (_, w, _, p) = read(tmp_path / "plain")[1], read(tmp_path)
    assert w.equal(weight_map[intended])
    assert not w.equal(intended)
    assert p["SWAPPED"] == swapped
    assert simulate(tmp_path).stdout.startswith("PASS")


def read_blocks(folder):
    """Every file's words in their shapes, with those of 32 bits as floats, and the parameters."""
    p, found = parameters(folder), {}
    shapes = {"x": "G M K", "w": "G N K", "sums": "G M N BLOCKS", "totals": "G M N"}
    for name, rows in (("x", "M"), ("w", "N")):
        shapes |= dict.fromkeys([f"{name}_scales", f"{name}_zero_points"], f"G {rows} BLOCKS")
    for name, shape in shapes.items():
        words = [int(word, 16) for word in (folder / f"{name}.hex").read_text().split()]
        found[name] = torch.tensor(words).view([p[axis] for axis in shape.split()])
        if name.endswith(("scales", "totals")) or (name == "sums" and p["FLOAT"]):
            found[name] = found[name].int().view(torch.float32)
        elif not p["FLOAT"]:
            bits = p["SUM_BITS" if name == "sums" else f"{name[0].upper()}_BITS"]
            found[name] -= found[name] >> bits - 1 << bits
    return found, p


IN_BLOCKS = al.Arithmetic(
    TRUNCATED,
    input_format="int8:block=4,asymmetric=true",
    weight_format="int5:block=8,asymmetric=true",
)


@pytest.mark.parametrize("accumulator", [None, "saturate:bits=12,order=channels_last"])
def test_blocks_and_their_scales_give_the_output(accumulator, tmp_path, device):
    a = IN_BLOCKS.replace(accumulator=accumulator)
    layer = al.ApproxConv2d(4, 6, 3, bias=False, groups=2, multiplier=a).to(device)
    input = values(1, 4, 4, 5, device=device)
    al.export_vectors(layer, "", input, tmp_path, max_rows=2)
    v, p = read_blocks(tmp_path)
    assert [p[name] for name in ("FORMAT", "G", "K", "BLOCK", "BLOCKS")] == [2, 2, 18, 4, 5]
    assert v["totals"].equal(layer(input).cpu().view(2, 3, 6).mT[:, [0, 5]])
    total = torch.zeros(2, 2, 3)
    for block, (x, w) in enumerate(zip(v["x"].split(4, 2), v["w"].split(4, 2), strict=True)):
        raw, x_scale, w_scale, x_zero, w_zero = (
            v[name][..., block, None]
            for name in ("sums", "x_scales", "w_scales", "x_zero_points", "w_zero_points")
        )
        assert raw[..., 0].equal(reference.int_linear(x, w, a))
        bracket = raw[..., 0] - x @ w.mT + (x - x_zero) @ (w - w_zero).mT
        total = fused_multiply_add(bracket.float(), x_scale * w_scale.mT, total)
    assert total.equal(v["totals"])


def test_floats_are_the_patterns_that_the_circuit_takes(tmp_path, device):
    layer, input = al.ApproxLinear(40, 3, bias=False).to(device), values(2, 40, device=device)
    fp4 = al.Format("mxfp4").quantize(layer.weight.cpu())
    numbers = NARROW_FLOATS["e2m1"].decode(torch.arange(16))
    table = al.Multiplier.from_float_table((numbers[:, None] * numbers).clamp(-9, 9), "e2m1")
    for m, w in [
        (table, fp4.codes),
        ("exact", fp4.codes),
        ("lmul:format=float16", numbers[fp4.codes.long()].half().view(torch.uint16)),
    ]:
        layer.multiplier = al.Arithmetic(m, input_format="nvfp4", weight_format="mxfp4")
        al.export_vectors(layer, "", input, tmp_path)
        v, _ = read_blocks(tmp_path)
        assert v["w"][0].equal(w.long())
        assert v["w_scales"][0].equal(fp4.scale[:, [0, 0, 1]])
        assert v["totals"][0].equal(layer(input).cpu())

    layer.multiplier = al.Arithmetic("lmul:format=bfloat16; accumulator=float:format=float16")
    al.export_vectors(layer, "", input, tmp_path)
    v, _ = read_blocks(tmp_path)
    assert v["x"][0].equal(input.cpu().bfloat16().view(torch.uint16).long())
    assert v["sums"][0, ..., 0].equal(layer(input).cpu())


@needs_icarus
@pytest.mark.parametrize("accumulator", [None, "loa:low=3,chunk=4,tree=2"])
def test_the_testbench_starts_again_in_each_block(accumulator, tmp_path):
    a = al.Arithmetic(TRUNCATED, weight_format="int8:block=7", accumulator=accumulator)
    al.export_vectors(small_cnn(a), "0", values(1, 4, 5, 5), tmp_path, max_rows=2)
    assert simulate(tmp_path).stdout.startswith("PASS: 36 sums")
    wrong = small_cnn(a.replace(multiplier="exact_int8"))
    al.export_vectors(wrong, "0", values(1, 4, 5, 5), tmp_path, max_rows=2)
    assert "FAIL" in simulate(tmp_path).stdout


@needs_icarus
@pytest.mark.parametrize("formats", ["", "; input_format=mxfp8; weight_format=nvfp4"])
def test_the_testbench_checks_a_multiplier_on_floats(formats, tmp_path):
    design, input = tmp_path / "float_mitchell_formatbfloat16.v", values(2, 4, 5, 5)
    al.multiplier("float_mitchell:format=bfloat16").save(design)
    for m, verdict in (("lmul", "FAIL"), ("float_mitchell", "PASS")):
        al.export_vectors(small_cnn(f"{m}:format=bfloat16{formats}"), "3", input, tmp_path)
        assert verdict in simulate(tmp_path, design).stdout
    for file in tmp_path.glob("*.hex"):
        file.unlink()
    assert "FAIL" in simulate(tmp_path, design).stdout


@needs_icarus
def test_the_testbench_reads_stored_blocks(tmp_path):
    shutil.copytree(
        Path(__file__).parent / "data" / "vectors_v2_blocks", tmp_path, dirs_exist_ok=True
    )
    assert simulate(tmp_path).stdout.startswith("PASS: 8 sums of 4 products")
    assert read_blocks(tmp_path)[0]["totals"].shape == (1, 2, 2)
