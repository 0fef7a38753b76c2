"""Builds the extension module with ninja. docs/install.md lists the environment variables."""

import importlib.util
import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, SetupError

SOURCES = Path("csrc")

# Code for sm_80 also runs on 8.6 and 8.9. The driver compiles the PTX for GPUs newer than Hopper.
DEFAULT_ARCHITECTURES = "75 80+ptx 90a"

# libtorch's stable ABI at version 2.10, so that one binary imports under every newer torch.
TORCH_TARGET_VERSION = "0x020a000000000000"

# Fusing a * b + c would round differently from one device to the next, so neither compiler may.
HOST_FLAGS = ["-fPIC", "-fvisibility=hidden", "-ffp-contract=off"]
DEVICE_FLAGS = ["--fmad=false", "--expt-relaxed-constexpr"]
COMMON_FLAGS = ["-std=c++20", "-O3", "-DNDEBUG", f"-I{SOURCES}"]

NINJA_RULES = """
rule cxx
  command = $cxx -MMD -MF $out.d $cxxflags -c $in -o $out
  depfile = $out.d
  deps = gcc
  description = Compiling $in

rule nvcc
  command = $nvcc -MMD -MF $out.d $nvccflags -c $in -o $out
  depfile = $out.d
  deps = gcc
  description = Compiling $in

rule link
  command = $cxx -shared $in $ldflags -o $out
  description = Linking $out
"""


def words(variable: str, default: str = "") -> list[str]:
    return shlex.split(os.environ.get(variable) or default)


def package_folder(name: str) -> Path:
    """Where a package is installed. Importing torch to ask would take seconds."""
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise SetupError(f"the build needs {name}: run `pip install {name}`")
    return Path(spec.origin).parent


def find_ninja() -> str:
    if path := shutil.which("ninja"):
        return path
    if importlib.util.find_spec("ninja") is None:
        raise SetupError("the build needs ninja: run `pip install ninja`")
    return str(Path(importlib.import_module("ninja").BIN_DIR, "ninja"))


@dataclass(frozen=True)
class Cuda:
    """A CUDA toolkit and the architectures to compile for."""

    nvcc: str
    architectures: list[str]

    @staticmethod
    def find() -> "Cuda | None":
        wanted = os.environ.get("APPROX_LINEAR_CUDA", "")
        if wanted not in ("", "0", "1"):
            raise SetupError(f"APPROX_LINEAR_CUDA is {wanted!r}; set it to 0 or 1, or unset it")
        if wanted == "0":
            return None
        places = ["nvcc", "/usr/local/cuda/bin/nvcc"]
        if home := os.environ.get("CUDA_HOME"):
            places.insert(0, f"{home}/bin/nvcc")
        nvcc = next(filter(None, map(shutil.which, places)), None)
        if nvcc is None and wanted == "1":
            raise SetupError(
                "APPROX_LINEAR_CUDA=1, but nvcc is not in $CUDA_HOME/bin, on PATH or in "
                "/usr/local/cuda/bin; install the CUDA toolkit and set CUDA_HOME"
            )
        listed = os.environ.get("APPROX_LINEAR_CUDA_ARCHS") or DEFAULT_ARCHITECTURES
        return Cuda(nvcc, re.findall(r"[^\s,;]+", listed.lower())) if nvcc else None

    def targets(self) -> list[tuple[str, str]]:
        """Each architecture as nvcc names it: the virtual one, and the code to embed."""
        targets = []
        for architecture in self.architectures:
            match = re.fullmatch(r"((\d{2,3})[af]?)(\+ptx)?", architecture.replace(".", ""))
            if match is None or int(match[2]) < 75:
                raise SetupError(
                    f"APPROX_LINEAR_CUDA_ARCHS holds {architecture!r}; list architectures of 75 "
                    f"or above, as in {DEFAULT_ARCHITECTURES!r}"
                )
            targets.append((f"compute_{match[1]}", f"sm_{match[1]}"))
            if match[3]:
                targets.append((f"compute_{match[1]}", f"compute_{match[1]}"))
        return list(dict.fromkeys(targets))

    def warn_if_slow(self) -> None:
        version = subprocess.run(
            [self.nvcc, "--version"], capture_output=True, text=True, check=True
        )
        if "release 12.0," in version.stdout and ("compute_90a", "sm_90a") in self.targets():
            logging.warning(
                "warning: CUDA 12.0 serialises wgmma instructions, which slows the tensor-core "
                "kernels on Hopper; build with a newer toolkit"
            )

    def defines(self) -> list[str]:
        embedded = " ".join(code for _, code in self.targets())
        return ["-DAPPROX_LINEAR_WITH_CUDA", f'-DAPPROX_LINEAR_ARCHITECTURES="{embedded}"']

    def compile_flags(self) -> list[str]:
        return [
            *COMMON_FLAGS,
            *DEVICE_FLAGS,
            "--diag-suppress=177",  # What only one architecture uses is unused on the others.
            "-DAPPROX_LINEAR_WITH_CUDA",
            *(f"-ccbin={compiler}" for compiler in words("CXX")[-1:]),
            *(f"-Xcompiler={flag}" for flag in HOST_FLAGS),
            *(f"-gencode=arch={virtual},code={code}" for virtual, code in self.targets()),
        ]

    def link_flags(self) -> list[str]:
        """The runtime is linked statically, so the binary also imports under a CPU-only torch."""
        # nvcc may be a link or a wrapper script, so only nvcc knows where its toolkit is.
        plan = subprocess.run(
            [self.nvcc, "--dryrun", "-c", "empty.cu"], capture_output=True, text=True, check=False
        ).stderr
        folders = [f for f in re.findall(r'"-L([^"]+)"', plan) if not f.endswith("stubs")]
        for top in re.findall(r"^#\$ TOP=(.+)$", plan, re.MULTILINE):
            folders += [f"{top}/lib64", f"{top}/lib"]
        return [*(f"-L{folder}" for folder in folders), "-lcudart_static", "-lrt"]


