"""Cost sheets as people save them."""

import pytest

import approx_linear as al
from approx_linear.study.candidates import gather

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def folder(tmp_path):
    al.multiplier("exact_uint2").save(tmp_path / "mine.csv")
    return tmp_path


def costs(folder):
    (found,) = gather(folder)
    return found.error or (found.value.power_mw, found.value.area_um2, found.value.delay_ns)


@pytest.mark.parametrize(
    ("sheet", "encoding"),
    [
        ("Name,Power_mW,AREA_UM2,Delay_ns,MAE\nmine,0.21,1234,1.5,7\n", "utf-8-sig"),
        ("name;power_mw;area_um2;delay_ns\r\nmine;0,21;1.234;1,5\r\n", "cp1252"),
        (
            "Results\n\nDesign\tTotal power (µW)\tArea [µm²]\tdelay/ps\nmine\t210\t1 234\t1500",
            "utf-16",
        ),
        (
            'circuit,power,area (um^2),delay in ns\nmine.csv,2.1e-4 W,"1,234",1.5\nother,n/a\n',
            "ascii",
        ),
    ],
)
def test_separators_headings_and_units(sheet, encoding, folder):
    (folder / "costs.csv").write_bytes(sheet.encode(encoding))
    assert costs(folder) == (0.21, 1234, 1.5)


def test_a_workbook(folder):
    book = pytest.importorskip("openpyxl").Workbook()
    for row in ("Multiplier", "Leakage power (nW)", "Power (mW)"), ("mine", 3, 0.21):
        book.active.append(row)
    book.save(folder / "costs.xlsx")
    assert costs(folder) == (0.21, None, None)


@pytest.mark.parametrize("heading", ["area", "Area (LUTs)", "area saving %"])
def test_a_column_that_is_not_understood_is_named(heading, folder):
    (folder / "costs.csv").write_text(f"name,power_mw,{heading}\nmine,0.21,40\n")
    with pytest.warns(UserWarning, match="not understood.*area_um2") as caught:
        assert costs(folder) == (0.21, None, None)
    assert repr(heading) in str(caught[0].message)


def test_a_comma_that_could_be_either_is_not_guessed(folder):
    (folder / "costs.csv").write_text("name;area_um2\nmine;1,234\n")
    assert "'1,234 um2'" in costs(folder)


@pytest.mark.parametrize("name", ["capitals", "semicolons", "units"])
def test_the_reference_sheets(name, reference_folder):
    assert costs(reference_folder / "designs" / f"costs_{name}")[0] == 0.21


@pytest.mark.parametrize("heading", ["Architecture", ""])
def test_the_first_column_names_the_rows_under_any_heading(heading, folder):
    (folder / "costs.csv").write_text(f"{heading},Power (uW),area_um2\nmine,210,7\n")
    assert costs(folder) == (0.21, 7, None)


def test_a_row_that_just_misses_its_multiplier_is_pointed_out(folder):
    (folder / "costs.csv").write_text("name,power_mw\nMINE,0.21\ntheirs,0.4\n")
    with pytest.warns(UserWarning, match="mine has no costs, .* row 'MINE' names no multiplier"):
        assert costs(folder) == (None, None, None)
