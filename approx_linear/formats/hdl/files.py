"""Where a design's files lie, and which of its modules is the top."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

from approx_linear.formats import limits
from approx_linear.formats.text import to_text
from approx_linear.toolchain.c_source import without_spare_parts

VERILOG = (".v", ".sv", ".vh", ".svh", ".vg", ".verilog")
VHDL = (".vhd", ".vhdl")
NETLISTS = (".blif", ".aag", ".aig", ".cgp")
LIBERTY = (".lib", ".gz")

_LEVELS = ("*", "*/*", "*/*/*")


def read(file: Path) -> str:
    """Code that was copied from a web page or a PDF has no-break spaces."""
    return to_text(limits.DESIGN.read(file)).replace("\N{NO-BREAK SPACE}", " ")


def nearby(folders: Sequence[Path], suffixes: Collection[str]) -> Iterator[list[Path]]:
    """The files in these folders, then those one level down, and then two."""
    for level in _LEVELS:
        yield [
            file
            for folder in folders
            for file in sorted(folder.glob(level))
            if file.suffix.lower() in suffixes
            and not any(part.startswith(".") for part in file.relative_to(folder).parts)
            and file.is_file()
        ]


def one_definition(name: str, texts: dict[Path, str]) -> Path:
    """Of the files that define a helper, the one named like it, or any if they agree."""
    files = [file for file in texts if file.stem.lower() == name.lower()] or [*texts]
    if len({"".join(texts[file].split()) for file in files}) > 1:
        raise ValueError(
            f"{name} is defined differently in {', '.join(map(str, files[:6]))}; pass a list of "
            f"the design's file and the right one of those, as in [..., {str(files[0])!r}]"
        )
    return files[0]


def reached(start: Iterable[str], uses: Callable[[str], Iterable[str]]) -> list[str]:
    """The names, and all that they use, directly or not."""
    found = list(dict.fromkeys(start))
    for name in found:
        found += [used for used in uses(name) if used not in found]
    return found


def find_top(
    candidates: Sequence[str], uses: Callable[[str], Iterable[str]], stem: str, label: str
) -> str:
    """The only candidate that no other one uses, or of several the one named like the file."""
    used = {name for candidate in candidates for name in reached([candidate], uses)[1:]}
    tops = [name for name in candidates if name not in used] or [*candidates]
    tops = [name for name in tops if name.lower() == stem.lower()] or without_spare_parts(tops)
    if len(tops) > 1:
        raise ValueError(
            f"each of {', '.join(tops)} in {label} could be the circuit; pass top= to choose "
            f"one, as in top={tops[0]!r}"
        )
    return tops[0]


def check_top(top: str, modules: Collection[str], label: str) -> None:
    if top not in modules:
        raise ValueError(
            f"top is {top!r}, but the modules of {label} are {', '.join(modules)}; pass one of them"
        )
