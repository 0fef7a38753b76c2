"""A user's C function, of more than 8 bits or on floats, that is compiled into the kernels.

What is stored of one is a digest. It means something only to a process that has loaded the source.
"""

import threading
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from approx_linear import _C
from approx_linear._cached import cached_property
from approx_linear.formats.codes import (
    MAX_TABLE_BITS,
    all_pairs,
    check_table_bits,
    edge_case_codes,
    sample_pairs,
)
from approx_linear.formats.records import CModel, Trial
from approx_linear.multipliers import proofs
from approx_linear.multipliers.circuit import Circuit, Native, Searchable
from approx_linear.multipliers.floats import FORMATS, FloatCircuit, Format
from approx_linear.multipliers.limbs import Limbs
from approx_linear.multipliers.low_rank import Products
from approx_linear.multipliers.metrics import Metrics, measure
from approx_linear.multipliers.operands import check_codes
from approx_linear.multipliers.table import Table
from approx_linear.toolchain import cache
from approx_linear.toolchain.function import build_ordered

# The logic that can be put around a function, as C. Their order makes no difference.
_WRAPPERS = {
    "swapped": "return {inner}(w, x);",
    "skip_zeros": "return x == 0 || w == 0 ? 0 : {inner}(x, w);",
    "sign_magnitude": (
        "const al_sum size = {inner}(x < 0 ? -x : x, w < 0 ? -w : w); "
        "return (x < 0) != (w < 0) ? -size : size;"
    ),
}
_CHECKED_CODES = 256
# Checking a pair takes as long as one product of a gate-level model, or so many of a short one.
_SHORT_PRODUCTS_A_PAIR = 8
_UNDEFINED = (
    "what C leaves undefined, such as signed overflow, a shift by the type's width or "
    "__builtin_clz(0)"
)


_models: dict[str, CModel] = {}
_loading = threading.Lock()


def register(model: CModel) -> "Compiled":
    """The model's circuit, built for the CPU. From now on, checkpoints can refer to it."""
    circuit = _circuit(model, ())
    circuit.load_on_cpu()
    if model.trial:
        _compare_with_trial(circuit, model.trial)
    _models[model.digest] = model
    return circuit


def _compare_with_trial(circuit: "Compiled", trial: Trial) -> None:
    """The kernels' build is vectorised, which changes results that C leaves undefined."""
    x, w, expected = trial
    found = circuit.multiply(torch.from_numpy(x[:, None]), torch.from_numpy(w)).numpy()
    if (differ := np.argwhere(found != expected)).size:
        i, j = differ[0]
        raise ValueError(
            f"{circuit.model.function.label} gives {expected[i, j]} when called alone and "
            f"{found[i, j]} in the kernels for the operands {x[i]} and {w[j]}; remove {_UNDEFINED}"
        )


def restore(digest: str, name: str, wrappers: list[str]) -> "Compiled":
    """The inverse of `Compiled.stored`. No argument ever reaches a compiler."""
    damaged = ValueError("the description of a stored model is damaged; save it again")
    is_typed = isinstance(digest, str) and isinstance(wrappers, list)
    if not is_typed or wrappers != [known for known in _WRAPPERS if known in wrappers]:
        raise damaged
    if digest not in _models:
        raise ValueError(
            f"the stored multiplier is the model {name!r}, and stored multipliers hold no code; "
            "first call approx_linear.load on the same source, with the same arguments"
        )
    if any(_models[digest].signs) and "sign_magnitude" in wrappers:
        raise damaged
    return _circuit(_models[digest], tuple(wrappers))


def ordered_kernels(
    multiplier: Circuit, adder: "Compiled | None", capability: int
) -> tuple[bytes, list[str]]:
    """The GPU's ordered kernels for a multiplier and an adder, of which one or both are models."""
    circuits = {"model": multiplier, "adder": adder}
    models = {
        name: (circuit.model.function, circuit._product())
        for name, circuit in circuits.items()
        if isinstance(circuit, Compiled)
    }
    return build_ordered(models, multiplier.is_float, capability)


