"""Tables as text: the spellings that people use, and where a fault is reported."""

import numpy as np
import pytest

import approx_linear as al
from approx_linear.toolchain import child

M = al.multiplier("perforated:rows=1,bits=6")  # Asymmetric, with products above 1000.
CODES = list(range(-32, 32))
ROWS = np.fft.fftshift(M.table()).tolist()
TRIPLES = [[x, w, ROWS[x + 32][w + 32]] for x in CODES for w in CODES]


def lines(rows=ROWS, separator=",", cell=str, end="\n"):
    return "".join(separator.join(map(cell, row)) + end for row in rows)


def labelled(corner, rows=ROWS, x=CODES, w=CODES):
    return [[*corner, *w], *([label, *row] for label, row in zip(x, rows, strict=True))]


def c_array(declaration="const short lut[64][64]", rows=ROWS, cell=str):
    body = "".join(f"  {{{', '.join(map(cell, row))}}},\n" for row in rows)
    return f"#ifndef LUT_H\n#define LUT_H\n{declaration} = {{\n{body}}};\n#endif\n"


def changed(rows, row, column, *cells):
    """The rows with one cell replaced by any number of cells."""
    return [[*r[:column], *cells, *r[column + 1 :]] if i == row else r for i, r in enumerate(rows)]


def shuffled(rows):
    return np.random.default_rng(0).permutation(rows).tolist()


def markdown(rows):
    head, *body = (f"| {' | '.join(map(str, row))} |\n" for row in rows)
    return "".join([head, "|:---:" * len(rows[0]) + "|\n", *body])


