"""Builds a user's C function into the kernels of each device."""

import re
from dataclasses import dataclass
from pathlib import Path

from approx_linear import _C
from approx_linear.toolchain import c_source, c_syntax, cc, nvrtc
from approx_linear.toolchain.probe import Probe

# In words and punctuation marks, after inlining. A logarithmic multiplier has about 200, and a
# gate about 15.
_LARGE = 1500

_CPP_KEYWORDS = """
    alignas alignof and and_eq bitand bitor bool catch char8_t class compl concept consteval
    constexpr constinit decltype delete explicit export false friend mutable namespace new noexcept
    not not_eq nullptr operator or or_eq private protected public requires template this throw true
    try typeid typename using virtual xor xor_eq
"""
_GNU_SPELLINGS = {
    **dict.fromkeys(("register", "__extension__"), ""),
    **dict.fromkeys(("typeof", "__typeof", "__typeof__"), "decltype"),
}
_CPP_SPELLINGS = {
    **_GNU_SPELLINGS,
    **{keyword: f"{keyword}_in_c" for keyword in _CPP_KEYWORDS.split()},
    "auto": "",
    "_Bool": "bool",
    "_Static_assert": "static_assert",
    "restrict": "__restrict__",
}
_NULL = re.compile(r"\(\s*\(\s*void\s*\*\s*\)\s*0\s*\)")


@dataclass(frozen=True)
class Function:
    """A model that has survived its probe, as text that ends by defining `al_model`."""

    label: str
    timeout: float
    host_text: str
    own_text: str
    """Without system headers, and without the functions that the multiplier does not reach."""
    is_large: bool
    language: cc.Language

    @staticmethod
    def of(probe: Probe) -> "Function":
        # A failed assertion would end the user's process, and a GPU cannot print glibc's message.
        preprocessed = probe.preprocess("-DNDEBUG")
        own_text = c_source.without_unreached(c_source.own_text(preprocessed), probe.function.name)
        return Function(
            f"{probe.function.name} in {probe.label}",
            probe.timeout,
            preprocessed + cc.OUR_TEXT + probe.adapter,
            f"{own_text}\n{probe.adapter}",
            c_source.inlined_size(probe.function.name, c_source.functions(own_text)) > _LARGE,
            probe.language,
        )

    def for_cpu(self, product: str) -> Path:
        """The shared library. `product` is C that defines what loops.c needs from `al_model`."""
        loops = cc.own_file("loops.c")
        exported = loops if self.language is cc.C else f'extern "C" {{\n{loops}}}\n'
        text = self.host_text + self._with_size(product) + exported
        options = ["-O3", "-fno-trapping-math", "-shared", "-fPIC", "-fvisibility=hidden"]
        return cc.build(text, self.language, options, ".so", self.label, self.timeout)

    def for_gpu(self, product: str, is_float: bool, capability: int) -> tuple[bytes, list[str]]:
        """The image, and its kernels in the order of csrc/cuda/compiled.h."""
        parts = (
            _C.function_kernels_source(),
            cc.own_file("libc.cuh"),
            self.in_namespace("model", product),
            cc.own_file("functor.cuh"),
        )
        functor = f"approx::Compiled<approx::{'Float' if is_float else 'Integer'}Operands>"
        kernels = [
            "approx::warm_up_kernel",
            f"approx::cuda::reduce_kernel<{functor}>",
            f"approx::cuda::direct_kernel<{functor}>",
            *(
                f"approx::cuda::tiled_kernel<{functor}, {tile}>"
                for tile in ((64, 128) if is_float else (64,))
            ),
        ]
        return nvrtc.build("\n".join(parts), kernels, capability, self.label)

    def in_namespace(self, name: str, product: str) -> str:
        """The model as C++ for a GPU."""
        model = _for_nvrtc(self.own_text + self._with_size(product), self.language)
        return f"namespace c::{name} {{\n{model}\n}}"

    def _with_size(self, product: str) -> str:
        return f"{product}enum {{ kAlLarge = {int(self.is_large)} }};\n"


def build_ordered(
    models: dict[str, tuple[Function, str]], is_float: bool, capability: int
) -> tuple[bytes, list[str]]:
    """The ordered kernels' image and names, around a multiplier's "model", an "adder" or both.

    Each comes with its `product`, as for `Function.for_gpu`.
    """
    parts = [_C.function_kernels_source(), cc.own_file("libc.cuh")]
    warm_up = ""
    for name, (function, product) in models.items():
        parts.append(function.in_namespace(name, product))
        parts.append(cc.own_file("functor.cuh" if name == "model" else "adder.cuh"))
        warm_up += f"volatile c::{name}::al_sum of_{name} = c::{name}::al_model(one, one); "
    parts.append(f"__global__ void warm_up_models() {{ volatile int one = 1; {warm_up}}}")

    operands = "Float" if is_float else "Integer"
    functor = f"Compiled<approx::{operands}Operands>" if "model" in models else "AnyIntegerProduct"
    adder = "FloatAdder" if is_float else "cuda::AnyIntegerAdder"
    arguments = f"approx::{functor}, approx::{'CompiledAdder' if 'adder' in models else adder}"
    kernels = [f"approx::cuda::ordered_{k}_kernel<{arguments}>" for k in ("direct", "general")]
    label = " and ".join(function.label for function, _ in models.values())
    return nvrtc.build("\n".join(parts), ["warm_up_models", *kernels], capability, label)


def _for_nvrtc(text: str, language: cc.Language) -> str:
    spellings = _CPP_SPELLINGS if language is cc.C else _GNU_SPELLINGS
    text = text if language is cc.C else cc.own_file("std.cuh") + text

    def respell(word: str) -> str:
        if word.startswith("__builtin_"):
            return f" ::c::{word.removeprefix('__builtin_')}"
        return spellings.get(word, word)

    return _NULL.sub("nullptr", c_syntax.replace_words(text, respell))
