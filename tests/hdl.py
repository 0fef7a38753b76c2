"""What the tests of hardware designs share."""

import ast
import importlib.util
import re
import shutil

import pytest

import approx_linear as al

_HAS_PYOSYS = importlib.util.find_spec("pyosys") is not None

needs_slang = pytest.mark.skipif(not _HAS_PYOSYS, reason="needs pyosys")
needs_yosys = pytest.mark.skipif(
    not _HAS_PYOSYS and not shutil.which("yosys"), reason="needs Yosys"
)
needs_ghdl = pytest.mark.skipif(not shutil.which("ghdl"), reason="needs GHDL")


def design(body, ports="input [3:0] x, w, output [7:0] p"):
    return f"module m({ports});\n{body}\nendmodule\n"


def advice(message):
    """The first arguments that a message tells its reader to pass."""
    value = r"(?:\{.*?\}|\(.*?\)|'\w+'|-?\w+)"
    text = re.search(rf"(?:pass|as in) ((?:\w+={value}(?:, )?)+)", str(message))[1]
    call = ast.parse(f"f({text})", mode="eval").body
    return {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}


def load_as_advised(source, raises=ValueError, **given):
    """The multiplier, and the arguments that the error for `given` alone named."""
    with pytest.raises(raises, match="pass |as in ") as caught:
        al.load(source, **given)
    arguments = advice(caught.value)
    return al.load(source, **given, **arguments), arguments