FLAT = [[product] for row in ROWS for product in row]
SPELLINGS = {
    "commas": lines(),
    "commas and spaces": lines(separator=" , "),
    "semicolons": lines(separator=";"),
    "tabs": lines(separator="\t"),
    "aligned": lines(separator=" ", cell="{:7}".format),
    "trailing separators": lines(end=",,\n"),
    "empty first column": lines([["", *row] for row in ROWS]),
    "CRLF": lines(end="\r\n"),
    "CR": lines(end="\r"),
    "no last line end": lines().rstrip(),
    "BOM": lines().encode("utf-8-sig"),
    "UTF-16": lines().encode("utf-16"),
    "UTF-16 without BOM": lines().encode("utf-16-be"),
    "UTF-16 without BOM, little-endian": ("Fläche\n" + lines(separator="|")).encode("utf-16-le"),
    "UTF-32": lines().encode("utf-32"),
    "title in another code page": ("# ログ表、\n" + lines()).encode("shift_jis"),
    "Windows dashes": lines().replace("-", "\N{EN DASH}").encode("cp1252"),
    "Windows title": ("Fläche 12 µm²\n" + lines()).encode("cp1252"),
    "blank lines": "\n\n" + lines(end="\n \n,,,\n"),
    "comments": "# 1 2\n% 3 4\n/* 5\n6 */\n" + lines(end=" // row 7\n") + "# 8",
    "title and footer": "6 x 6 bits, 2024\nsep=,\n\n" + lines() + "Exported on 1 May\n",
    "title of mostly numbers": "6 x 6\n" + lines(),
    "quotes": lines(cell='"{}"'.format),
    "decimal point": lines(cell="{:.1f}".format),
    "decimal comma": lines(separator=";", cell="{},000".format),
    "quoted decimal comma": lines(cell='"{},0"'.format),
    "grouped thousands": lines(cell='"{:,}"'.format),
    "grouped by spaces": lines(separator=";", cell=lambda v: f"{v:_}".replace("_", "\u202f")),
    "one grouped number": lines(changed(ROWS, 0, 0, '"1,024"')),
    "exponents": lines(cell="{:.6e}".format),
    "plus signs": lines(cell="{:+}".format),
    "hex": lines(cell=hex),
    "hex patterns": lines(cell=lambda v: f"0X{v & 0xFFFF:04X}"),
    "bare hex": lines(FLAT, cell=lambda v: f"{v & 0xFFF:03x}"),
    "unsigned patterns": lines(cell=lambda v: str(v & 0xFFFF)),
    "true minus": lines().replace("-", "\N{MINUS SIGN}"),
    "two's complement order": lines(M.table().tolist()),
    "one value a line": "product\n" + lines(FLAT),
    "numbered values": lines([[i, *row] for i, row in enumerate(FLAT)]),
    "one line": lines(FLAT, end=" "),
    "sixteen values a line": lines(np.reshape(ROWS, (-1, 16))),
    "nested lists": str(ROWS),
    "headers": lines(labelled(["x\\w"])),
    "headers, wordy corner": lines(labelled(["x / w"])),
    "headers, blank corner": lines(labelled([""]), separator="\t"),
    "headers, zero corner": lines(labelled([0])),
    "headers, weights down": lines(labelled(["w\\x"], np.transpose(ROWS))),
    "headers, weights down as B": lines(labelled(["B\\A"], np.transpose(ROWS))),
    "headers, descending": lines(labelled([""], np.flip(ROWS), CODES[::-1], CODES[::-1])),
    "headers of positions": lines(labelled([""], x=range(64), w=range(64))),
    "headers of values and positions": lines(labelled(["x\\w"], w=range(64))),
    "header row": lines([CODES, *ROWS]),
    "header column": lines(labelled([""])[1:]),
    "header of names": lines([[f"V{i}" for i in range(64)], *ROWS]),
    "markdown": markdown(labelled(["x \\ w"])),
    "triples": "INFO: Error rate: 0.5\nLUT for approximate multiplier:\n" + lines(TRIPLES, " "),
    "triples in any order": lines([["x", "w", "product"], *shuffled(TRIPLES)]),
    "triples repeated": lines(TRIPLES + TRIPLES[:5]),
    "triples of patterns": lines([[x & 63, w & 63, p & 0xFFF] for x, w, p in TRIPLES]),
    "triples of patterns and values": lines([[x & 63, w, p] for x, w, p in TRIPLES]),
    "triples, weight first": lines([["weight", "data", "p"], *([w, x, p] for x, w, p in TRIPLES)]),
    "triples beside exact products": lines(
        [["a", "b", "product", "approx_product"], *([x, w, x * w, p] for x, w, p in TRIPLES)]
    ),
    "triples, named columns": lines([r[::-1] for r in [["x", "W", "mine"], *TRIPLES]]),
    "triples, more columns": lines(
        [["", "a", "b", "error", "approx"]]
        + [[i, x, w, 0.5, p] for i, (x, w, p) in enumerate(TRIPLES)]
    ),
    "C array": c_array(),
    "C array for CUDA": c_array("const __device__ short lut [N][N]"),
    "C array with a function": c_array() + "int get(int x, int w) { return lut[x][w]; }\n",
    "C array in octal": c_array(cell=lambda v: f"{v:#o}L".replace("o", "")),
    "flat C array": f"int lut[] = {{\n{lines([ROWS[0][:5], np.ravel(ROWS)[5:]], end=',')}}};",
}


def load(tmp_path, content, name="table.csv", **arguments):
    file = tmp_path / name
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return al.load(file, **arguments)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_multiplier(tmp_path, spelling):
    name = "TABLE.H" if "C array" in spelling else "TABLE.CSV"
    assert load(tmp_path, SPELLINGS[spelling], name) == M


MIXED = al.Multiplier.from_function(lambda x, w: x * (w & ~1), 6, (False, True))
MIXED_ROWS = [[x * (w & ~1) for w in CODES] for x in range(64)]
MIXED_SPELLINGS = {
    "no headers": lines(MIXED_ROWS),
    "bare hex": lines(MIXED.table().view(-1, 1).tolist(), cell=lambda v: f"{v & 0xFFF:03x}"),
    "headers, blank corner": lines(labelled([""], MIXED_ROWS, range(64))),
    "headers, weights down": lines(labelled(["w\\x"], np.transpose(MIXED_ROWS), w=range(64))),
    "headers, descending": lines(
        labelled(["x\\w"], np.flip(MIXED_ROWS), range(64)[::-1], CODES[::-1])
    ),
    "headers in two's complement order": lines(
        labelled(["x\\w"], MIXED.table().tolist(), range(64), np.fft.ifftshift(CODES))
    ),
    "triples": lines(shuffled([[x, w, x * (w & ~1)] for x in range(64) for w in CODES])),
    "triples of patterns": lines([[x, w & 63, x * (w & ~1)] for x in range(64) for w in CODES]),
}


