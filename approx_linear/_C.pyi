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
        bits: tuple[int, int],
        signs: tuple[bool, bool],
        first_row: int = 0,
        rows: int = 0,
        columns: int = 0,
        k: int = 0,
    ) -> None: ...
    def __call__(self, x: ArrayLike, w: ArrayLike) -> NDArray[np.int64]: ...

# A spec is the text of csrc/multiplier/spec.h's Spec.
EXACT_SPEC: str

def prepare_table(
    table: NDArray[np.int32], signs: tuple[bool, bool]
) -> tuple[NDArray[np.uint8], str]: ...
def terms(spec: str, /) -> int | None: ...
def needs_int64_sums(spec: str, depth: int, has_zero_points: bool, /) -> bool: ...
def block_linear_kernels(spec: str, x: str, w: str, block: int, cuda: int, /) -> list[str]: ...

LIMB_LIMITS: tuple[int, int, int]  # the most terms, the most runs, the greatest shift

def row_lattice(matrix: NDArray[np.int64], /) -> NDArray[np.int64] | None: ...
def pack_limbs(
    spec: str,
    shifts: Sequence[int],
    terms: Sequence[NDArray[np.int8]],
    offsets: Sequence[NDArray[np.int64]],
    /,
) -> tuple[NDArray[np.uint8], str]: ...

class FloatFamily:
    sum: ClassVar[FloatFamily]
    product: ClassVar[FloatFamily]
    table: ClassVar[FloatFamily]
    compiled: ClassVar[FloatFamily]

class FloatKind:
    __members__: ClassVar[dict[str, FloatKind]]

def formula_spec(formula: Formula, /) -> str: ...
def wide_table_spec(table: NDArray[np.int32], signs: tuple[bool, bool], /) -> str: ...
def float_spec(
    family: FloatFamily,
    kind: FloatKind,
    mantissa_bits: int,
    subnormals: bool,
    offset: int = 0,
    number: int = 0,
) -> str: ...
def multiply_floats(
    data: NDArray[np.uint8], spec: str, x: NDArray[np.float32], w: NDArray[np.float32], /
) -> NDArray[np.float32]: ...
def function_kernels_source() -> str: ...
def compiled_integer_spec(
    number: int, bits: tuple[int, int], signs: tuple[bool, bool], largest: int
) -> str: ...
def call_compiled_integer(
    spec: str, x: NDArray[np.int32], w: NDArray[np.int32], /
) -> NDArray[np.int64]: ...
def call_compiled_float(
    spec: str, x: NDArray[np.float32], w: NDArray[np.float32], /
) -> NDArray[np.float32]: ...
def load_compiled_cpu(spec: str, library: str, /) -> None: ...
def load_ordered_cuda(
    spec: str, accumulator: str, image: bytes, names: Sequence[str], /
) -> None: ...
def load_compiled_cuda(spec: str, image: bytes, names: Sequence[str], /) -> None: ...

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
        x_has_zero_point: bool = False,
        w_has_zero_point: bool = False,
        has_int64_sums: bool = False,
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

def plans(shape: Shape, spec: str, device: Device, /) -> list[Plan]:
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
