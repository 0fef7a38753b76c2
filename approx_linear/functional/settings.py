"""What a user chooses about a contraction."""

from dataclasses import dataclass
from typing import Any

from approx_linear.arithmetic import Arithmetic, ArithmeticLike
from approx_linear.functional.gradients import Gradient, check_gradient
from approx_linear.functional.kernels import kernel_index


@dataclass(frozen=True, eq=False)
class Settings:
    """The arithmetic, and the two choices that change no integer result."""

    arithmetic: Arithmetic
    gradient: Gradient = None
    kernel: str | None = None

    def __post_init__(self) -> None:
        check_gradient(self.gradient, self.arithmetic.effective_multiplier)
        kernel_index(self.kernel)


def settings_of(
    multiplier: ArithmeticLike, gradient: Gradient, kernel: str | None, fields: dict[str, Any]
) -> Settings:
    """From the arguments of a function."""
    if isinstance(multiplier, Arithmetic) and not fields:
        return Settings(multiplier, gradient, kernel)
    return Settings(Arithmetic(multiplier, **fields), gradient, kernel)
