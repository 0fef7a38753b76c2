"""An Arithmetic's fields beside its multiplier, as JSON and tensors for any stored file."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from approx_linear.arithmetic.spec import FIELDS, Arithmetic


def write_fields(arithmetic: Arithmetic) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """For each field that is not left out, its text and the names of its tensors; and those."""
    fields = {}
    tensors: dict[str, Tensor] = {}
    for name, value in arithmetic._stated().items():
        text, own = value._to_state()
        fields[name] = {"text": text, "tensors": list(own)}
        tensors |= {f"{name}_{key}": tensor for key, tensor in own.items()}
    return fields, tensors


def read_fields(fields: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """The keywords of `Arithmetic`, from what `write_fields` gave. A missing key is a KeyError."""
    if not isinstance(fields, Mapping):
        raise ValueError(
            f"the stored arithmetic is {fields!r:.80}, which is damaged; save it again"
        )
    keywords = {}
    for name, entry in fields.items():
        if name not in FIELDS:
            raise ValueError(f"the stored arithmetic has the field {name!r}; upgrade approx_linear")
        own = {key: tensors[f"{name}_{key}"] for key in entry["tensors"]}
        keywords[name] = FIELDS[name]["restore"](entry["text"], **own)
    return keywords
