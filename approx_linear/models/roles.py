"""Follows scores to a softmax, and its probabilities to the product that takes them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from approx_linear.models.rules import SOFTMAXES
from approx_linear.models.tags import Tags

_PROBABILITIES = ()


class Roles:
    """A tensor's tag is the numbers of the calls whose results it holds, or `_PROBABILITIES`."""

    def __init__(self) -> None:
        self._tags: Tags[tuple[int, ...]] = Tags()
        self.reached: set[int] = set()
        """The calls whose results have reached a softmax."""

    def are_probabilities(self, tensor: Tensor) -> bool:
        return self._tags.get(tensor) == _PROBABILITIES

    def start(self, result: Tensor, call: int) -> None:
        self._tags.set(result, (call,))

    def carry(self, input: Tensor, output: Tensor) -> None:
        """Through a layer that keeps their shape, as one that mixes the heads does."""
        tag = self._tags.get(input)
        if tag is not None and input.shape == output.shape:
            self._tags.set(output, tag)

    def follow(self, func: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        floats = [tensor for tensor in inputs if tensor.is_floating_point()]
        tags = [self._tags.get(tensor) for tensor in floats]
        calls = tuple({call: None for tag in tags if tag is not None for call in tag})
        if func in SOFTMAXES:
            self.reached.update(calls)
            self._tags.set(outputs[0], _PROBABILITIES)
            return
        shapes = [t.shape for t, tag in zip(floats, tags, strict=True) if tag == _PROBABILITIES]
        for output in outputs if calls or shapes else ():
            # Probabilities that are spread over other values weigh those, and are used up.
            if shapes and (len(shapes) == len(floats) or output.shape == shapes[0]):
                self._tags.set(output, _PROBABILITIES)
            elif calls:
                self._tags.set(output, calls)
