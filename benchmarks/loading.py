"""Times `load` on an 8-bit multiplier as each kind of table file, a C model and Verilog designs.

Every load is checked first. A circuit is timed with an empty cache, and then with its build cached.
With APPROX_LINEAR_REFERENCE, it also times the factoring of EvoApproxLib's tables.
"""

import importlib.util
import os
import shutil
import tempfile
from pathlib import Path

import torch
from circuits import published
from measure import milliseconds
from report import Table, Target, print_machine, print_targets

import approx_linear as al

CPU = torch.device("cpu")
SLOPES = torch.linspace(-128, 128, 2 << 16).view(2, 256, 256)
TABLE_FILES = {
    "Text grid": ("m.txt", None),
    "CSV with headers": ("m.csv", None),
    "Triples": ("m.txt", "tram"),
    "Triples with gradients": ("gradients.txt", "tram"),
    "C array": ("m.h", None),
    "Raw 16-bit": ("m.bin", None),
    "npy": ("m.npy", None),
    "npz": ("m.npz", None),
    "pt": ("m.pt", None),
}
C_MODEL = """#include <stdint.h>
int16_t model(int8_t x, int8_t w) { return x * (w & ~3); }
"""
VERILOG = """module model(input signed [7:0] x, w, output signed [15:0] p);
  assign p = x * $signed({w[7:2], 2'b00});
endmodule
"""
# On 32-bit integers, with dividers whose divisors are not constant.
BEHAVIOURAL = """module model(input signed [7:0] x, w, output reg signed [15:0] p);
  integer i, top, scaled;
  always @* begin
    top = 0;
    for (i = 0; i < 7; i = i + 1) if (x[i]) top = i;
    scaled = x * 2 ** top / 2 ** top * 256 / 256;
    p = scaled * ((w + 128) / 4 * 4 - 128) * (1 << top) / (1 << top);
  end
endmodule
"""


def expected() -> al.Multiplier:
    return al.Multiplier.from_function(lambda x, w: x * (w & ~3))


def check(file: Path) -> None:
    if al.load(file) != expected():
        raise SystemExit(f"{file.name} loads as another multiplier than it holds")


def table_files(folder: Path) -> Target:
    table, times = Table("Table files", "Layout", ["KiB", "ms"]), []
    for label, (name, layout) in TABLE_FILES.items():
        file = folder / name
        m = expected()
        (m.with_gradients(*SLOPES) if "gradients" in name else m).save(file, layout)
        check(file)
        times.append(milliseconds(lambda file=file: al.load(file), CPU, budget_ms=500))
        table.row(label, file.stat().st_size // 1024, times[-1])
    return Target("Table file, the slowest layout", max(times) / 1000, "s", 0.2, at_most=True)


def circuits(folder: Path) -> list[Target]:
    table, targets = Table("Circuits", "Kind", ["first ms", "cached ms"]), []
    has_yosys = importlib.util.find_spec("pyosys") or shutil.which("yosys")
    for label, name, source, has_tool in (
        ("C model", "model.c", C_MODEL, shutil.which("cc")),
        ("Verilog design", "model.v", VERILOG, has_yosys),
        ("Behavioural Verilog", "behavioural.v", BEHAVIOURAL, has_yosys),
    ):
        file, first, cached = folder / name, None, None
        file.write_text(source)

        def load_uncached(file: Path = file) -> None:
            os.environ["APPROX_LINEAR_CACHE"] = tempfile.mkdtemp(dir=folder)
            al.load(file)

        if has_tool:
            check(file)
            first = milliseconds(load_uncached, CPU)
            cached = milliseconds(lambda file=file: al.load(file), CPU)
        table.row(label, first, cached)
        targets.append(Target(f"{label}, first load", first and first / 1000, "s", 3, at_most=True))
    return targets


def factoring() -> Target:
    table, times = Table("Factoring", "Circuit", ["terms", "ms"]), []
    for name, m in published().items():
        products = m.table()
        codes = torch.arange(256).to(torch.int8 if m.signed else torch.uint8)[:, None]
        kernel = None if m.terms is None else "factored"
        if not torch.equal(al.functional.int_linear(codes, codes, m, kernel), products.int()):
            raise SystemExit(f"the factors of {name} do not give its table")

        def factor(products: torch.Tensor = products, signed: bool = m.signed) -> int | None:
            return al.Multiplier.from_table(products, signed).terms

        times.append(milliseconds(factor, CPU) / 1000)
        table.row(name, m.terms, 1000 * times[-1])
    return Target("Factoring, the slowest table", max(times, default=None), "s", 0.5, at_most=True)


def main() -> None:
    print_machine(CPU)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["APPROX_LINEAR_CACHE"] = folder
        print_targets([table_files(Path(folder)), *circuits(Path(folder)), factoring()])


if __name__ == "__main__":
    main()
