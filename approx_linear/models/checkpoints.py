"""Loading the checkpoint of a model that had some of its products in float.

Such a product has no keys of its own, and a layer sees only the keys below it. So only the whole
model can tell this from a float checkpoint, which leaves every multiplier as it is.
"""

from collections.abc import Mapping
from typing import Any

from torch import nn

from approx_linear.nn import ApproxModule
from approx_linear.nn.checkpoint import KEY_PREFIX

_HEADER = f"{KEY_PREFIX}header"


def follow_checkpoints(model: nn.Module, has_layers: bool) -> None:
    """Gives the model its hook while it has approximate layers below it."""
    hooks = model._load_state_dict_pre_hooks
    for number, wrapped in list(hooks.items()):
        if getattr(wrapped, "hook", None) is _restore_floats:
            del hooks[number]
    if has_layers and not isinstance(model, ApproxModule):
        model.register_load_state_dict_pre_hook(_restore_floats)


def _restore_floats(model: nn.Module, state: Mapping[str, Any], prefix: str, *_: object) -> None:
    keys = [tuple(key.removeprefix(prefix).split(".")) for key in state if key.startswith(prefix)]
    approximate = {key[:-1] for key in keys if key[-1] == _HEADER}
    if not approximate:
        return
    present = {key[:count] for key in keys for count in range(len(key))}
    for name, layer in model.named_modules(remove_duplicate=False):
        path = tuple(name.split("."))
        if isinstance(layer, ApproxModule) and path not in approximate:
            # A product without parameters is in the checkpoint if the module around it is.
            has_parameters = next(layer.parameters(), None) is not None
            if (path if has_parameters else path[:-1]) in present:
                layer._make_exact()
