"""NVIDIA's run-time compiler, which comes with every CUDA build of torch."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from approx_linear.toolchain import cache

_OPTIONS = ["--std=c++20", "--fmad=false", "--device-as-default-execution-space", "-w"]
_MAX_MESSAGE = 4000


def build(
    source: str, kernels: Sequence[str], capability: int, label: str
) -> tuple[bytes, list[str]]:
    """The image for a GPU such as 90, and the symbol of each kernel that `kernels` names in C++."""
    major, minor = _version()
    (known,) = _call("GetSupportedArchs")
    # The driver compiles PTX for a GPU that is newer than NVRTC.
    target = max((number for number in known if number <= capability), default=capability)
    kind = "sm" if target == capability else "compute"
    options = [*_OPTIONS, f"--gpu-architecture={kind}_{target}"]

    def compile_to(entry: Path) -> None:
        with _program(source) as program:
            for kernel in kernels:
                _call("AddNameExpression", program, kernel.encode())
            try:
                _call("CompileProgram", program, len(options), [o.encode() for o in options])
            except RuntimeError:
                log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
                raise ValueError(
                    f"compiling {label} for the GPU failed. It is compiled as C++ there, without "
                    f"input and output; rewrite these lines, or run it on the CPU:\n"
                    f"{log[:_MAX_MESSAGE]}"
                ) from None
            symbols = [_call("GetLoweredName", program, k.encode())[0].decode() for k in kernels]
            image = _fetch(program, "CUBIN" if kind == "sm" else "PTX")
        entry.write_bytes(json.dumps(symbols).encode() + b"\n" + image)

    key = [f"nvrtc {major}.{minor}", *options, *kernels, source]
    symbols, _, image = cache.cached(key, ".gpu", compile_to).read_bytes().partition(b"\n")
    return image, json.loads(symbols)


def _version() -> list[int]:
    """The first call imports the bindings and loads the library, and either may be missing."""
    try:
        return _call("Version")
    except (ImportError, RuntimeError) as error:
        # The driver is known to be new enough for torch's CUDA version.
        major = (torch.version.cuda or "13").partition(".")[0]
        raise RuntimeError(
            f"a C model needs NVRTC and its Python bindings on a GPU, and loading them failed "
            f'({error}); run `pip install "cuda-bindings[all]=={major}.*"`'
        ) from error


@contextlib.contextmanager
def _program(source: str) -> Iterator[object]:
    text = source.encode(errors="surrogateescape")
    (program,) = _call("CreateProgram", text, b"model.cu", 0, [], [])
    try:
        yield program
    finally:
        _call("DestroyProgram", program)


def _fetch(program: object, output: str) -> bytes:
    (size,) = _call(f"Get{output}Size", program)
    buffer = bytearray(size)
    _call(f"Get{output}", program, buffer)
    return bytes(buffer)


def _call(function: str, *arguments: object) -> list[Any]:
    """The results of an NVRTC function, whose status becomes an exception."""
    from cuda.bindings import nvrtc

    status, *results = getattr(nvrtc, f"nvrtc{function}")(*arguments)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"nvrtc{function} failed with {status.name}")
    return list(results)
