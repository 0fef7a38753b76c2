"""What stands behind a Multiplier. Each way of describing products is a subclass of Circuit."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from approx_linear import _C
from approx_linear._cached import cached_property
from approx_linear.formats.codes import Signs, is_wide
from approx_linear.multipliers.limbs import Limbs
from approx_linear.multipliers.low_rank import Products, find_limbs
from approx_linear.multipliers.metrics import Metrics

Native = tuple[Tensor, str]
"""A multiplier as the operators take it: bytes on the device, and a spec that describes them."""


class Circuit(ABC):
    """The products of a multiplier, apart from its name and costs. It never changes."""

    signs: Signs
    bits: tuple[int, int]
    is_float: bool

    products_before_proof = 0
    """How many more the CPU computes before it pays to prove limbs. 0 when none are awaited."""

    def __init__(self) -> None:
        self.placed: dict[torch.device, Native] = {}

    @property
    def signed(self) -> bool:
        return any(self.signs)

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Equal for equal products, in every process."""

    @abstractmethod
    def multiply(self, x: Tensor, w: Tensor) -> Tensor: ...

    @abstractmethod
    def table(self) -> Tensor: ...

    @abstractmethod
    def metrics(self) -> Metrics: ...

    @abstractmethod
    def swapped(self) -> "Circuit": ...

    @abstractmethod
    def prepare(self) -> tuple[NDArray[np.uint8], str]:
        """The bytes and the spec that the kernels read."""

    def make_ready(self, native: Native) -> None:  # noqa: B027
        """Loads whatever else the kernels need on the device that `native` is on."""

    def limbs(self, native: Native) -> Limbs | None:
        """The proved limbs of a wide circuit. `native` runs it without them."""
        return None

    @property
    def terms(self) -> int | None:
        return _C.terms(self.place(torch.device("cpu"))[1])

    def count_products(self, count: int) -> None:
        """Is told of work on the CPU, and places the circuit anew once a proof would pay."""
        self.products_before_proof = max(self.products_before_proof - count, 0)
        if not self.products_before_proof:
            self.placed.pop(torch.device("cpu"), None)

    @cached_property
    def prepared(self) -> tuple[NDArray[np.uint8], str]:
        return self.prepare()

    def note(self, name: str, find: Callable[["Circuit"], object]) -> None:
        """Makes `find(self)` an attribute, once. torch.compile runs this while it traces."""
        if name not in vars(self):
            with torch.inference_mode(False), _disable_current_modes():
                vars(self).setdefault(name, find(self))

    def place(self, device: torch.device) -> Native:
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        if device not in self.placed:
            data, spec = self.prepared
            # The tensor outlives this call, so it must be neither an inference nor a fake tensor.
            with torch.inference_mode(False), _disable_current_modes():
                tensor = torch.from_numpy(data).to(device, copy=True)
                self.make_ready((tensor, spec))
                if limbs := self.limbs((tensor, spec)):
                    tail, spec = limbs.pack(spec)
                    tensor = torch.from_numpy(np.concatenate([data, tail])).to(device, copy=True)
            self.placed.setdefault(device, (tensor, spec))
        return self.placed[device]


class Searchable(Circuit):
    """An integer circuit whose limbs, if it is wide, are searched for once."""

    is_float = False

    def __init__(self) -> None:
        super().__init__()
        self._found: list[Limbs | None] = []

    def search(self, products: Products) -> Limbs | None:
        return find_limbs(products)

    def limbs(self, native: Native) -> Limbs | None:
        if not is_wide(self.bits):
            return None
        if not self._found:
            self._found.append(self.search(Products(native, self.bits, self.signs)))
        return self._found[0]


class ExactFloat(Circuit):
    """Ordinary multiplication, in whichever floating-point format the operands have."""

    signs = (True, True)
    bits = (32, 32)
    is_float = True
    fingerprint = "exact"

    def multiply(self, x: Tensor, w: Tensor) -> Tensor:
        return x * w

    def table(self) -> Tensor:
        raise ValueError(
            "'exact' multiplies floats and has no table; use 'exact_int8' or 'exact_uint8'"
        )

    def metrics(self) -> Metrics:
        return Metrics(mae=0.0, wce=0.0, ep=0.0, mre=0.0, mse=0.0, bias=0.0, nmed=0.0)

    def swapped(self) -> Circuit:
        return self

    def prepare(self) -> tuple[NDArray[np.uint8], str]:
        return np.empty(0, np.uint8), _C.EXACT_SPEC
