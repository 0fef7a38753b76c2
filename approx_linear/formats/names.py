"""Users' names: what they call the two operands, and how any name is shown."""

ACTIVATION = ("x", "a", "activation", "activations", "act", "input", "inputs")
WEIGHT = ("w", "b", "weight", "weights", "wgt")


def is_weight_first(first: str, second: str) -> bool:
    """Whether two names suggest (weight, activation). In `(a, x)` or `(w, b)` they do not."""
    first, second = first.lower(), second.lower()
    if first in ACTIVATION or second in WEIGHT:
        return False
    return first in WEIGHT or second in ACTIVATION


def printable(text: str) -> str:
    """With escapes for control characters, and for bytes of a file's name that are not UTF-8."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
