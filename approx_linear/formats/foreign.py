"""The files that designers have and that we do not read, each with the way forward."""

from pathlib import Path

_AS_VERILOG = "export it as Verilog, and load that"
_AS_CSV = "save the table as .xlsx or CSV"
_AS_ARRAY = "read the table yourself, and pass it to Multiplier.from_table"
_FROM_FUNCTION = "import its function, and call Multiplier.from_function(function, bits, signed)"
_KINDS = {
    ".py": ("Python", _FROM_FUNCTION),
    ".ipynb": ("a Jupyter notebook", _FROM_FUNCTION),
    ".m .mlx": (
        "MATLAB code",
        "write its table from MATLAB and load that, as in `[x, w] = ndgrid(0:255); "
        "table = arrayfun(@{stem}, x, w); save('{stem}.mat', 'table')`",
    ),
    ".slx .mdl": ("a Simulink model", "generate Verilog or VHDL with HDL Coder, and load that"),
    ".scala": ("Chisel or SpinalHDL", _AS_VERILOG),
    ".fir": ("FIRRTL", _AS_VERILOG),
    ".bsv": ("Bluespec", _AS_VERILOG),
    ".edf .edif .edn .ngc .dcp .ddc": ("a synthesis tool's netlist", _AS_VERILOG),
    ".bench .pla .eqn": ("a netlist of ABC's", "turn it into BLIF with ABC's write_blif"),
    ".il .rtlil": ("Yosys's RTLIL", "turn it into Verilog with Yosys's write_verilog"),
    ".circ .dig .bdf .sch": ("a schematic", _AS_VERILOG),
    ".xpr .qpf .qsf .xise": ("a project file", "pass the folder of its sources"),
    ".lib": ("a cell library", "pass it in a list after the netlist, as in ['net.v', '{name}']"),
    ".sp .spi .spice .cir .cdl .asc .vcd .fst .wlf .saif": (
        "an analogue netlist or a simulator's waveform",
        "have the simulation print a line of 'x w product' for every pair, and load that",
    ),
    ".java .rs .go .jl .cs .cu .cl": (
        "a model in a language other than C or C++",
        "have it print a line of 'x w product' for every pair, and load that",
    ),
    ".xls .xlsb .ods .numbers": ("a spreadsheet in a format other than .xlsx", _AS_CSV),
    ".pdf .doc .docx .odt": ("a document", _AS_CSV),
    ".h5 .hdf5 .parquet .feather": ("a data file that we have no reader for", _AS_ARRAY),
    ".pkl .pickle": ("a pickle, which is never loaded since it can run code", _AS_ARRAY),
    ".tar .gz .tgz .bz2 .xz .rar .7z": ("an archive", "unpack it, and pass a file in it"),
}
_BY_SUFFIX = {suffix: kind for suffixes, kind in _KINDS.items() for suffix in suffixes.split()}


def refuse(file: Path) -> None:
    if found := _BY_SUFFIX.get(file.suffix.lower()):
        kind, remedy = found
        raise ValueError(f"{file} is {kind}; {remedy.format(stem=file.stem, name=file.name)}")
