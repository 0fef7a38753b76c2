"""Puts one trial after another into a model, and at the end leaves it as it was found."""

import operator
import warnings
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import nn

from approx_linear._interrupts import finishing, uninterrupted
from approx_linear.analysis.recovery import undo_recovery
from approx_linear.arithmetic import Arithmetic
from approx_linear.models.batches import unwrap
from approx_linear.models.choices import choose
from approx_linear.models.conversion import apply_choices, convert
from approx_linear.models.listing import Kind
from approx_linear.models.sites import product_names, products, survey
from approx_linear.models.snapshot import Snapshot
from approx_linear.nn import ApproxModule
from approx_linear.nn.frozen import is_stale
from approx_linear.nn.state import LayerState
from approx_linear.study.keys import model_key

T = TypeVar("T")


def staged(model: nn.Module, example: Any, work: Callable[["Stage"], T]) -> T:
    """Whatever `work` does to the model is undone when it ends, also by an error or by Ctrl-C.

    Meanwhile the model has the sites that the example shows, if there is one.
    """
    snapshots, had_gradients = [Snapshot(model)], torch.is_grad_enabled()

    def find_sites() -> None:
        with warnings.catch_warnings():  # Finding the study's scope will give these.
            warnings.simplefilter("ignore")
            convert(model, {}, example=example)

    def run() -> T:
        if example is not None:
            uninterrupted(find_sites)
        snapshots.append(Snapshot(model, parameters=True))
        return work(Stage(model, snapshots[-1]))

    def restore() -> None:
        torch.set_grad_enabled(had_gradients)
        for snapshot in reversed(snapshots):
            snapshot.restore()

    return finishing(run, restore)


class Stage:
    """Each trial gets the model as if it had been converted and frozen afresh.

    Doing just that can take longer than `evaluate`. So while trials name the same layers, and
    nothing else has touched the model, only the layers whose arithmetic differs are changed.
    """

    def __init__(self, model: nn.Module, snapshot: Snapshot) -> None:
        self.model, self._snapshot = model, snapshot
        self.names = product_names(model)
        self._survey = survey(unwrap(model))  # It holds whenever the snapshot has been restored.
        self._in_float = dict.fromkeys(products(model).keys() & self.names)
        self._switches: dict[str, _Switch] = {}
        self._imprint: _Imprint | None = None
        self._freezes, self._has_same_parameters = True, False

    def key(self) -> str:
        """One arithmetic everywhere hides those that the model came with, and keeps all else."""
        self._convert(dict.fromkeys(self.names, Arithmetic("exact_int8")))
        return model_key(unwrap(self.model))

    def put(self, arithmetics: Mapping[str, Arithmetic]) -> None:
        """The products that are not named run in float."""
        has_same_parameters, self._has_same_parameters = self._has_same_parameters, False
        if (
            self._imprint is not None
            and arithmetics.keys() == self._switches.keys()
            and self._imprint.is_current()
            and has_same_parameters
        ):
            for name, arithmetic in arithmetics.items():
                self._switches[name].to(arithmetic)
            self._imprint.renew()
            return
        self._convert(arithmetics)
        self.model.eval()
        for module in self.model.modules():
            if isinstance(module, nn.parallel.DistributedDataParallel):
                # Its broadcast of buffers would wait for ranks that score other trials, or none.
                module.require_forward_param_sync = False
        layers = products(self.model)
        for layer in layers.values():
            (layer.freeze if self._freezes else layer.unfreeze)()
        self._switches = {name: _Switch(layers[name], a) for name, a in arithmetics.items()}
        self._imprint = _Imprint(self.model)

    def run(self, arithmetics: Mapping[str, Arithmetic], work: Callable[[], T]) -> tuple[T, bool]:
        """What `work` gives under these, and whether a frozen layer missed a write to its weight.

        After such a miss, no trial is frozen.
        """
        self.put(arithmetics)
        result = work()
        self._has_same_parameters = self._snapshot.has_same_parameters()
        layers = () if self._has_same_parameters else products(self.model).values()
        has_missed = any(map(_missed_a_write, layers))
        self._freezes &= not has_missed
        return result, has_missed

    def _convert(self, arithmetics: Mapping[str, Arithmetic]) -> None:
        def run() -> None:
            self._snapshot.restore()
            # What `recover` fitted would favour the one multiplier that it was fitted to.
            undo_recovery(self.model)
            with warnings.catch_warnings():  # The study has warned of what cannot be converted.
                warnings.simplefilter("ignore")
                choices = choose(self._survey, {**self._in_float, **arithmetics}, Kind.LAYER)
                # A gradient table or a forced kernel may suit only the multiplier it came with.
                options = {"gradient": None, "kernel": None}
                apply_choices(unwrap(self.model), self._survey, choices, options)

        self._switches, self._imprint = {}, None
        uninterrupted(run)


def _missed_a_write(layer: ApproxModule) -> bool:
    """A frozen layer sees no write through `.data`, which shows only in the weight's values."""
    old = layer._approx.weight_codes
    if old is None or is_stale(old):
        return False
    layer.freeze()
    new = layer._approx.weight_codes or old
    pairs = (new.codes, old.codes), (new.scales[0], old.scales[0])
    return not all(torch.equal(now.to(before.device), before) for now, before in pairs)


class _Switch:
    """A frozen layer with the states that it has had. They share one copy of its weight's codes."""

    def __init__(self, layer: ApproxModule, arithmetic: Arithmetic) -> None:
        self._layer = layer
        self._states: dict[int, tuple[Arithmetic, LayerState]] = {
            id(arithmetic): (arithmetic, layer._approx)
        }

    def to(self, arithmetic: Arithmetic) -> None:
        layer = self._layer
        if known := self._states.get(id(arithmetic)):
            vars(layer)["_approx"] = known[1]
            return
        codes = layer._approx.weight_codes
        layer.configure(multiplier=arithmetic)
        if layer._approx.weight_codes is not codes:
            self._states.clear()
        self._states[id(arithmetic)] = arithmetic, layer._approx


class _Imprint:
    """Tells quickly whether any class, attribute, hook, child or buffer of a model has changed."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = list(model.modules())
        own = [vars(module) for module in self._modules]
        self._dicts = own + [v for each in own for v in each.values() if isinstance(v, dict)]
        buffers = [b for b in model.buffers() if not (nn.parameter.is_lazy(b) or b.is_meta)]
        self._buffers = [(buffer, buffer.detach().clone()) for buffer in buffers]
        self.renew()

    def renew(self) -> None:
        """Takes the attributes as they are now."""
        self._objects = self._read()

    def is_current(self) -> bool:
        objects = self._read()
        return (
            len(objects) == len(self._objects)
            and all(map(operator.is_, objects, self._objects))
            and all(torch.equal(buffer, values) for buffer, values in self._buffers)
        )

    def _read(self) -> list[object]:
        values = chain.from_iterable(map(dict.values, filter(None, self._dicts)))
        return [*map(type, self._modules), *values]
