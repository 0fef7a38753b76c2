"""The names of formats, the parameters that each takes, and their text."""

from typing import Any

from approx_linear.arithmetic.blocks import PRESETS, UNSCALED
from approx_linear.formats.codes import MAX_BITS, MIN_BITS
from approx_linear.formats.narrow_floats import NARROW_FLOATS

AUTO = "auto"
PARAMETERS = ("asymmetric", "per", "block", "scale", "zero_point")

BITS = {f"{u}int{bits}": bits for u in ("", "u") for bits in range(MIN_BITS, MAX_BITS + 1)}
BITS |= {name: narrow.bits for name, narrow in NARROW_FLOATS.items()}
BITS |= {name: 8 * dtype.itemsize for name, dtype in UNSCALED.items()}


def check_parameters(name: str, stated: dict[str, Any]) -> None:
    """Whether this name takes them."""
    if name in PRESETS:
        taken: tuple[str, ...] = ("per", "scale") if name == "nvfp4" else ()
    else:
        taken = ("per", "block", "scale") if name in NARROW_FLOATS else PARAMETERS
    for key, value in stated.items():
        if key not in taken and (key, value is False) != ("asymmetric", True):
            raise ValueError(f"the format {name!r} takes no {key}; leave it out")
    block = stated.get("block")
    if block is not None and (type(block) is not int or block < 1):
        raise ValueError(f"block is {block!r}; pass a whole number of at least 1, such as 32")
    if block is not None and "per" in stated:
        raise ValueError(f"the format {name!r} sets both per and block; leave one of them out")


def spell(name: str, parameters: dict[str, Any]) -> str:
    items = [f"{key}={value!s}".lower() for key, value in parameters.items() if value is not None]
    return f"{name}:{','.join(items)}" if items else name


def parse(text: object) -> tuple[str, dict[str, Any]]:
    if not isinstance(text, str):
        raise TypeError(
            f"the format is {text!r:.80}; pass a Format, or text such as 'uint4:per=row'"
        )
    name, _, parameters = "".join(text.lower().split()).partition(":")
    if name != AUTO and name not in BITS and name not in PRESETS:
        raise ValueError(
            f"there is no format {name!r}; pass 'int{MIN_BITS}' to 'int{MAX_BITS}', "
            f"'uint{MIN_BITS}' to 'uint{MAX_BITS}', or 'auto' for the multiplier's own; or one of "
            f"{', '.join((*NARROW_FLOATS, *PRESETS))}"
        )
    stated: dict[str, Any] = {}
    for item in filter(None, parameters.split(",")):
        key, _, value = item.partition("=")
        if key not in PARAMETERS or not value:
            raise ValueError(
                f"the format {text!r} holds {item!r}; write key=value, with any of "
                f"{', '.join(PARAMETERS)}"
            )
        if key in stated:
            raise ValueError(f"the format {text!r} sets {key} twice; set it once")
        stated[key] = _read_value(text, key, value)
    return name, stated


def _read_value(text: str, key: str, value: str) -> object:
    try:
        if key == "asymmetric":
            return {"true": True, "false": False}[value]
        return value if key == "per" else int(value) if key == "block" else float(value)
    except (KeyError, ValueError):
        expected = "true or false" if key == "asymmetric" else f"a number, or pass {key}= to Format"
        expected = "a whole number" if key == "block" else expected
        raise ValueError(
            f"the format {text!r} sets {key} to {value}; set it to {expected}"
        ) from None
