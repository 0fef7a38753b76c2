"""A layer's codes and sums as `$readmemh` files, to check RTL against the emulation."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from approx_linear.analysis.codes import Codes, as_operand, codes_of
from approx_linear.analysis.passes import Passes
from approx_linear.arithmetic import Accumulator, Adder
from approx_linear.formats.files import write_files
from approx_linear.functional import int_linear
from approx_linear.models.batches import Forward
from approx_linear.multipliers import Multiplier
from approx_linear.nn import Adjustment, ApproxModule
from approx_linear.nn.observers import Observation

# Format 2 adds modelled sums. Exact ones are written in format 1, which every testbench reads.
_VERSION = 2


def export_vectors(
    model: nn.Module,
    layer: str,
    batch: Any,
    folder: str | os.PathLike[str],
    *,
    max_rows: int | None = 64,
    forward: Forward | None = None,
) -> None:
    """Runs the model on one batch, and writes what the named layer's first product multiplied.

    The folder gets `x.hex`, `w.hex`, `sums.hex` and `vectors.vh`, which docs/test-vectors.md
    describes. Of the product's rows, `max_rows` are taken at even steps, or with None all of them.
    """
    if max_rows is not None and max_rows < 1:
        raise ValueError(f"max_rows is {max_rows!r}; pass at least 1, or None for all")
    module, m, codes = _capture(Passes(model, [batch], forward=forward), layer)
    adjustment = module.adjustment or Adjustment()
    count = min(codes.rows, max_rows or codes.rows)
    rows = torch.arange(count, device=codes.w.device) * (codes.rows - 1) // max(1, count - 1)
    accumulator = module.arithmetic._modelled
    x, w = (codes.in_order(each, accumulator).cpu() for each in (codes.x(rows), codes.w))
    operands = as_operand(x, m, 0), as_operand(w, m, 1)
    sums = int_linear(*operands, m, out_dtype=torch.int64, accumulator=accumulator)
    if adjustment.weight_map is not None:
        w = adjustment.weight_map[w]

    # Enough for K products of the usual width, and for these sums if the products are wider.
    usual = sum(m.bits) + (x.shape[2] - 1).bit_length()
    sum_bits = 1 + max(usual, max(map(abs, map(int, sums.aminmax()))).bit_length())
    parameters = {
        "FORMAT": 1 if accumulator is None else _VERSION,
        **dict(zip("GMK", x.shape, strict=True)),
        "N": w.shape[1],
        "X_BITS": m.bits[0],
        "W_BITS": m.bits[1],
        "SUM_BITS": sum_bits,
        "SIGNED": int(m.signed),
        "SWAPPED": int(adjustment.swapped),
    }
    lines = [f"// Layer {layer!a} with multiplier {module.multiplier.name!a}.\n"]
    lines += [f"localparam {name} = {value};\n" for name, value in parameters.items()]
    lines += [] if accumulator is None else _describe(accumulator, x.shape[2])
    target = Path(folder).expanduser()
    target.mkdir(parents=True, exist_ok=True)
    write_files(
        {
            target / "x.hex": _words(x, m.bits[0]),
            target / "w.hex": _words(w, m.bits[1]),
            target / "sums.hex": _words(sums, sum_bits),
            target / "vectors.vh": map(str.encode, lines),
        }
    )


def _capture(passes: Passes, name: str) -> tuple[ApproxModule, Multiplier, Codes]:
    if name not in passes.layers:
        known = ", ".join(map(repr, passes.layers))
        raise ValueError(f"{name!r} is no converted layer; pass one of {known}")
    wanted = passes.layers[name]
    if wanted.arithmetic.effective_multiplier.is_float:
        raise ValueError(
            f"{name!r} has {wanted.multiplier.name!r}, which multiplies floats and has no codes; "
            "convert it to an integer multiplier"
        )

    found: list[tuple[Multiplier, Codes]] = []

    def capture(_: str, layer: ApproxModule, seen: Observation) -> None:
        if layer is wanted and not found:
            if not (seen.x.values.isfinite().all() and seen.w.values.isfinite().all()):
                raise ValueError(f"{name!r} got NaN or Inf, which has no code; pass another batch")
            found.append((seen.multiplier, next(codes_of(seen))))

    passes.run("Capturing codes", capture)
    if not found:
        raise ValueError(f"the batch never reached {name!r}; pass one that does")
    return wanted, *found[0]


def _describe(accumulator: Accumulator, depth: int) -> list[str]:
    """The lines of vectors.vh that format 2 adds."""
    adder = accumulator if isinstance(accumulator, Adder) else None
    parameters = {
        "ACCUMULATOR": f'"{"circuit" if adder else accumulator.family}"',
        "CHUNK": accumulator.chunk or -(-depth // accumulator.tree) * accumulator.tree,
        "TREE": accumulator.tree,
        "ADDER_BITS": accumulator.bits or accumulator.low or accumulator.mantissa,
    }
    if adder:
        parameters["ADDER_OUTPUT_BITS"] = adder.bits + adder._output.has_top_bit
        parameters["ADDER_SIGNED"] = int(adder.signed)
        parameters["ADDER_SWAPPED"] = int(adder._is_swapped)
    lines = [f"// Its sums went through {accumulator!a}.\n", "`define MODELLED_SUM\n"]
    return lines + [f"localparam {name} = {value};\n" for name, value in parameters.items()]


def _words(values: Tensor, bits: int) -> Iterator[bytes]:
    """One word a line, in two's complement."""
    mask, digits = (1 << bits) - 1, -(-bits // 4)
    for row in values.flatten(0, 1):
        yield "".join(f"{value & mask:0{digits}x}\n" for value in row.tolist()).encode()