def embed_function_kernels(folder: Path) -> Path:
    """A C++ file that holds the kernels which NVRTC compiles around a user's C function."""
    included = set()

    def expand(name: str) -> str:
        if name in included:
            return ""
        included.add(name)
        text = (SOURCES / name).read_text(encoding="utf-8").replace("#pragma once\n", "")
        return re.sub(r'(?m)^#include "(.+)".*', lambda match: expand(match[1]), text)

    kernels = f'R"source({expand("cuda/function_kernels.cuh")})source"'
    text = f"namespace approx {{ const char* function_kernels_source() {{ return {kernels}; }} }}\n"
    file = folder / "function_kernels_source.cpp"
    if not file.exists() or file.read_text(encoding="utf-8") != text:
        file.write_text(text, encoding="utf-8")
    return file


def ninja_file(folder: Path, target: Path, cuda: Cuda | None) -> str:
    torch = package_folder("torch")
    includes = [package_folder("pybind11") / "include", torch / "include"]
    includes += dict.fromkeys(Path(sysconfig.get_path(p)) for p in ("include", "platinclude"))
    commands = {
        "cxx": words("CXX", "c++"),
        "cxxflags": [
            *COMMON_FLAGS,
            *HOST_FLAGS,
            "-Wall",
            "-Wextra",
            f"-DTORCH_TARGET_VERSION={TORCH_TARGET_VERSION}",
            *(f"-isystem{include}" for include in includes),
            *(cuda.defines() if cuda else []),
            *words("CXXFLAGS"),
        ],
        "ldflags": [
            f"-L{torch / 'lib'}",
            "-ltorch_cpu",
            *(cuda.link_flags() if cuda else []),
            "-ldl",
            "-pthread",
            "-Wl,--exclude-libs,ALL",
            *words("LDFLAGS"),
        ],
    }
    sources = dict.fromkeys(
        [*sorted(SOURCES.rglob("*.cpp")), embed_function_kernels(folder)], "cxx"
    )
    if cuda:
        # nvcc reads NVCC_APPEND_FLAGS itself. Stating it here makes ninja see a change of it.
        appended = f"NVCC_APPEND_FLAGS={os.environ.get('NVCC_APPEND_FLAGS', '')}"
        commands |= {"nvcc": ["env", appended, cuda.nvcc], "nvccflags": cuda.compile_flags()}
        sources = dict.fromkeys(sorted(SOURCES.rglob("*.cu")), "nvcc") | sources

    def escape(text: object) -> str:
        return re.sub(r"[$ :]", r"$\g<0>", str(text))

    objects = {source: escape(folder / f"{source}.o") for source in sources}
    lines = [f"builddir = {escape(folder)}"]
    lines += [f"{name} = {shlex.join(args).replace('$', '$$')}" for name, args in commands.items()]
    lines += [NINJA_RULES]
    lines += [f"build {objects[s]}: {rule} {escape(s)}" for s, rule in sources.items()]
    lines += [f"build {escape(target)}: link {' '.join(objects.values())}", ""]
    return "\n".join(lines)


class NinjaBuild(build_ext):
    """Keeps its objects under build/, so that a second build compiles only what changed."""

    def build_extension(self, ext: Extension) -> None:
        cuda = Cuda.find()
        print(f"Building with {cuda.nvcc}" if cuda else "Building for the CPU only", flush=True)
        if cuda:
            cuda.warn_if_slow()
        folder = Path("build", f"{'cuda' if cuda else 'cpu'}-{sys.implementation.cache_tag}")
        folder.mkdir(parents=True, exist_ok=True)
        target = folder / "_C.so"
        (folder / "build.ninja").write_text(ninja_file(folder, target, cuda))

        ninja = [find_ninja(), "-f", str(folder / "build.ninja")]
        with Path("build", "compile_commands.json").open("w") as database:
            subprocess.run([*ninja, "-t", "compdb", "cxx"], stdout=database, check=True)
        jobs = [f"-j{count}" for count in words("MAX_JOBS")]
        if subprocess.run([*ninja, *jobs], check=False).returncode != 0:
            raise CompileError("the build failed with the messages above; see docs/install.md")

        destination = Path(self.get_ext_fullpath(ext.name))
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(target, destination)


setup(ext_modules=[Extension("approx_linear._C", sources=[])], cmdclass={"build_ext": NinjaBuild})
