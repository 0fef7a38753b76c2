"""Tables as MATLAB, Excel and testbenches leave them."""

import numpy as np
import pytest

import approx_linear as al

M = al.Multiplier.from_function(lambda x, w: (x & 6) * w, 3, False)
TABLE = M.table().numpy()
PAIRS = [(x, w, int(TABLE[x, w])) for x in range(8) for w in range(8)]


def test_matlab(tmp_path):
    savemat = pytest.importorskip("scipy.io").savemat
    file = tmp_path / "m.mat"
    savemat(file, {"i": 8, "note": "mine" * 9, "P": TABLE.astype(float)}, do_compression=True)
    assert al.load(file) == M
    savemat(file, {"P": TABLE, "Q": TABLE.T})
    with pytest.raises(ValueError, match="pass key= with one of 'P', 'Q'"):
        al.load(file)
    assert al.load(file, key="Q") == M.swapped()
    file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(ValueError, match="MATLAB file cannot be read"):
        al.load(file)
    file.write_bytes(b"MATLAB 7.3 MAT-file".ljust(600))
    with pytest.raises(ValueError, match="-v7"):
        al.load(file)


@pytest.mark.parametrize("version", ["4", "5"])
@pytest.mark.parametrize("array", [TABLE, np.array(PAIRS[::-1]), np.array(PAIRS).T])
def test_matlab_grids_and_triples_of_either_version(tmp_path, version, array):
    savemat = pytest.importorskip("scipy.io").savemat
    savemat(tmp_path / "m.mat", {"i": 8, "P": array.astype(float)}, format=version)
    assert al.load(tmp_path / "m.mat") == M


def test_matlab_text(tmp_path):
    np.savetxt(tmp_path / "m.mat", TABLE)  # As from save -ascii.
    assert al.load(tmp_path / "m.mat") == M


def test_matlab_containers_are_named(tmp_path):
    savemat = pytest.importorskip("scipy.io").savemat
    file, cell = tmp_path / "m.mat", np.empty(1, object)
    cell[0] = TABLE
    sparse = pytest.importorskip("scipy.sparse").csc_matrix(TABLE.astype(float))
    cases = ({"P": TABLE}, "struct.*'-struct', 's'"), (cell, r"cell.*s\{1}"), (sparse, r"full\(s")
    for value, message in cases:
        savemat(file, {"s": value})
        with pytest.raises(ValueError, match=message):
            al.load(file)
    savemat(file, {"settings": {"bits": 3}, "P": TABLE})
    assert al.load(file) == M


def test_an_array_of_triples(tmp_path):
    signed = al.multiplier("truncated:bits=3,columns=1")
    rows = [(x, w, int(signed(x, w))) for x in range(-4, 4) for w in range(-4, 4)]
    np.save(tmp_path / "m.npy", rows)
    assert al.load(tmp_path / "m.npy") == signed
    np.save(tmp_path / "m.npy", rows[:-1])
    with pytest.raises(ValueError, match="x = 3, w = 3 is missing"):
        al.load(tmp_path / "m.npy")


def test_excel(tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    grid = book.create_sheet("grid")
    for row in ["My products"], [], [None, "x\\w", *range(8)]:
        grid.append(row)
    for x in range(8):
        grid.append([None, x, *TABLE[x].tolist()])
    book.create_sheet("Read me").append(["Made with version 2 of the bench"])
    book.save(file := tmp_path / "m.xlsx")
    assert al.load(file) == M
    listed = book.create_sheet("list")
    for row in ("w", "x", "remark", "product"), *((w, x, "so so", p) for x, w, p in PAIRS):
        listed.append(row)
    book.save(file)
    assert al.load(file, key="list") == M
    grid["E6"] = "=1+1"  # Never computed, so the file holds no result.
    book.save(file)
    with pytest.raises(ValueError, match="line 6.*missing"):
        al.load(file, key="grid")


@pytest.mark.parametrize(
    "line",
    [
        "Time={t} ns  B={w:2}  A={x:2}  Exact={e}  Approx={p} status: ok",
        "in1: {x:03b} in2: {w:03b} out: {p:06b}",
        "{x} x {w} = {p} (expected {e})",
    ],
)
def test_the_log_of_a_testbench(line, tmp_path):
    lines = [line.format(t=8 * x + w, x=x, w=w, p=p, e=x * w) for x, w, p in PAIRS]
    file = tmp_path / "run.log"
    file.write_text("\n".join(["VCD info: dumpfile a.vcd opened", *lines, "$finish called at 640"]))
    assert al.load(file) == M
    file.write_text("\n".join([*lines[:9], *lines[10:]]))
    with pytest.raises(ValueError, match="line 10.*x = 1, w = 1 is missing"):
        al.load(file)


def test_a_column_of_notes(tmp_path):
    notes = np.resize(['"off, by 2"', "", "exact"], len(PAIRS))
    rows = [f"{x},{w},{note},{p}" for (x, w, p), note in zip(PAIRS, notes, strict=True)]
    (tmp_path / "m.csv").write_text("\n".join(["a title", "x,w,note,product", *rows]))
    assert al.load(tmp_path / "m.csv") == M
