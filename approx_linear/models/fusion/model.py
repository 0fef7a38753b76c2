"""`fuse`, and the module that it returns."""

import threading
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from approx_linear.models.batches import unwrap
from approx_linear.models.calibration import freeze
from approx_linear.models.fusion.modules import is_layer
from approx_linear.models.fusion.obstacles import obstacles_of
from approx_linear.models.fusion.regions import Region
from approx_linear.nn import ApproxModule

# A fused call changes the model's modules while it lasts, and a trace changes `nn.Module` itself.
_ONE_AT_A_TIME = threading.RLock()


class Fusion:
    """The fused forms of a model's modules, which outlast any change of multipliers."""

    def __init__(self, model: nn.Module) -> None:
        parents = (module for module in model.modules() if module._modules)
        self.model = model
        self.regions = [Region(module) for module in parents if not is_layer(module)]

    def fused_layers(self) -> list[str]:
        fused = {layer for region in self.regions for layer in region.fused_layers()}
        return [name for name, module in self.model.named_modules() if module in fused]

    def complaint(self) -> str:
        """The warning for a model whose last call fused nothing."""
        found = defaultdict(list)
        for name, module in self.model.named_modules():
            if isinstance(module, ApproxModule):
                for obstacle in obstacles_of(module) or [self._obstacle_around(name)]:
                    found[obstacle].append(name)
        causes = (
            f"{repr(names[0]) if names[0] else 'it'} {obstacle}"
            + f" (like {len(names) - 1} more)" * (len(names) > 1)
            for obstacle, names in found.items()
        )
        model = type(self.model).__name__
        return f"no layer of this {model} was fused, so it runs as before: {'; '.join(causes)}"

    def _obstacle_around(self, name: str) -> str:
        """Of a layer that could be fused itself."""
        if is_layer(self.model):
            return "is inside no other module, such as an nn.Sequential"
        obstacles = {region.module: region.obstacle for region in self.regions}
        while name:
            name = name.rpartition(".")[0]
            if obstacle := obstacles.get(parent := self.model.get_submodule(name)):
                return f"is inside a {type(parent).__name__}, which {obstacle}"
        return "did not run, or got a keyword, float64 or an image without a batch dimension"

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Within the block, the model itself runs fused wherever gradients are off."""
        with _ONE_AT_A_TIME:
            free = [region for region in self.regions if "forward" not in vars(region.module)]
            try:
                for region in free:
                    vars(region.module)["forward"] = region
                yield
            finally:
                for region in free:
                    vars(region.module).pop("forward", None)


class Fused(nn.Module):
    """Calls a model with its layers fused. It shares that model, and follows its multipliers."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._orig_mod = model  # As in torch.compile's wrapper, which `unwrap` sees through.
        self._fusion = Fusion(model)
        self.training = model.training

    @property
    def fused_layers(self) -> list[str]:
        """The names of the products that the calls so far have fused."""
        return self._fusion.fused_layers()

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._call)(*inputs, **keywords)
        return self._call(*inputs, **keywords)

    def _call(self, *inputs: Any, **keywords: Any) -> Any:
        if self._orig_mod.training:
            raise RuntimeError(
                "the model is in training mode, and a fused one only infers; call "
                "approx_linear.freeze on it, or train the model that was passed to fuse"
            )
        with torch.no_grad(), self._fusion.applied():
            return self._orig_mod(*inputs, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy traces again at its first call."""
        return Fused, (self._orig_mod,)


def fuse(model: nn.Module, /, *inputs: Any, **keywords: Any) -> Fused:
    """Freezes a calibrated model, and returns a module that runs it faster, without gradients.

    BatchNorm, a residual add, an activation and the next layer's quantiser become part of the layer
    before them, and whatever does not match runs as before. The inputs are an example of the
    model's arguments; later ones may have other sizes. The result shares the model's layers, so it
    follows `convert` without tracing again. docs/fusing.md states how it rounds.
    """
    if not inputs and not keywords:
        raise TypeError("fuse got no inputs; pass an example of the model's, as in fuse(model, x)")
    fused = Fused(freeze(unwrap(model)))
    fused(*inputs, **keywords)
    if not fused.fused_layers:
        warnings.warn(fused._fusion.complaint(), stacklevel=2)
    return fused
