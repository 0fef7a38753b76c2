"""Loading and saving: inference, array files, round trips, damage, limits and paths."""

import io
import os
import pickle
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import approx_linear as al

SIGNED = al.multiplier("perforated:rows=1")
UNSIGNED = al.multiplier("perforated:rows=1,signed=false")
SMALL = al.multiplier("perforated:rows=1,bits=3x4")
SIGNS = [(False, False), (True, True), (False, True), (True, False)]
MIXED = [al.Multiplier.from_function(lambda x, w: x * (w & ~1), (5, 4), s) for s in SIGNS[2:]]

COMPLETE = ["m.npz", "m.pt", "m.safetensors"]
# A file name, its layout, and the order in which it lists signed operands.
LAYOUTS = [
    *((name, None, None) for name in [*COMPLETE, "m.csv", "m.tsv"]),
    ("m.txt", "tram", None),
    ("m.txt", None, "offset"),
    ("m.txt", "approxflow", "offset"),
    ("m.npy", None, "twos_complement"),
    ("m.h", None, "twos_complement"),
    ("m.h", "transaxx", "twos_complement"),
    ("M.BIN", None, "twos_complement"),
]


def saved(m, folder, name, layout=None):
    m.save(folder / name, layout)
    return folder / name


def npy(folder, array):
    np.save(folder / "m.npy", array)
    return folder / "m.npy"


def with_everything(m):
    slopes = torch.arange(2 * m.table().numel()).view(2, *m.table().shape) / 16
    return m.with_gradients(*slopes).replace(name="mine µ", power_mw=0.3, area_um2=70, delay_ns=1.5)


def assert_same_in_everything(one, other):
    assert one == other
    for field in ("name", "power_mw", "area_um2", "delay_ns"):
        assert getattr(one, field) == getattr(other, field)
    torch.testing.assert_close(one.gradients, other.gradients, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "signed", "mae", "products"),
    [
        ("tfapprox_mul8u_2AC.bin", False, 24.53125, {(100, 77): 7712, (77, 100): 7652}),
        ("approxflow_heam.txt", False, 136.8935546875, {(100, 77): 7904, (77, 100): 7936}),
        ("approxflow_kmap.csv", False, 903.125, {(3, 200): 472}),
        ("approxtorch_mul8s_1KR6.txt", True, 33.28125, {(3, -56): -112, (-56, 3): -168}),
        ("adapt_mul8s_1KR6.h", True, 33.28125, {(3, -56): -112, (-56, 3): -168}),
        ("tram_mul8s_1KV9.txt", True, 4.25, {(-1, -1): -16}),
    ],
)
def test_files_of_other_tools_give_their_values(reference_folder, name, signed, mae, products):
    m = al.load(reference_folder / "formats" / name)
    assert (m.name, m.signed, m.bits, m.metrics().mae) == (Path(name).stem, signed, (8, 8), mae)
    assert {pair: m(*pair).item() for pair in products} == products


@pytest.mark.parametrize("name", ["tfapprox_mul8u_2AC.bin", "approxtorch_mul8s_1KR6.txt"])
def test_files_of_other_tools_are_written_as_they_write_them(reference_folder, tmp_path, name):
    file = reference_folder / "formats" / name
    assert saved(al.load(file), tmp_path, name).read_bytes() == file.read_bytes()


def test_the_mantissa_table_of_approxtrain(reference_folder, tmp_path):
    file = reference_folder / "formats" / "approxtrain_MIT_7.bin"
    m = al.load(file)
    assert (m(1.5, 1.5), m(1.25, -3.0)) == (2.0, -3.5)
    assert m == al.multiplier("float_mitchell:mantissa=7")
    assert saved(m, tmp_path, "m.bin").read_bytes() == file.read_bytes()


def test_every_published_table_is_inferred(reference_folder, circuits):
    file = reference_folder / "multipliers" / "evoapprox8.npz"
    for name, m in circuits.items():
        assert al.load(file, key=name, signed=None if m.table().any() else False) == m