def load_ordered_kernels(
    multiplier: Circuit, adder: "Compiled | None", accumulator: str, device: torch.device
) -> None:
    _C.describe_device(device.index)  # Explains a build without CUDA.
    major, minor = torch.cuda.get_device_capability(device)
    image, kernels = ordered_kernels(multiplier, adder, 10 * major + minor)
    with _loading, torch.cuda.device(device):
        torch.cuda.synchronize()  # Makes torch's context current on this thread.
        _C.load_ordered_cuda(multiplier.prepared[1], accumulator, image, kernels)
        torch.cuda.synchronize()


def _circuit(model: CModel, wrappers: tuple[str, ...]) -> "Compiled":
    return (CompiledFloat if model.format else CompiledInteger)(model, wrappers)


class Compiled(Circuit):
    """A model inside some of `_WRAPPERS`, the innermost first."""

    model: CModel
    wrappers: tuple[str, ...]
    _is_on_cpu = False

    @property
    def stored(self) -> dict[str, Any]:
        return {
            "digest": self.model.digest,
            "function": self.model.name,
            "wrappers": [*self.wrappers],
        }

    def wrapped(self, wrapper: str) -> "Compiled":
        return self._with({*self.wrappers, wrapper})

    def swapped(self) -> Circuit:
        return self._with({*self.wrappers} ^ {"swapped"})

    def for_gpu(self, capability: int) -> tuple[bytes, list[str]]:
        return self.model.function.for_gpu(self._product(), self.is_float, capability)

    def load_on_cpu(self) -> str:
        """The spec that calls the function there."""
        spec = self.prepared[1]
        if not self._is_on_cpu:
            library = str(self.model.function.for_cpu(self._product()))
            with _loading:
                _C.load_compiled_cpu(spec, library)
            self._is_on_cpu = True
        return spec

    def make_ready(self, native: Native) -> None:
        data, spec = native
        if not data.is_cuda:
            self.load_on_cpu()
            return
        _C.describe_device(data.device.index)  # Explains a build without CUDA.
        major, minor = torch.cuda.get_device_capability(data.device)
        image, kernels = self.for_gpu(10 * major + minor)
        with _loading, torch.cuda.device(data.device):
            torch.cuda.synchronize()  # Makes torch's context current on this thread.
            _C.load_compiled_cuda(spec, image, kernels)
            torch.cuda.synchronize()

    @cached_property
    def _identity(self) -> str:
        return cache.digest(self.model.digest, *self.wrappers)

    @property
    def _number(self) -> int:
        return int(self._identity[:15], 16)

    def _with(self, wrappers: set[str]) -> "Compiled":
        return _circuit(self.model, tuple(known for known in _WRAPPERS if known in wrappers))

    def _product(self) -> str:
        """C that defines al_operand, al_sum and al_product."""
        operand, total = ("float", "float") if self.is_float else ("int", "long")
        names = [*(f"al_inner{i}" for i in range(len(self.wrappers))), "al_product"]
        bodies = [f"return {self.model.call};"]
        bodies += (_WRAPPERS[w].format(inner=n) for w, n in zip(self.wrappers, names, strict=False))
        return f"typedef {operand} al_operand;\ntypedef {total} al_sum;\n" + "".join(
            f"static inline al_sum {name}(al_operand x, al_operand w) {{ {body} }}\n"
            for name, body in zip(names, bodies, strict=True)
        )