@pytest.mark.parametrize("spelling", MIXED_SPELLINGS)
def test_every_spelling_of_mixed_signs(tmp_path, spelling):
    assert load(tmp_path, MIXED_SPELLINGS[spelling]) == MIXED


FAULTS = {
    "empty cell": (lines(changed(ROWS, 4, 2, "")), "line 5, column 3: a cell is missing"),
    "empty first cell": (lines(changed(ROWS, 4, 0, "")), "line 5, column 1: a cell is missing"),
    "empty last cell": (lines(changed(ROWS, 4, 63, "")), "line 5, column 64: a cell is missing"),
    "empty between tabs": (lines(changed(ROWS, 4, 2, ""), "\t"), "line 5, column 3: a cell is mi"),
    "shifted cells": (lines(changed(ROWS, 4, 2, "", 7)), "line 5, column 3: a cell is missing"),
    "short row": (lines(changed(ROWS, 9, 5), " "), "line 10, column 64: .* 63 cells"),
    "short first row": (lines(changed(ROWS, 0, 5), " "), "line 1, column 64: .* 63 cells"),
    "short last row": (lines(changed(ROWS, 63, 5), " "), "line 64, column 64: .* 63 cells"),
    "long row": (lines(changed(ROWS, 9, 5, 1, 2)), "line 10, column 65: a cell is extra"),
    "fraction": ("title\n\n" + lines(changed(ROWS, 1, 3, 2.5)), "line 4, column 4: '2.5'"),
    "comma fraction": (lines(changed(ROWS, 1, 3, "2,5"), ";"), "line 2, column 4: '2.5'"),
    "word": (lines(changed(ROWS, 7, 7, "#N/A")), "line 8, column 8: '#N/A' is no number"),
    "word in the first row": (lines(changed(ROWS, 0, 0, "oops")), "line 1, column 1: 'oops'"),
    "extra word in the first row": (lines(changed(ROWS, 0, 0, "ca. 9")), "line 1, column 1: 'ca.'"),
    "sign inside": (lines(changed(ROWS, 3, 1, "1-2")), "line 4, column 2: '1-2'"),
    "sign alone": (lines(changed(ROWS, 3, 1, "-")), "line 4, column 2: '-'"),
    "many digits": (lines(changed(ROWS, 3, 1, 1 << 64)), "line 4, column 2: .* 32 bits"),
    "two columns of products": (
        lines([["x", "w", "product", "result"], *([x, w, x * w, p] for x, w, p in TRIPLES)]),
        "product, result could hold",
    ),
    "two arrays of one name": (c_array() + c_array(), "line 72 defines lut again"),
    "bad header": (lines(changed(labelled(["x\\w"]), 0, 4, "?")), "line 1, .* header row"),
    "no products": (lines([row[:2] for row in TRIPLES]), "line 1, column 3: a cell is missing"),
    "NaN": (lines(changed(ROWS, 63, 1, "nan")), "line 64, column 2: 'nan'"),
    "too large": (lines(changed(ROWS, 2, 2, 1 << 40)), "line 3, column 3: .* 32 bits"),
    "lost row": (lines(ROWS[1:]), "63 x 64 products"),
    "extra row": (lines(ROWS + ROWS[:1]), "line 1, column 1: .* one row more"),
    "wrong label": (lines(changed(labelled([""]), 9, 0, 5)), "first column should list"),
    "conflict": (lines([*TRIPLES, [-32, -30, 1]]), "line 4097, column 3: .* line 3 gave 960"),
    "lost triple": (lines(TRIPLES[:2] + TRIPLES[3:]), "line 3, .* x = -32, w = -30 is missing"),
    "stray operand": (lines([*TRIPLES, [0, 1 << 30, 0]]), "line 4097, column 2: .* -32 to 31"),
    "short triple": (lines(changed(TRIPLES, 6, 2), " "), "line 7, column 3: a cell is missing"),
    "fraction in a triple": (lines(changed(TRIPLES, 6, 2, 0.5)), "line 7, column 3: '0.5'"),
    "short C row": (c_array(rows=changed(ROWS, 2, 0)), "line 6, column 64: row 2 of lut has 63"),
    "lost C row": (c_array(rows=ROWS[1:]), r"line 66, .* lut\[64\]\[64\] ends after 4032"),
    "C expression": (c_array(rows=changed(ROWS, 2, 0, "2*3")), r"line 6, column 1: '2\*3'"),
    "cut C array": (c_array()[:-200], "not closed"),
    "huge C array": (c_array("int lut[4294967296][4294967296]"), "the limit is"),
    "empty": ("", "no rows of numbers"),
    "binary": (bytes(range(1, 256)) + bytes(9), "no text"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_with_its_place(tmp_path, fault):
    content, message = FAULTS[fault]
    with pytest.raises(ValueError, match=f"table.csv: .*{message}"):
        load(tmp_path, content)


def test_a_text_of_many_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr("approx_linear.formats.text._PIECE", 100)
    preamble = "A long preamble\n" * 50
    assert load(tmp_path, preamble + lines(TRIPLES, end="\n\n") + "\n" * 300 + "The end") == M
    with pytest.raises(ValueError, match="line 4051, column 3: 'x'"):
        load(tmp_path, preamble + lines(changed(TRIPLES, 4000, 2, "x")))


def test_one_of_several_c_arrays_is_chosen_by_key(tmp_path):
    text = c_array("int first[64][64]", np.transpose(ROWS)) + c_array("int second[64][64]")
    assert load(tmp_path, text, "two.h", key="first") == M.swapped()
    assert load(tmp_path, text, "two.h", key="second") == M
    with pytest.raises(ValueError, match="pass key= with one of 'first', 'second'"):
        load(tmp_path, text, "two.h")


def gradient_section(ordinal, rows):
    heading = f"LUT for the gradient of the approximate multiplier w.r.t. the {ordinal} operand:"
    return f"{heading}\n{lines(rows, ' ')}"


def test_gradient_sections_hold_sixteenths(tmp_path):
    first = gradient_section("first", [[x, w, 16 * w + 8] for x, w, _ in shuffled(TRIPLES)])
    second = gradient_section("second", [[x, w, 4 * x] for x, w, _ in TRIPLES])
    m = load(tmp_path, lines(TRIPLES, " ") + second + first)
    assert m == M
    assert [table[3, -7].item() for table in m.gradients] == [-6.5, 0.75]

    with pytest.raises(ValueError, match="one for the first and one for the second"):
        load(tmp_path, lines(TRIPLES, " ") + first)
    with pytest.raises(ValueError, match="line 8195, column 3: 'x' is no number"):
        load(tmp_path, lines(TRIPLES) + first + second.replace("-128", "x", 1))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_c_file_that_holds_only_an_array_is_never_compiled(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(child, "run", lambda *_: pytest.fail("a tool ran"))
    source = c_array("const short lut[64][64] __attribute__((aligned(64)))")
    (tmp_path / "lut.c").write_text(source, encoding=encoding)
    assert al.load(tmp_path / "lut.c") == M


@pytest.mark.parametrize("name", ["m.csv", "m.bin"])
def test_a_key_is_refused_where_no_array_has_a_name(tmp_path, name):
    M.save(tmp_path / name)
    with pytest.raises(ValueError, match="key is 'other'"):
        al.load(tmp_path / name, key="other")
