"""The native core of approx_linear."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

class FormulaKind:
    array: ClassVar[FormulaKind]
    mitchell: ClassVar[FormulaKind]
    drum: ClassVar[FormulaKind]
    kulkarni: ClassVar[FormulaKind]
    __members__: ClassVar[dict[str, FormulaKind]]
    name: str

class Formula:
    def __init__(
        self,
        kind: FormulaKind,
        signed: bool,
        x_bits: int,
        w_bits: int,
        first_row: int = 0,
        rows: int = 0,
        columns: int = 0,
        k: int = 0,
    ) -> None: ...
    def __call__(self, x: ArrayLike, w: ArrayLike) -> NDArray[np.int64]: ...

def prepare_table(
    table: NDArray[np.int32], signed: bool
) -> tuple[NDArray[np.uint8], list[int]]: ...
def prepare_exact() -> tuple[NDArray[np.uint8], list[int]]: ...
def terms(spec: Sequence[int], /) -> int | None: ...

class FloatFamily:
    sum: ClassVar[FloatFamily]
    product: ClassVar[FloatFamily]
    table: ClassVar[FloatFamily]

class FloatKind:
    __members__: ClassVar[dict[str, FloatKind]]

def formula_spec(formula: Formula, /) -> list[int]: ...
def wide_table_spec(table: NDArray[np.int32], signed: bool, /) -> list[int]: ...
def float_spec(
    family: FloatFamily, kind: FloatKind, mantissa: int, subnormals: bool, offset: int, /
) -> list[int]: ...
def multiply_floats(
    data: NDArray[np.uint8], spec: Sequence[int], x: NDArray[np.float32], w: NDArray[np.float32], /
) -> NDArray[np.float32]: ...
def function_kernels_source() -> str: ...
def compiled_integer_spec(
    number: int, x_bits: int, w_bits: int, signed: bool, largest: int, /
) -> list[int]: ...
def compiled_float_spec(number: int, kind: FloatKind, mantissa: int, /) -> list[int]: ...
def call_compiled_integer(
    spec: Sequence[int], x: NDArray[np.int32], w: NDArray[np.int32], /
) -> NDArray[np.int64]: ...
def call_compiled_float(
    spec: Sequence[int], x: NDArray[np.float32], w: NDArray[np.float32], /
) -> NDArray[np.float32]: ...
def load_compiled_cpu(spec: Sequence[int], library: str, /) -> None: ...
def load_compiled_cuda(spec: Sequence[int], image: bytes, names: Sequence[str], /) -> None: ...

KERNELS: list[str]

class Isa:
    portable: ClassVar[Isa]
    avx2: ClassVar[Isa]
    avx512: ClassVar[Isa]
    amx: ClassVar[Isa]
    __members__: ClassVar[dict[str, Isa]]
    name: str

class Device:
    processors: int
    isa: Isa
    capability: int
    shared_bytes: int
    def __init__(
        self,
        is_cuda: bool,
        processors: int,
        isa: Isa = ...,
        capability: int = 0,
        shared_bytes: int = 0,
        scratch_bytes: int = ...,
    ) -> None: ...

class Shape:
    def __init__(
        self,
        groups: int = 1,
        rows: int = 1,
        columns: int = 1,
        channels: int = 1,
        taps: int = 1,
        code_bytes: int = 1,
        can_swap: bool = True,
        is_scaled: bool = False,
        is_wide: bool = False,
    ) -> None: ...

class Plan:
    kernel: str
    scratch_bytes: int
    seconds: float

class Choice:
    plan: Plan
    candidates: int

def describe_device(cuda_index: int) -> Device:
    """A CUDA device, or the CPU for -1."""

def plans(shape: Shape, spec: Sequence[int], device: Device, /) -> list[Plan]:
    """Every way to run a product, the fastest first."""

def last_choice() -> Choice:
    """How this thread's latest product ran."""

CUDA_ARCHITECTURES: str
COMPILER: str

def set_debug(enabled: bool) -> None: ...
def set_limits(
    isa: Isa = ...,
    capability: int = ...,
    shared_bytes: int = ...,
    scratch_bytes: int = ...,
    plan_rank: int = 0,
) -> None:
    """Caps what devices are said to offer, for tests. A call without arguments lifts every cap."""