class CompiledInteger(Compiled, Searchable):
    def __init__(self, model: CModel, wrappers: tuple[str, ...]) -> None:
        super().__init__()
        self.model, self.wrappers = model, wrappers
        self.bits = model.bits
        self.signs = (True, True) if "sign_magnitude" in wrappers else model.signs
        if "swapped" in wrappers:
            self.bits, self.signs = self.bits[::-1], self.signs[::-1]
        if sum(self.bits) > MAX_TABLE_BITS:
            worth = 1 if model.function.is_large else _SHORT_PRODUCTS_A_PAIR
            self.products_before_proof = worth << sum(self.bits)

    @cached_property
    def fingerprint(self) -> str:
        """No sample can show that two functions are equal, so the widest go by their source."""
        if sum(self.bits) > MAX_TABLE_BITS:
            return self._identity
        return Table(self.table(), self.signs).fingerprint

    def multiply(self, x: Tensor, w: Tensor) -> Tensor:
        x = check_codes(x, "x", self.bits[0], self.signs[0])
        w = check_codes(w, "w", self.bits[1], self.signs[1])
        products = self._products(x.cpu().numpy(), w.cpu().numpy())
        return torch.as_tensor(products, device=w.device if x.is_cpu else x.device)

    def table(self) -> Tensor:
        check_table_bits(self.bits)
        return torch.from_numpy(self._products(*all_pairs(self.bits, self.signs)))

    def metrics(self) -> Metrics:
        pairs = sample_pairs if sum(self.bits) > MAX_TABLE_BITS else all_pairs
        x, w = pairs(self.bits, self.signs)
        return measure(self._products(x, w), x * w)

    def prepare(self) -> tuple[NDArray[np.uint8], str]:
        spec = _C.compiled_integer_spec(self._number, self.bits, self.signs, self.model.largest)
        return np.empty(0, np.uint8), spec

    def make_ready(self, native: Native) -> None:
        super().make_ready(native)
        if native[0].is_cuda:
            self._compare_with_cpu(native)

    @property
    def terms(self) -> int | None:
        if self.products_before_proof:
            self.count_products(self.products_before_proof)
        return super().terms

    def limbs(self, native: Native) -> Limbs | None:
        if self.products_before_proof:
            if not (native[0].is_cuda or proofs.exists(self._identity)):
                return None
            self.count_products(self.products_before_proof)
        return super().limbs(native)

    def search(self, products: Products) -> Limbs | None:
        return proofs.cached(self._identity, partial(super().search, products))

    def _compare_with_cpu(self, native: Native) -> None:
        """Where C leaves a result undefined, the two compilers may give different ones."""
        x, w = (
            edge_case_codes(bits, signed, _CHECKED_CODES)
            for bits, signed in zip(self.bits, self.signs, strict=True)
        )
        found = Products(native, self.bits, self.signs)(x, w)
        expected = self._products(x[:, None], w)
        if (differ := np.argwhere(found != expected)).size:
            i, j = differ[0]
            raise ValueError(
                f"{self.model.function.label} gives {expected[i, j]} on the CPU and {found[i, j]} "
                f"on the GPU for the operands {x[i]} and {w[j]}; remove {_UNDEFINED}"
            )

    def _products(self, x: NDArray[np.int64], w: NDArray[np.int64]) -> NDArray[np.int64]:
        xs, ws = np.broadcast_arrays(x.astype(np.int32), w.astype(np.int32))
        return _C.call_compiled_integer(self.load_on_cpu(), xs.ravel(), ws.ravel()).reshape(
            xs.shape
        )


class CompiledFloat(Compiled, FloatCircuit):
    def __init__(self, model: CModel, wrappers: tuple[str, ...]) -> None:
        name = str(model.format)
        super().__init__(Format(name, FORMATS[name][1]))
        self.model, self.wrappers = model, wrappers

    @cached_property
    def fingerprint(self) -> str:
        return self._identity

    def prepare(self) -> tuple[NDArray[np.uint8], str]:
        """Subnormals reach the function, which decides what becomes of them."""
        kind = _C.FloatKind.__members__[self.format.name]
        spec = _C.float_spec(
            _C.FloatFamily.compiled,
            kind,
            self.format.mantissa,
            subnormals=True,
            number=self._number,
        )
        return np.empty(0, np.uint8), spec

    def _products(self, x: NDArray[np.float32], w: NDArray[np.float32]) -> NDArray[np.float32]:
        return _C.call_compiled_float(self.load_on_cpu(), x, w)
