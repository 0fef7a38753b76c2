"""A layer's codes and sums as `$readmemh` files, to check RTL against the emulation."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from approx_linear.analysis import vector_contents
from approx_linear.analysis.passes import Passes
from approx_linear.analysis.vector_contents import Words
from approx_linear.arithmetic import Accumulator, Adder
from approx_linear.formats.files import write_files
from approx_linear.models.batches import Forward
from approx_linear.multipliers.circuit import ExactFloat
from approx_linear.nn import Adjustment, ApproxModule
from approx_linear.nn.observers import Observation

# Format 2 adds modelled sums, blocks and floats. Without those it is 1, which every bench reads.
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

    The folder gets `x.hex`, `w.hex`, `sums.hex`, `vectors.vh` and any blocks' scales, which
    docs/test-vectors.md describes. Of the product's rows, `max_rows` are taken at even steps, or
    with None all of them.
    """
    if max_rows is not None and max_rows < 1:
        raise ValueError(f"max_rows is {max_rows!r}; pass at least 1, or None for all")
    module, files, block = _capture(Passes(model, [batch], forward=forward), layer, max_rows)
    adjustment, arithmetic = module.adjustment or Adjustment(), module.arithmetic
    m, accumulator = arithmetic.effective_multiplier, arithmetic._modelled
    x, w = files["x"], files["w"]
    if adjustment.weight_map is not None:
        files["w"] = w._replace(values=adjustment.weight_map[w.values])

    groups, rows, depth = x.values.shape
    lines = [f"// Layer {layer!a} with multiplier {module.multiplier.name!a}.\n"]
    lines += _localparams(
        FORMAT=1 if accumulator is None and block is None else _VERSION,
        G=groups,
        M=rows,
        K=depth,
        N=w.values.shape[1],
        X_BITS=x.bits,
        W_BITS=w.bits,
        SUM_BITS=files["sums"].bits,
        SIGNED=int(m.signed),
        SWAPPED=int(adjustment.swapped),
    )
    if block is not None:
        lines += [f"// Its arithmetic is {str(arithmetic)!a}.\n", "`define IN_BLOCKS\n"]
        lines += _localparams(BLOCK=block, BLOCKS=-(-depth // block), FLOAT=int(m.is_float))
    lines += [] if accumulator is None else _describe(accumulator, block or depth)
    target = Path(folder).expanduser()
    target.mkdir(parents=True, exist_ok=True)
    contents = {target / f"{name}.hex": _lines(words) for name, words in files.items()}
    write_files(contents | {target / "vectors.vh": map(str.encode, lines)})


def _capture(
    passes: Passes, name: str, max_rows: int | None
) -> tuple[ApproxModule, dict[str, Words], int | None]:
    """The layer, each file's words, and the length of a block if there are blocks or floats."""
    if name not in passes.layers:
        known = ", ".join(map(repr, passes.layers))
        raise ValueError(f"{name!r} is no converted layer; pass one of {known}")
    wanted = passes.layers[name]
    arithmetic = wanted._approx.effective.arithmetic
    is_exact = isinstance(arithmetic.effective_multiplier._circuit, ExactFloat)
    if is_exact and arithmetic.formats is None and arithmetic._modelled is None:
        raise ValueError(
            f"{name!r} has 'exact', which multiplies floats as torch does and has no codes; "
            "convert it to a circuit, or give it formats"
        )

    found: list[tuple[dict[str, Words], int | None]] = []

    def capture(_: str, layer: ApproxModule, seen: Observation) -> None:
        if layer is not wanted or found:
            return
        if not (seen.x.values.isfinite().all() and seen.w.values.isfinite().all()):
            raise ValueError(f"{name!r} got NaN or Inf, which has no code; pass another batch")
        if arithmetic._is_blocked or seen.multiplier.is_float:
            found.append(vector_contents.of_blocks(seen, arithmetic, max_rows))
        else:
            found.append((vector_contents.of_integers(seen, arithmetic, max_rows), None))

    passes.run("Capturing codes", capture)
    if not found:
        raise ValueError(f"the batch never reached {name!r}; pass one that does")
    return wanted, *found[0]


def _describe(accumulator: Accumulator, depth: int) -> list[str]:
    """The lines of vectors.vh for a modelled sum."""
    adder = accumulator if isinstance(accumulator, Adder) else None
    kind, bits = ("circuit", adder.bits) if adder else accumulator._adder()[:2]
    lines = [f"// Its sums went through {accumulator!a}.\n", "`define MODELLED_SUM\n"]
    lines += _localparams(
        ACCUMULATOR=f'"{kind}"',
        CHUNK=accumulator.chunk or -(-depth // accumulator.tree) * accumulator.tree,
        TREE=accumulator.tree,
        ADDER_BITS=bits,
    )
    if adder:
        lines += _localparams(
            ADDER_OUTPUT_BITS=adder.bits + adder._output.has_top_bit,
            ADDER_SIGNED=int(adder.signed),
            ADDER_SWAPPED=int(adder._is_swapped),
        )
    return lines


def _localparams(**values: object) -> list[str]:
    return [f"localparam {name} = {value};\n" for name, value in values.items()]


def _lines(words: Words) -> Iterator[bytes]:
    """One word a line, in two's complement."""
    mask, digits = (1 << words.bits) - 1, -(-words.bits // 4)
    for row in words.values.flatten(2).flatten(0, 1):
        yield "".join(f"{value & mask:0{digits}x}\n" for value in row.tolist()).encode()
