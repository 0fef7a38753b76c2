"""Chromosomes of Cartesian genetic programming, as ArithsGen writes them."""

import re

_CHROMOSOME = re.compile(r"\{(\d+),(\d+)[\d,]*\}((?:\(\[\d+\]\d+,\d+,\d+\))*)\(([\d,]+)\)")
_FUNCTIONS = ("A", "~A", "A & B", "A | B", "A ^ B", "~(A & B)", "~(A | B)", "~(A ^ B)", "1", "0")
_MAX_INPUTS = 256


def to_verilog(text: str) -> str:
    """The module `cgp`. The wires 0 and 1 are constants, and the inputs follow them."""
    found = _CHROMOSOME.fullmatch("".join(re.sub(r"#.*", "", text).split()))
    if not found or not 0 < int(found[1]) <= _MAX_INPUTS:
        raise ValueError(
            "this is no chromosome in ArithsGen's form, {inputs,outputs,...}([wire]a,b,function)..."
            "(outputs); write it so, or export the circuit as Verilog"
        )
    inputs, outputs = int(found[1]), found[4].split(",")
    values = {0: "0", 1: "1", **{bit + 2: f"in[{bit}]" for bit in range(inputs)}}
    for wire, a, b, function in re.findall(r"\[(\d+)\](\d+),(\d+),(\d+)", found[3]):
        if int(wire) in values or int(function) >= len(_FUNCTIONS):
            raise ValueError(
                f"the gene [{wire}]{a},{b},{function} is not ArithsGen's, where gates start at "
                f"{inputs + 2} and functions end at {len(_FUNCTIONS) - 1}; export it as Verilog"
            )
        values[int(wire)] = _FUNCTIONS[int(function)].replace("A", f"n{a}").replace("B", f"n{b}")
    wires = "".join(f"wire n{wire} = {value};\n" for wire, value in values.items())
    return (
        f"module cgp(input [{inputs - 1}:0] in, output [{len(outputs) - 1}:0] out);\n{wires}"
        f"assign out = {{{', '.join(f'n{wire}' for wire in reversed(outputs))}}};\nendmodule\n"
    )
