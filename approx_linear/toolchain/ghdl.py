"""Turns VHDL into Verilog with GHDL."""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from approx_linear.toolchain import cache, child

# GHDL 2.0, which Debian 12 has, writes these operations wrongly. Its VHDL netlists are right.
_REPAIRS = {
    r"(\$signed\(\S+\)) >> ": r"\1 >>> ",
    r"= (\S+) ([/%]) (\S+); // s(?:div|rem)": r"= $signed(\1) \2 $signed(\3);",
    r"= (\S+) % (\S+); // smod": (
        r"= $signed(\1) % $signed(\2) + ($signed(\1) % $signed(\2) != 0 && "
        r"$signed(\1) < 0 != $signed(\2) < 0 ? $signed(\2) : 0);"
    ),
    r"(\w+) <= std_logic_vector\(abs (\S+)\);": r"assign \1 = \2 < 0 ? -\2 : \2;",
    r"(\w+) <= (\S+) when (.+) else (\S+);": r"assign \1 = \3 ? \2 : \4;",
}
_CASE = re.compile(r"\b(n\d+_o) <= [^;]*;(?=\s*endcase)")
_OTHERS = re.compile(r"\bselect (\w+) <=[^;]*?\n\s*([^\n]+) when others;")


def to_verilog(
    texts: Mapping[str, str],
    top: str,
    generics: Mapping[str, int | str],
    label: str,
    timeout: float,
) -> str:
    """The entity `top` of these files, given by their names."""
    if not (program := shutil.which("ghdl")):
        raise RuntimeError("VHDL needs GHDL, which is not on PATH; run `apt install ghdl`")
    aliases = {f"source{index}.vhd": name for index, name in enumerate(texts)}
    values = [f"-g{name}={value}" for name, value in generics.items()]

    def build(entry: Path) -> None:
        for alias, name in aliases.items():
            entry.with_name(alias).write_bytes(texts[name].encode("latin_1", "replace"))

        def synthesise(standard: str, language: str) -> str:
            options = [
                f"--std={standard}",
                "-fsynopsys",
                "-fexplicit",
                "-frelaxed",
                "--latches",
                *values,
            ]
            command = [program, "--synth", *options, f"--out={language}", *aliases, "-e", top]
            child.run(command, f"reading {label} with GHDL", timeout, entry.parent, output=entry)
            return entry.read_text("latin_1")

        def translate(standard: str) -> str:
            return _repaired(synthesise(standard, "verilog"), synthesise(standard, "raw-vhdl"))

        try:
            entry.write_text(translate("08"), "utf-8")
        except ValueError as error:
            try:  # Older VHDL may use the newer keywords as names.
                entry.write_text(translate("93c"), "utf-8")
            except ValueError:
                raise child.with_names(error, aliases) from None

    key = [f"{program} {Path(program).stat().st_mtime_ns}", top, *values, *texts.values()]
    return cache.cached([*key, *_REPAIRS.values()], ".v", build).read_text("utf-8")


def _repaired(verilog: str, vhdl: str) -> str:
    others = dict(_OTHERS.findall(vhdl))

    def with_default(last: re.Match[str]) -> str:
        value = re.sub(
            r"\((\d+) downto 0 => '(.)'\)", r"{(\1 + 1){1'b\2}}", others.get(last[1], "")
        )
        value = re.sub(r"^'(.)'$", r'"\1"', value)
        return f"{last[0]} default: {last[1]} <= {value};" if value else last[0]

    if "default:" not in verilog:
        verilog = _CASE.sub(with_default, verilog)
    for wrong, right in _REPAIRS.items():
        verilog = re.sub(wrong, right, verilog)
    return re.sub(r'"([01XZ]+)"', lambda bits: f"{len(bits[1])}'b{bits[1]}", verilog)