@pytest.mark.parametrize("bits", ["2", "3x2", "4x8", "8x5", "8"])
@pytest.mark.parametrize("signs", SIGNS, ids=str)
def test_widths_signs_and_order_are_inferred(tmp_path, bits, signs):
    m = al.multiplier(f"mitchell:bits={bits},signed={signs}")
    table = m.table().numpy()
    ascending = np.roll(table, np.array(table.shape) // 2 * signs, (0, 1))
    for array in (table, ascending, ascending.ravel(), table[None], np.asfortranarray(table)):
        for dtype in ("i2", ">u2", "u4", "f4"):
            assert al.load(npy(tmp_path, array.astype(dtype))) == m


@pytest.mark.parametrize("dtype", ["<u2", ">u2", "<i4", "<i8"])
def test_raw_products_of_any_size(tmp_path, dtype):
    for m in (SIGNED, UNSIGNED, SMALL, *MIXED):
        m.table().numpy().astype(dtype).tofile(tmp_path / "m.bin")
        assert al.load(tmp_path / "m.bin") == m


def test_an_unclear_table_asks_for_what_is_missing(tmp_path):
    file = npy(tmp_path, np.zeros((16, 16)))
    with pytest.raises(ValueError, match="pass signed=True or signed=False"):
        al.load(file)
    with pytest.raises(ValueError, match="pass order="):
        al.load(file, signed=True)
    assert not al.load(file, signed=False).signed
    assert al.load(file, order="offset").signed
    with pytest.raises(ValueError, match="pass bits="):
        al.load(npy(tmp_path, np.zeros(128)), signed=False)


@pytest.mark.parametrize("name", ["m.npy", "m.npz"])
def test_an_override_wins_with_a_warning(tmp_path, name):
    file = saved(SIGNED, tmp_path, name)
    with pytest.warns(UserWarning, match="far nearer .* signed=True, order='twos_complement'"):
        assert torch.equal(al.load(file, signed=False).table(), SIGNED.table())
    with pytest.warns(UserWarning, match="far nearer"):
        assert al.load(file, order="offset")(-128, -128) == SIGNED(0, 0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert al.load(file, signed=True, order="twos_complement", bits=8) == SIGNED


def test_mixed_signs_are_inferred_only_if_clearly_nearest(tmp_path):
    """Each table lies between the exact signed products and the exact mixed ones."""
    x, w = np.meshgrid(np.arange(16), np.fft.fftfreq(16, 1 / 16), indexing="ij")
    for share, signs in (0.125, (True, True)), (0.875, (False, True)):
        table = np.where(x < 8, x, x - 16 + 16 * share) * w
        assert al.load(npy(tmp_path, table)).signs == signs
    with pytest.raises(ValueError, match="or a pair of them"):
        al.load(npy(tmp_path, np.where(x < 8, x, x - 8) * w))


@pytest.mark.parametrize("name", ["m.npy", "m.npz", "m.csv"])
def test_one_sign_for_a_mixed_table_is_obeyed_with_a_warning(tmp_path, name):
    with pytest.warns(UserWarning, match=r"far nearer .* signed=\(False, True\)"):
        assert al.load(saved(MIXED[0], tmp_path, name), signed=False).signs == (False, False)


def test_offset_order_shifts_only_the_signed_operand(tmp_path):
    m = al.Multiplier.from_function(lambda x, w: x * w, 2, (False, True))
    lines = saved(m, tmp_path, "m.txt", "approxflow").read_text().splitlines()
    assert lines == ["0 0 0 0", "-2 -1 0 1", "-4 -2 0 2", "-6 -3 0 3"]
    assert saved(m, tmp_path, "m.csv").read_text().startswith("x\\w,-2,-1,0,1\n0,0,0,0,0\n1,-2,")


def test_a_layout_that_cannot_hold_a_mixed_table_is_named(tmp_path):
    m = al.Multiplier.from_function(lambda x, w: 2 * x * w, 8, (False, True))
    for layout, message in ("tfapprox", "TFApprox's .* int16"), ("approxtrain", "ApproxTrain's"):
        with pytest.raises(ValueError, match=message):
            m.save(tmp_path / "m.bin", layout)
    assert not list(tmp_path.iterdir())


def test_gradient_tables_of_mixed_signs_load_back_from_triples(tmp_path):
    for m in map(with_everything, MIXED):
        loaded = al.load(saved(m, tmp_path, "m.txt", "tram"))
        torch.testing.assert_close(loaded.gradients, m.gradients, rtol=0, atol=0)


def test_wrong_arguments(tmp_path):
    file = saved(SMALL, tmp_path, "m.npy")
    with pytest.warns(UserWarning, match=r"far nearer .* bits=\(3, 4\)"):
        assert al.load(file, bits=(4, 3), order="offset").bits == (4, 3)
    with pytest.raises(ValueError, match="needs 65536 products, but there are 128"):
        al.load(file, bits=8)
    with pytest.raises(ValueError, match="'twos_complement' .* 'offset'"):
        al.load(file, order="ascending")
    with pytest.raises(FileNotFoundError):
        al.load(tmp_path / "absent.csv")
    with pytest.raises(ValueError, match="a folder"):
        al.load(tmp_path)
    with pytest.raises(ValueError, match="no layout goes with the name 'm.xyz'"):
        SMALL.save(tmp_path / "m.xyz")
    with pytest.raises(ValueError, match="layout is 'excel'"):
        SMALL.save(file, "excel")
    with pytest.raises(ValueError, match="TFApprox's layout holds int16"):
        al.Multiplier.from_function(lambda x, w: 4 * x * w).save(file, "tfapprox")
    assert al.load(file) == SMALL
    assert list(tmp_path.iterdir()) == [file]


def test_arrays_by_name(tmp_path):
    table, file = SMALL.table(), tmp_path / "many.npz"
    np.savez(file, first=table, second=table.T)
    assert al.load(file, key="second") == SMALL.swapped()
    with pytest.raises(ValueError, match="2 arrays; pass key= with one of 'first', 'second'"):
        al.load(file)
    for content in (table.half(), torch.nn.Parameter(table.float()), {"lut": table, "epoch": 3}):
        torch.save(content, tmp_path / "m.pt")
        assert al.load(tmp_path / "m.pt") == SMALL
    with pytest.raises(ValueError, match=r"0.5 at \[0, 0\] is no product"):
        al.load(npy(tmp_path, table + 0.5))


def test_gradient_tables_follow_the_order_of_the_products(tmp_path):
    m = with_everything(SMALL)
    table, d_x, d_w = map(np.fft.fftshift, (m.table(), *m.gradients))
    np.savez(tmp_path / "m.npz", products=table, d_x=d_x, d_w=d_w)
    torch.testing.assert_close(al.load(tmp_path / "m.npz").gradients, m.gradients)


@pytest.mark.parametrize(("name", "layout"), [("m.npz", None), ("m.txt", "tram")])
def test_gradient_tables_in_a_file_reach_the_layer(tmp_path, name, layout):
    m = SMALL.with_gradients(torch.zeros(8, 16), torch.ones(8, 16))
    layer = al.ApproxLinear(5, 3, multiplier=saved(m, tmp_path, name, layout))
    x = torch.linspace(-1, 1, 10).view(2, 5).requires_grad_()
    layer(x).sum().backward()
    assert not x.grad.any()
    assert layer.weight.grad.any()


@pytest.mark.parametrize(("name", "layout", "order"), LAYOUTS)
def test_a_real_multiplier_loads_back_without_arguments(tmp_path, name, layout, order):
    for m in (SIGNED, UNSIGNED, SMALL, *MIXED):
        assert al.load(saved(m, tmp_path, name, layout)) == m


@pytest.mark.parametrize(("name", "layout", "order"), LAYOUTS)
def test_any_table_loads_back(tmp_path, name, layout, order):
    random = np.random.default_rng(1)
    for _ in range(20):
        signs, bits = SIGNS[random.integers(4)], tuple(random.integers(2, 6, 2))
        limits = np.iinfo(np.int32 if name != "M.BIN" else np.int16 if any(signs) else np.uint16)
        table = random.integers(limits.min, limits.max, 1 << np.array(bits), endpoint=True)
        m = al.Multiplier.from_table(table, signs)
        stated = {"signed": signs, "order": order, "bits": bits} if order else {}
        assert al.load(saved(m, tmp_path, name, layout), **stated) == m


@pytest.mark.parametrize("name", COMPLETE)
def test_our_own_format_keeps_everything(tmp_path, name):
    for m in (with_everything(SMALL), with_everything(MIXED[0]), al.multiplier("exact")):
        assert_same_in_everything(al.load(saved(m, tmp_path, name)), m)


@pytest.mark.parametrize("bits", range(1, 8))
def test_tables_of_mantissas_load_back(tmp_path, bits):
    mitchell = al.multiplier(f"float_mitchell:mantissa={bits}")
    assert al.load(saved(mitchell, tmp_path, "m.bin")) == mitchell
    noise = np.random.default_rng(bits).integers(256, size=(1 << bits, 1 << bits))
    m = al.Multiplier.from_mantissa_table(noise & (128 | (1 << bits) - 1), "float16")
    assert al.load(saved(m, tmp_path, "m.bin"), format="float16") == m
    assert al.load(saved(m, tmp_path, "m.npz")) == m


@pytest.mark.parametrize(
    ("name", "layout"), [("m.npy", None), ("m.csv", None), ("m.h", None), ("m.txt", "tram")]
)
def test_a_wide_table_loads_back(tmp_path, name, layout):
    m = al.multiplier("perforated:bits=12x4")
    assert al.load(saved(m, tmp_path, name, layout)) == m


@pytest.mark.parametrize("name", ["m.csv", "m.txt", "m.h", "m.npy", "m.bin"])
@pytest.mark.parametrize("multiplier", ["drum:bits=16", "lmul", "exact"])
def test_a_multiplier_without_a_table_needs_our_own_format(tmp_path, name, multiplier):
    with pytest.raises(ValueError, match=".npz file holds any multiplier"):
        al.multiplier(multiplier).save(tmp_path / name)


@pytest.mark.parametrize("name", ["drum:bits=16", "lmul:format=e4m3,subnormals=true"])
def test_our_own_format_keeps_wide_and_float_multipliers(tmp_path, name):
    m = al.multiplier(name).replace(power_mw=2.0)
    assert_same_in_everything(al.load(saved(m, tmp_path, "m.npz")), m)


@pytest.mark.parametrize(("version", "m"), [(1, SMALL), (2, MIXED[0])])
def test_each_version_of_our_format_stays_readable(version, m):
    loaded = al.load(Path(__file__).parent / "data" / f"multiplier_v{version}.npz")
    assert_same_in_everything(loaded, with_everything(m))


def test_a_later_version_is_refused(tmp_path):
    np.savez(tmp_path / "m.npz", header=np.frombuffer(b'{"version": 99}', np.uint8))
    with pytest.raises(ValueError, match="format 99.* upgrade"):
        al.load(tmp_path / "m.npz")


def damaged(data, random):
    start = int(random.integers(len(data) if random.integers(2) else min(len(data), 200)))
    stop = start + int(random.integers(1, 9))
    return [
        data[:start],
        data[:start] + data[stop:],
        data[:stop] + data[start:],
        data[:start] + random.bytes(stop - start) + data[stop:],
        data[:start] + bytes([random.choice(list(b'09-,;{}[]"#.ex\n'))]) + data[start + 1 :],
    ][random.integers(5)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "layout", "order"), LAYOUTS)
def test_damaged_bytes_give_an_error_or_a_multiplier(tmp_path, name, layout, order):
    file = saved(with_everything(SMALL), tmp_path, name, layout)
    data, random, messages = file.read_bytes(), np.random.default_rng(2), []
    for _ in range(150):
        file.write_bytes(damaged(data, random))
        try:
            m = al.load(file)
        except ValueError as error:
            messages.append(str(error))
        else:
            assert m.table().shape == (1 << m.bits[0], 1 << m.bits[1])
    assert messages
    for message in messages:  # Each names the file, and then what to do after a semicolon.
        assert file.name in message
        assert ";" in message


class MakesAFolder:
    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return os.mkdir, (self.folder,)


def test_no_pickled_code_runs(tmp_path):
    payload = MakesAFolder(tmp_path / "ran")
    torch.save({"table": payload}, tmp_path / "m.pt")
    (tmp_path / "bare.pt").write_bytes(pickle.dumps(payload))
    np.save(tmp_path / "m.npy", np.array([payload]))
    np.savez(tmp_path / "m.npz", table=np.array([payload]))
    for file in list(tmp_path.iterdir()):
        with pytest.raises(ValueError, match="never loaded|only tensors are loaded"):
            al.load(file)
    assert not (tmp_path / "ran").exists()


def test_what_is_too_large_is_refused_unread(tmp_path):
    with (tmp_path / "sparse.txt").open("wb") as file:
        file.truncate(1 << 30)
    with (tmp_path / "claim.npy").open("wb") as file:
        header = {"descr": "<i8", "fortran_order": False, "shape": (1 << 32, 1 << 32)}
        np.lib.format.write_array_header_1_0(file, header)
    torch.save(torch.zeros(1).expand(1 << 24, 1 << 24), tmp_path / "expanded.pt")
    for name, member in (("packed.npz", "table.npy"), ("packed.pt", "m/data.pkl")):
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(member, b"0")
            archive.getinfo(member).file_size = 1 << 40
        (tmp_path / name).write_bytes(packed.getvalue())
    for file in tmp_path.iterdir():
        with pytest.raises(ValueError, match="the limit is"):
            al.load(file)


@pytest.mark.parametrize("kind", [str, Path])
def test_a_path_stands_for_a_multiplier(tmp_path, device, kind):
    path = kind(saved(SIGNED, tmp_path, "m.csv"))
    x = torch.arange(-8, 8, dtype=torch.int8, device=device).view(2, 8)
    assert torch.equal(al.functional.int_linear(x, x, path), al.functional.int_linear(x, x, SIGNED))
    assert al.kernels(path, device) == al.kernels(SIGNED, device)
    assert al.ApproxLinear(2, 2, multiplier=path).multiplier == SIGNED
    assert al.convert(torch.nn.Sequential(torch.nn.Linear(2, 2)), path)[0].multiplier == SIGNED


@pytest.mark.parametrize("kind", [str, Path])
def test_a_path_stands_for_a_multiplier_under_compile(tmp_path, device, kind):
    path = kind(saved(SMALL, tmp_path, "m.csv"))
    x = torch.linspace(-1, 1, 10, device=device).view(2, 5)

    def product(multiplier):
        return al.functional.linear(x, x, multiplier=multiplier)

    assert torch.equal(
        torch.compile(product, backend="eager", fullgraph=True)(path), product(SMALL)
    )


def test_a_path_gives_what_the_file_holds_now(tmp_path):
    file = saved(SIGNED, tmp_path, "m.bin")
    assert al.multiplier(file) is al.multiplier(str(file))
    before = file.stat()
    SIGNED.swapped().save(file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert al.multiplier(file) == SIGNED.swapped()
    file.unlink()
    with pytest.raises(FileNotFoundError):
        al.multiplier(str(file))


def test_a_built_in_name_hides_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("drum", "mine"):
        SMALL.save(name, "csv")
    assert al.multiplier("drum").bits == (8, 8)
    assert al.multiplier("./drum") == al.multiplier("mine") == SMALL


def test_a_table_in_half_precision_is_pointed_out(tmp_path):
    table = al.multiplier("exact_int8").table()
    torch.save(table.bfloat16(), tmp_path / "m.pt")
    np.save(tmp_path / "m.npy", table.half().numpy())
    for name, limit in ("m.pt", 256), ("m.npy", 2048):
        with pytest.warns(UserWarning, match=f"rounds whole numbers beyond {limit}"):
            al.load(tmp_path / name)


def test_a_table_whose_operands_start_at_one_is_pointed_out(tmp_path):
    np.save(tmp_path / "from_one.npy", np.outer(range(1, 257), range(1, 257)) & ~15)
    with pytest.warns(UserWarning, match="operands from 1"):
        al.load(tmp_path / "from_one.npy")
