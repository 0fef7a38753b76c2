"""Layers with several products, each of which is a child with its own options and ranges."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from approx_linear.functional.linear import arrange_linear
from approx_linear.nn import checkpoint, loading
from approx_linear.nn.base import ApproxModule
from approx_linear.nn.frozen import Held
from approx_linear.nn.options import (
    Configurable,
    check_positional,
    take_options,
    without_weight_options,
)


class ApproxWeight(ApproxModule):
    """The linear product with a weight that stays its parent's parameter, under torch's name."""

    def __init__(self, parent: nn.Module, weight_name: str, out_features: int) -> None:
        super().__init__()
        self.weight_name, self.out_features = weight_name, out_features
        # The parent itself would make a cycle, and torch.export replaces a bare dict by a copy.
        self._parent = SimpleNamespace(parameters=parent._parameters)
        self._init_approx()
        self.train(parent.training)

    def forward(
        self, input: Tensor, weight: Tensor, bias: Tensor | None = None, *, held: Held | None = None
    ) -> Tensor:
        return self._contract(arrange_linear(input, self._arrange(weight), bias), weight, held)

    def _own_weight(self) -> Tensor | None:
        weight: Tensor | None = self._parent.parameters.get(self.weight_name)
        return weight

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_parent_parameters" in state:  # Format 1.
            state = dict(state)
            state["_parent"] = SimpleNamespace(parameters=state.pop("_parent_parameters"))
        super().__setstate__(state)

    def _arrange(self, weight: Tensor) -> Tensor:
        return weight.flatten(0, -2)


class ApproxComposite(Configurable, nn.Module):
    """Comes first among a layer's base classes. An option goes to each product that takes it.

    As with `ApproxModule`, a float module becomes one when its `__class__` is replaced and
    `_init_approx` called, which adds the children that `_product_names` names.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        check_positional(super().__init__, arguments)
        options = self._take_options(keywords)
        super().__init__(*arguments, **keywords)
        self._init_approx()
        self.configure(**options)

    @staticmethod
    def _product_names(module: Any) -> list[str]:
        """The children that `_init_approx` adds to this module, converted or not."""
        raise NotImplementedError

    def _init_approx(self) -> None:
        raise NotImplementedError

    def _take_options(self, keywords: dict[str, Any]) -> dict[str, Any]:
        return take_options(keywords)

    def configure(self, **options: Any) -> None:
        """Sets options of all products at once. Those of weights skip a product that has none."""
        self._configure(options, without_weight_options(options))

    def _configure(self, weighted: dict[str, Any], others: dict[str, Any]) -> None:
        layers = self._layers()
        states = [
            each._configured(weighted if each.activations == 1 else others) for each in layers
        ]
        for layer, state in zip(layers, states, strict=True):  # None changes unless all can.
            layer._adopt(state)

    @property
    def frozen(self) -> bool:
        return all(layer.frozen for layer in self._layers())

    def freeze(self) -> None:
        for layer in self._layers():
            layer.freeze()

    def unfreeze(self) -> None:
        for layer in self._layers():
            layer.unfreeze()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "ranges":
            first = self._product_names(self)[0]
            raise AttributeError(f"each of the products has its own ranges; set {first}.ranges")
        super().__setattr__(name, value)

    def _option(self, name: str) -> Any:
        return self._layers()[0]._option(name)

    def _layers(self) -> list[ApproxModule]:
        children = (self._modules[name] for name in self._product_names(self))
        return [child for child in children if isinstance(child, ApproxModule)]

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        """Its products have no parameters by which to tell that the checkpoint holds them."""
        super()._load_from_state_dict(state_dict, prefix, *rest)
        for name in self._product_names(self) if checkpoint.has(state_dict, prefix) else ():
            layer = self._modules[name]
            if isinstance(layer, ApproxModule) and not checkpoint.has(
                state_dict, f"{prefix}{name}."
            ):
                loading.note_float(rest[-1], layer)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Children come before parameters, so the products have frozen the old weights."""
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for layer in self._layers():
            if isinstance(layer, ApproxWeight) and layer.frozen:
                layer.freeze()
        return self
